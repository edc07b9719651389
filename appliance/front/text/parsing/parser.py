"""Splits a reply into reasoning, text and tool calls while it arrives."""

from contextlib import suppress

from appliance.front.text.chat import Expectation, Piece
from appliance.front.text.formats.base import (
    BrokenCallError,
    NotACallError,
    ReasoningFormat,
    ToolFormat,
    skip,
)
from appliance.front.text.formats.scanner import SPACE, EndOfTextError, Reading
from appliance.front.text.parsing.lookahead import CallLookahead
from appliance.front.text.parsing.markdown_context import MarkdownContext
from appliance.front.text.parsing.reply_reader import ParserInputs, ReplyReader
from appliance.front.text.parsing.thought import ThoughtSplitter
from appliance.front.text.stops import StopFilter, StringMatcher, on_a_new_line


class ReplyParser(ReplyReader):
    """Parses a reply in which markers delimit the reasoning and the tool calls.

    The text passes three stages. The leading reasoning is split off, stop strings are applied to
    the rest, and that is read as content, tool calls and any further reasoning blocks.
    """

    def __init__(
        self,
        expected: Expectation,
        tools: ToolFormat,
        reasoning: ReasoningFormat | None,
        stops: StopFilter | None = None,
        inputs: ParserInputs | None = None,
    ) -> None:
        super().__init__(expected, stops, inputs)
        self._format = tools
        self._is_finished = False
        self._offset = 0  # This is the number of characters before the answer.
        self._openers = (*tools.openers, *tools.other_openers) if expected.tools else ()
        self._lookahead = CallLookahead(tools, self.tools)
        self._awaited: StringMatcher | None = None  # These markers would end the current text.
        self._context = MarkdownContext()  # This tracks the text since the last call.
        self._mention_end = -1  # This is the end of the last opener that was quoted in the text.
        self._mentions_thought = False  # After a quoted opener, the next closer is quoted too.
        self._is_closer_missing = False  # The rest of the reply is known to have no closer.
        self._has_thought = self._in_stray_thought = False
        self._splitter: ThoughtSplitter | None = None
        self._answer_tags: tuple[str, str] | None = None
        # These markers may open reasoning inside the answer.
        self._strays: ReasoningFormat | None = None
        if reasoning and expected.reasoning != "none":
            # A grammar does not constrain the reasoning, so under a grammar a call in the reasoning
            # is only text.
            openers = () if self.enforced else self._openers
            self._splitter = ThoughtSplitter(
                reasoning,
                openers,
                self._lookahead.begins_call,
                is_open=expected.reasoning == "open",
            )
            self._stops_at_closer = stops is not None and stops.has(reasoning.closer)
        if reasoning and (self._splitter or expected.is_chat) and not expected.shape:
            self._answer_tags = reasoning.answer_tags
            self._strays = reasoning if reasoning.is_markup else None

    @property
    def in_reasoning(self) -> bool:
        return self._in_stray_thought if self._splitter is None else self._splitter.in_thought

    def push(self, text: str, *, may_stop: bool = True) -> list[Piece]:
        if (splitter := self._splitter) is not None:
            thought, text = splitter.push(text)
            if thought:
                self._has_thought = True
                self._pieces.append(Piece("reasoning", thought))
            if splitter.is_closed and self._stops_at_closer:
                text, self.done = "", True
            if self._is_finished and self._begins_markup(text):
                text = ""
            if splitter.answer_start is not None:
                self._splitter, self._offset = None, splitter.answer_start
        if self._stops is not None and not self.done:
            text = self._stops.push(text, may_stop=may_stop)
            self.done = self._stops.stopped
        # Most tokens are plain text, and resuming the generators would cost more than all the rest.
        markers = self._awaited
        if markers is not None and not markers.may_begin_in(text) and self._scanner.pass_over(text):
            self._emit_text(text)
            pieces, self._pieces = self._pieces, []
            return pieces
        return self._read_on(text)

    def finish(self, *, cut: bool = False) -> list[Piece]:
        pieces, self._is_finished = [], True
        if self._splitter is not None:
            self._splitter.end(cut=cut)
            pieces = self.push("")
        self._scanner.end(cut=cut or self.done)
        return pieces + self._read_on(self._stops.flush() if self._stops else "")

    def _emit_text(self, text: str) -> None:
        """Adds to the answer the text that the scanner has consumed last."""
        # If a call is required, such text can only be the start of an opener.
        if text and not self._expected.must_call:
            self._context.add(text)
            self._pieces.append(Piece("text", text, self._offset + self._scanner.consumed))

    def _emit_reasoning(self, thought: str) -> None:
        """Adds a further thought to the reasoning."""
        if thought := thought.strip("\n"):
            self._pieces.append(
                Piece("reasoning", "\n" + thought if self._has_thought else thought)
            )
            self._has_thought = True

    def _read(self) -> Reading[None]:
        try:
            yield from self._read_answer()
        except BrokenCallError:
            self.done = True
        except EndOfTextError:
            self._scanner.rewind()
            rest = self._scanner.rest()
            is_last = self._expected.one_call and self.calls
            if not (self.in_call or is_last or self._begins_markup(rest)):
                self._emit_text(rest)

    def _begins_markup(self, held: str) -> bool:
        """Says whether held text must be a partial marker, because the answer has to be JSON."""
        shape = self._expected.shape
        return shape is not None and shape.schema is not None and held.lstrip().startswith("<")

    def _read_answer(self) -> Reading[None]:
        scanner, strays = self._scanner, self._strays
        closers = yield from self._read_start()
        # Inside a constrained answer an opener is just the contents of a string.
        openers = () if self._expected.shape and not self.calls else self._openers
        thought_markers = (strays.opener, strays.closer) if strays else ()
        while True:
            self._awaited = on_a_new_line(*openers, *closers, *thought_markers)
            found = yield from scanner.until(self._awaited, self._emit_text)
            self._awaited = None
            if found.endswith(closers):
                yield from self._emit_unless_last(found)
            elif strays and found.endswith(thought_markers):
                if (yield from self._read_stray_marker(found, strays)):
                    closers = (yield from self._read_start()) or closers
            else:
                yield from self._read_at_opener(found)

    def _read_start(self) -> Reading[tuple[str, ...]]:
        """Reads the markup that may begin an answer, and returns the tags that would close it."""
        scanner, form, closers = self._scanner, self._format, tuple[str, ...]()
        if self._answer_tags and (yield from scanner.take_after_space(self._answer_tags[0])):
            closers = self._answer_tags[1:]
            yield from scanner.take("\n")
        if self._openers:
            if (yield from scanner.take_after_space(form.opener)):
                yield from self._read_calls(form.opener)
            elif form.bare or (form.bare_by_mistake and not self.enforced):
                yield from self._read_calls("")
        return closers

    def _emit_unless_last(self, closer: str) -> Reading[None]:
        self._scanner.anchor()
        yield from self._scanner.skip_space_if_any()
        if (yield from self._scanner.at_end()):
            self._scanner.release()
        else:
            self._scanner.rewind()
            self._emit_text(closer)

    def _read_stray_marker(self, found: str, markers: ReasoningFormat) -> Reading[bool]:
        """Reads past a reasoning marker in the answer. Returns whether the answer restarts."""
        scanner, is_opener = self._scanner, found.endswith(markers.opener)
        if self._context.may_mention(found) or (self._mentions_thought and not is_opener):
            self._mentions_thought = is_opener
            self._emit_text(found)
            return False
        if is_opener and not (yield from self._read_stray_thought(found, markers)):
            return False
        space: list[str] = []
        with suppress(EndOfTextError):
            yield from scanner.run(SPACE, space.append)
        if self._context.is_blank():
            return True
        if (yield from scanner.at_end()):
            return False
        self._emit_text("".join(space) or "\n" * found.count("\n"))
        if is_opener or self.calls:
            return False
        # The text so far was reasoning that had no opener.
        self._pieces.append(Piece("late_thought", ""))
        self._context, self._has_thought = MarkdownContext(), True
        return True

    def _read_stray_thought(self, opener: str, markers: ReasoningFormat) -> Reading[bool]:
        """Holds text back until a closer shows that it is a thought. Returns whether one did."""
        scanner, held = self._scanner, list[str]()
        if self._is_closer_missing:
            self._emit_text(opener)
            return False
        self._in_stray_thought = True
        try:
            yield from scanner.until(on_a_new_line(markers.closer), held.append)
        except EndOfTextError:
            held.append(scanner.rest())
            if not scanner.is_cut:
                text, self._is_closer_missing = "".join(held), True
                scanner.unread(text)
                if not text.startswith("\n"):
                    self._emit_text(opener)
                elif self._context.is_blank():
                    yield from scanner.take("\n")
                return False
        finally:
            self._in_stray_thought = False
        self._emit_reasoning("".join(held).replace(markers.opener, ""))
        return True

    def _read_at_opener(self, found: str) -> Reading[None]:
        """Reads the calls that the opener `found` begins, or else passes it on as text."""
        scanner, opened = self._scanner, found.endswith(self._format.openers)
        scanner.unread(found)
        if (yield from self._is_mention(found, opened=opened)):
            yield from scanner.take(found)
            self._emit_text(found)
            self._mention_end = scanner.consumed
        elif opened:
            yield from scanner.take(found)
            yield from self._read_calls(found)
        elif not (yield from self._read_calls("")):
            yield from scanner.take(found)
            self._emit_text(found)

    def _is_mention(self, found: str, *, opened: bool) -> Reading[bool]:
        """Says whether the opener is quoted in the text and begins no call.

        An opener in the usual position is trusted at once, so that the arguments can stream.
        """
        if self.enforced:
            return False
        context = self._context
        quoted = context.may_mention(found) or self._scanner.consumed == self._mention_end
        if not quoted and (opened or context.is_blank()):
            return False
        in_code = context.is_code(found)
        return (
            yield from self._lookahead.is_mention(self._scanner, quoted=quoted, in_code=in_code)
        )

    def _read_calls(self, opener: str) -> Reading[bool]:
        """Reads what follows an opener, or "" for none. If that is no call, the opener was text."""
        scanner, form, before = self._scanner, self._format, self.calls
        self.in_call = bool(opener) or self._expected.must_call
        if opener and form.no_calls and (yield from scanner.take_after_space(form.no_calls)):
            self.in_call = False
            return True
        scanner.anchor()
        try:
            if opener:
                # Models close their last call with an opener, and they write an opener twice.
                if before and (yield from scanner.at_end_of_turn()):
                    self.in_call = False
                    scanner.release()
                    return True
                yield from skip(scanner, form.openers)
            with suppress(NotACallError):
                yield from form.read(scanner, self, opened=bool(opener))
            self.in_call = False
            scanner.rewind()
            if self.calls > before:
                yield from scanner.skip_all(*form.closers)
        except EndOfTextError:
            if self.calls > before:  # The remaining text is markup.
                scanner.rest()
            raise
        if self.calls == before:
            self._emit_text(opener)
            return False
        self._context = MarkdownContext()
        return True
