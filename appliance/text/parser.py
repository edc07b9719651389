"""Splits a reply into reasoning, text and tool calls while it arrives."""

from contextlib import suppress
from typing import Literal

from appliance.text.chat import Expectation, Piece
from appliance.text.formats.base import NotACallError, ReasoningFormat, ToolFormat
from appliance.text.scanner import EndOfTextError, Reading, Scanner
from appliance.text.stops import Needles


def _on_a_new_line(*markers: str) -> Needles:
    """Templates set markers off with newlines, which are no part of the text before them."""
    return Needles(lines + marker for marker in markers for lines in ("", "\n", "\n\n"))


class ReplyParser:
    def __init__(
        self, expected: Expectation, tools: ToolFormat, reasoning: ReasoningFormat | None
    ) -> None:
        self._expected = expected
        self._format = tools
        self._openers = (tools.opener,) if expected.tools else ()
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self.tools = {tool.name: tool for tool in expected.tools}
        self.calls = 0
        self.in_call = False  # after `finish`: a call was cut short
        self.in_reasoning = expected.reasoning == "open"
        self._reading = self._read(reasoning)

    @property
    def done(self) -> bool:
        """Whether the one call that was allowed has been read."""
        return self._expected.one_call and self.calls > 0 and not self.in_call

    def push(self, text: str) -> list[Piece]:
        self._scanner.feed(text)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        self._scanner.end()
        return self.push("")

    # What a tool format reports.

    def begin_call(self, name: str) -> None:
        self._scanner.release()
        self.in_reasoning = False
        self.in_call = True
        self.calls += 1
        self._pieces.append(Piece("call", name))

    def add_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def end_call(self) -> None:
        self.in_call = False
        self._pieces.append(Piece("call_end", ""))
        if self._expected.one_call:
            raise EndOfTextError

    def _emit(self, kind: Literal["reasoning", "arguments"], text: str) -> None:
        if self._pieces and self._pieces[-1].kind == kind:
            text = self._pieces.pop().text + text
        if text:
            self._pieces.append(Piece(kind, text))

    def _say(self, text: str) -> None:
        """`text` is the last that the scanner has consumed."""
        if self.in_reasoning:
            self._emit("reasoning", text)
        elif text and not self._expected.must_call:  # there, it can only begin an opener
            self._pieces.append(Piece("text", text, self._scanner.consumed))

    def _read(self, reasoning: ReasoningFormat | None) -> Reading[None]:
        try:
            closer = None
            if reasoning and self._expected.reasoning != "none":
                closer = yield from self._read_reasoning(reasoning)
            yield from self._read_answer(closer)
        except EndOfTextError:
            self._scanner.rewind()
            rest = self._scanner.rest()
            if not (self.in_call or self.done or self._begins_markup(rest)):
                self._say(rest)

    def _begins_markup(self, held: str) -> bool:
        """Whether what may have begun a marker cannot be text, since the text has to be JSON."""
        shape = self._expected.shape
        is_json = shape is not None and shape.schema is not None
        return is_json and not self.in_reasoning and held.lstrip().startswith("<")

    def _read_reasoning(self, markers: ReasoningFormat) -> Reading[str | None]:
        """Returns the closing marker if a call came first, so that it may yet follow."""
        scanner = self._scanner
        if not self.in_reasoning:
            if not (yield from self._take_at_start(markers.opener)):
                return None
            self.in_reasoning = True
        yield from scanner.take("\n")
        ends = _on_a_new_line(markers.closer, *self._openers)
        while True:
            marker = yield from scanner.until(ends, self._say)
            if marker.endswith(markers.closer):
                break
            if (yield from self._read_calls(marker)):
                return markers.closer
        self.in_reasoning = False
        if (yield from scanner.take("\n")):
            yield from scanner.take("\n")
        return None

    def _read_answer(self, stray: str | None) -> Reading[None]:
        if self._openers and not self.calls:
            if (yield from self._take_at_start(self._format.opener)):
                yield from self._read_calls(self._format.opener)
            elif self._format.bare:
                yield from self._read_calls("")
        # Inside a constrained answer an opener is just the contents of a string.
        openers = () if self._expected.shape and not self.calls else self._openers
        markers = _on_a_new_line(*openers, *([stray] if stray else []))
        while True:
            marker = yield from self._scanner.until(markers, self._say)
            if stray and marker.endswith(stray):
                yield from self._scanner.skip_space()
            else:
                yield from self._read_calls(marker)

    def _take_at_start(self, marker: str) -> Reading[bool]:
        self._scanner.anchor()
        yield from self._scanner.skip_space()
        if (yield from self._scanner.take(marker)):
            self._scanner.release()
            return True
        self._scanner.rewind()
        return False

    def _read_calls(self, opener: str) -> Reading[bool]:
        """Reads what follows an opener. If that is no call, the opener was text."""
        before = self.calls
        self.in_call = bool(opener) or self._expected.must_call
        self._scanner.anchor()
        try:
            with suppress(NotACallError):
                yield from self._format.read(self._scanner, self, opened=bool(opener))
        except EndOfTextError:
            if self.calls > before:  # what is left is markup
                self._scanner.rest()
            raise
        self.in_call = False
        self._scanner.rewind()
        if self.calls == before:
            self._say(opener)
            return False
        yield from self._scanner.skip_space()
        return True
