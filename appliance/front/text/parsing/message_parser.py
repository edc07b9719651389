"""Splits a reply that is a series of messages into reasoning, text and calls while it arrives."""

import re
from typing import Literal

from appliance.front.text.chat import Expectation, Piece
from appliance.front.text.formats.base import BrokenCallError, NotACallError
from appliance.front.text.formats.messages import (
    ANSWER,
    BODY,
    HEADER,
    HEADER_MARKERS,
    THOUGHT,
    MessageFormat,
)
from appliance.front.text.formats.scanner import EndOfTextError, Reading, Sink
from appliance.front.text.parsing.reply_reader import ParserInputs, ReplyReader
from appliance.front.text.stops import StopFilter, StringMatcher

HEADER_CHARACTERS = re.compile(r"[A-Za-z0-9_.:/=-]*")
MAX_HEADER_WORDS = 8


class MessageParser(ReplyReader):
    """Parses a reply in Harmony's or Muse's format.

    Stop strings apply only to the content. Messages of the same kind are joined by a newline.
    """

    def __init__(
        self,
        expected: Expectation,
        form: MessageFormat,
        stops: StopFilter | None = None,
        inputs: ParserInputs | None = None,
    ) -> None:
        super().__init__(expected, stops, inputs)
        self._format = form
        self._ends = (form.reasoning.closer, *form.end_markers)
        self._route = THOUGHT if expected.reasoning == "open" else ANSWER
        self._may_stop = True
        # These are the offsets at which the reasoning and the text last ended.
        self._last_ends: dict[str, int] = {}
        self._position = 0  # This is the offset of the current message's next piece.

    @property
    def in_reasoning(self) -> bool:
        return self._route == THOUGHT

    def push(self, text: str, *, may_stop: bool = True) -> list[Piece]:
        self._may_stop = may_stop
        return self._read_on(text)

    def finish(self, *, cut: bool = False) -> list[Piece]:
        self._scanner.end(cut=cut)
        return self._read_on("")

    def _read(self) -> Reading[None]:
        try:
            if self._expected.place != "body" and (yield from self._begins_with_header()):
                yield from self._read_header()
            while True:
                if self._route.kind == "call":
                    yield from self._read_calls()
                yield from self._read_text()
                yield from self._read_header()
        except BrokenCallError:
            self.done = True
        except EndOfTextError:
            pass

    def _begins_with_header(self) -> Reading[bool]:
        """Says whether the reply begins with a header. If it does not, it is the answer."""
        scanner = self._scanner
        scanner.anchor()
        try:
            yield from scanner.skip_space()
            found = yield from scanner.sees(*HEADER_MARKERS, BODY, "to=")
        except EndOfTextError:
            found = scanner.is_cut
        scanner.rewind()
        return found

    def _read_header(self) -> Reading[None]:
        """Reads from the end of a message to the body of the next."""
        scanner, parts, self._route = self._scanner, list[str](), ANSWER
        yield from scanner.take_any(self._ends)
        try:
            found = yield from scanner.until(StringMatcher([BODY, *self._ends]), parts.append)
        except EndOfTextError:
            if scanner.is_cut:
                raise
            found = ""
        header = "".join(parts) + ("" if found else scanner.rest())
        if found != BODY:  # The model has left out the marker that ends the header.
            length = known.end() if (known := HEADER.match(header)) else 0
            scanner.unread(header[length:] + found)
            header = header[:length]
        route = self._format.route(header)
        is_stray = route == ANSWER and found == self._format.reasoning.closer
        # With no tools there can be no call, but a turn that ends on one is no finished answer.
        self.in_call = route.kind == "call" and not self.tools
        self._route = THOUGHT if is_stray or self.in_call else route

    def _read_calls(self) -> Reading[None]:
        """Reads a message's calls, after which any text is content.

        A message that holds no call is treated as reasoning.
        """
        scanner, before, self.in_call = self._scanner, self.calls, True
        scanner.anchor()
        try:
            yield from self._format.read_message(scanner, self, self._route.tool)
        except NotACallError:
            if self.calls > before:
                raise BrokenCallError from None
            scanner.rewind()
            self._route, self.in_call = THOUGHT, False
            return
        self._route = ANSWER
        yield from scanner.skip_space()

    def _read_text(self) -> Reading[None]:
        """Reads up to the end of the message."""
        scanner, self._position = self._scanner, self._scanner.consumed
        sink: Sink = self._add if self.in_reasoning else self._emit_text
        breaks = StringMatcher(self._breaks())
        try:
            while True:
                found = yield from scanner.until(breaks, sink)
                scanner.unread(found)
                if self.enforced or (yield from self._sees_boundary()):
                    return
                yield from scanner.take(found)
                sink(found)
        except EndOfTextError:
            if not self.done:
                sink(scanner.rest())
            raise
        finally:
            if self._stops is not None:
                self._add(self._stops.flush())

    def _breaks(self) -> tuple[str, ...]:
        """Returns the markers at which the current message may end."""
        if not self.enforced:
            unclosed = self._format.thought_breaks if self.in_reasoning else ()
            return (*self._ends, "<|start|>", "<|channel|>", *unclosed)
        if self._expected.shape and not (self.in_reasoning or self.calls):
            return ()  # Inside a constrained answer, a marker is only the contents of a string.
        return (self._format.reasoning.closer,)

    def _sees_boundary(self) -> Reading[bool]:
        """Says whether a message ends here. A marker that no header follows is only quoted."""
        scanner, is_closed = self._scanner, False
        scanner.anchor()
        try:
            if is_closed := (yield from scanner.take_any(self._ends)):
                yield from scanner.skip_space_if_any()
                if (yield from scanner.at_end()) or (yield from scanner.sees("<|start|>")):
                    return True
            for _ in range(MAX_HEADER_WORDS):
                yield from scanner.take_any(HEADER_MARKERS)
                yield from scanner.word(HEADER_CHARACTERS)
                yield from scanner.take(" ")
                if (yield from scanner.sees(BODY)):
                    return True
        except EndOfTextError:
            return is_closed and scanner.is_cut
        finally:
            scanner.rewind()
        return False

    def _emit_text(self, text: str) -> None:
        if self._stops is None:
            self._add(text)
            return
        self._add(self._stops.push(text, may_stop=self._may_stop))
        if self._stops.stopped:
            self.done = True
            raise EndOfTextError

    def _add(self, text: str) -> None:
        kind: Literal["reasoning", "text"] = "reasoning" if self.in_reasoning else "text"
        if not text or (kind == "text" and self._expected.must_call):
            return
        if (last_end := self._last_ends.get(kind, self._position)) != self._position:
            self._pieces.append(Piece(kind, "\n", last_end))
        self._last_ends[kind] = self._position = self._position + len(text)
        self._pieces.append(Piece(kind, text, self._position))
