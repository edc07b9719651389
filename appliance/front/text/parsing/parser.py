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
from appliance.front.text.parsing.prose import Prose
from appliance.front.text.parsing.rehearsal import Rehearsal
from appliance.front.text.parsing.reply_reader import ParserInputs, ReplyReader
from appliance.front.text.parsing.thought import ThoughtSplitter
from appliance.front.text.stops import Needles, StopFilter, on_a_new_line


class ReplyParser(ReplyReader):
    """The text passes three stages. The leading thought is split off, stop strings end what is
    left, and that is read as text, calls, and any thoughts that the model strays into."""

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
        self._offset = 0  # the characters before the answer
        self._openers = (*tools.openers, *tools.other_openers) if expected.tools else ()
        self._rehearsal = Rehearsal(tools, self.tools)
        self._awaited: Needles | None = None  # the markers that would end the text being read
        self._prose = Prose()  # the text since the last call
        self._mention_end = -1  # where the last opener ended that was only mentioned
        self._mentions_thought = False  # an opener was mentioned, so the next closer is too
        self._is_closer_missing = False  # the rest of the reply is known to close no thought
        self._has_thought = self._in_stray_thought = False
        self._splitter: ThoughtSplitter | None = None
        self._answer_tags: tuple[str, str] | None = None
        self._strays: ReasoningFormat | None = None  # the markers to look for in the answer
        if reasoning and expected.reasoning != "none":
            # No grammar has checked what a thought holds, so under one that is never a call.
            openers = () if self.enforced else self._openers
            self._splitter = ThoughtSplitter(
                reasoning,
                openers,
                self._rehearsal.begins_call,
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
            self._say(text)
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

    def _say(self, text: str) -> None:
        """Adds to the answer the text that the scanner has consumed last."""
        if text and not self._expected.must_call:  # there, it can only begin an opener
            self._prose.add(text)
            self._pieces.append(Piece("text", text, self._offset + self._scanner.consumed))

    def _think(self, thought: str) -> None:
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
                self._say(rest)

    def _begins_markup(self, held: str) -> bool:
        """Whether what may have begun a marker cannot be text, since the text has to be JSON."""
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
            found = yield from scanner.until(self._awaited, self._say)
            self._awaited = None
            if found.endswith(closers):
                yield from self._say_unless_last(found)
            elif strays and found.endswith(thought_markers):
                if (yield from self._read_stray_marker(found, strays)):
                    closers = (yield from self._read_start()) or closers
            else:
                yield from self._read_at_opener(found)

    def _read_start(self) -> Reading[tuple[str, ...]]:
        """Reads what only the start of an answer may hold. Returns the tag that will close it."""
        scanner, form, closers = self._scanner, self._format, tuple[str, ...]()
        if self._answer_tags and (yield from scanner.take_after_space(self._answer_tags[0])):
            closers = self._answer_tags[1:]
            yield from scanner.take("\n")
        if self._openers:
            if (yield from scanner.take_after_space(form.opener)):
                yield from self._read_calls(form.opener)
            elif form.bare or (form.bare_by_slip and not self.enforced):
                yield from self._read_calls("")
        return closers

    def _say_unless_last(self, closer: str) -> Reading[None]:
        self._scanner.anchor()
        yield from self._scanner.skip_space_if_any()
        if (yield from self._scanner.at_end()):
            self._scanner.release()
        else:
            self._scanner.rewind()
            self._say(closer)

    def _read_stray_marker(self, found: str, markers: ReasoningFormat) -> Reading[bool]:
        """Reads on from a thought's marker. Returns whether the answer starts anew after it."""
        scanner, is_opener = self._scanner, found.endswith(markers.opener)
        if self._prose.may_mention(found) or (self._mentions_thought and not is_opener):
            self._mentions_thought = is_opener
            self._say(found)
            return False
        if is_opener and not (yield from self._read_stray_thought(found, markers)):
            return False
        space: list[str] = []
        with suppress(EndOfTextError):
            yield from scanner.run(SPACE, space.append)
        if self._prose.is_blank():
            return True
        if (yield from scanner.at_end()):
            return False
        self._say("".join(space) or "\n" * found.count("\n"))
        if is_opener or self.calls:
            return False
        self._pieces.append(Piece("late_thought", ""))  # this closes a thought that had no opener
        self._prose, self._has_thought = Prose(), True
        return True

    def _read_stray_thought(self, opener: str, markers: ReasoningFormat) -> Reading[bool]:
        """Holds text back until a closer shows that it is a thought. Returns whether one did."""
        scanner, held = self._scanner, list[str]()
        if self._is_closer_missing:
            self._say(opener)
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
                    self._say(opener)
                elif self._prose.is_blank():
                    yield from scanner.take("\n")
                return False
        finally:
            self._in_stray_thought = False
        self._think("".join(held).replace(markers.opener, ""))
        return True

    def _read_at_opener(self, found: str) -> Reading[None]:
        """Reads the calls that the opener `found` begins, or else passes it on as text."""
        scanner, opened = self._scanner, found.endswith(self._format.openers)
        scanner.unread(found)
        if (yield from self._is_mention(found, opened=opened)):
            yield from scanner.take(found)
            self._say(found)
            self._mention_end = scanner.consumed
        elif opened:
            yield from scanner.take(found)
            yield from self._read_calls(found)
        elif not (yield from self._read_calls("")):
            yield from scanner.take(found)
            self._say(found)

    def _is_mention(self, found: str, *, opened: bool) -> Reading[bool]:
        """An opener where calls usually stand is trusted, so that the arguments can stream."""
        if self.enforced:
            return False
        prose = self._prose
        quoted = prose.may_mention(found) or self._scanner.consumed == self._mention_end
        if not quoted and (opened or prose.is_blank()):
            return False
        in_code = prose.is_code(found)
        return (
            yield from self._rehearsal.is_mention(self._scanner, quoted=quoted, in_code=in_code)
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
            if self.calls > before:  # what is left is markup
                scanner.rest()
            raise
        if self.calls == before:
            self._say(opener)
            return False
        self._prose = Prose()
        return True
