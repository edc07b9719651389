"""Splits the reasoning that a reply begins with from the answer after it, while they arrive."""

from collections.abc import Callable

from appliance.front.text.formats.base import ReasoningFormat
from appliance.front.text.formats.scanner import EndOfTextError, Reading, Scanner
from appliance.front.text.stops import on_a_new_line


class ThoughtSplitter:
    """Separates the leading reasoning from the answer.

    A tool call inside the reasoning stays reasoning if the model goes on to an answer. If the turn
    ends without one, the call is the answer. So the reasoning is held back from the first call on.
    `openers` are the markers of a call, and `begins_call` checks whether a call follows one.
    """

    def __init__(
        self,
        markers: ReasoningFormat,
        openers: tuple[str, ...],
        begins_call: Callable[[Scanner], Reading[bool]],
        *,
        is_open: bool,
    ) -> None:
        self._markers = markers
        self._openers = openers
        self._begins_call = begins_call
        self._scanner = Scanner()
        self._thought: list[str] = []
        self._held: list[str] = []
        self._reading = self._read()
        self.in_thought = is_open
        self.is_closed = False  # This is set when the closing marker has been read.
        # This is a character offset, set when the answer begins.
        self.answer_start: int | None = None

    def push(self, text: str) -> tuple[str, str]:
        """Returns what `text` adds to the reasoning, and to the answer."""
        self._scanner.feed(text)
        next(self._reading, None)
        thought = "".join(self._thought)
        self._thought.clear()
        return thought, "" if self.answer_start is None else self._scanner.rest()

    def end(self, *, cut: bool) -> None:
        self._scanner.end(cut=cut)

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        try:
            if self.in_thought or (yield from scanner.take_after_space(self._markers.opener)):
                self.in_thought = True
                yield from self._read_thought()
        except EndOfTextError:
            scanner.rewind()
            if self.in_thought and self._held and not scanner.is_cut:
                scanner.unread("".join(self._held))
            elif self.in_thought:
                self._thought += [*self._held, scanner.rest()]
        self.in_thought = False
        self.answer_start = scanner.consumed

    def _read_thought(self) -> Reading[None]:
        scanner, closer = self._scanner, self._markers.closer
        while (yield from scanner.take_after_space(self._markers.opener)):
            pass  # A model may repeat the opener that its prompt already ends with.
        yield from scanner.take("\n")
        ends = on_a_new_line(closer, *self._openers)
        while not (found := (yield from scanner.until(ends, self._thought.append))).endswith(
            closer
        ):
            scanner.unread(found)
            if (yield from self._begins_call(scanner)):
                yield from scanner.until(on_a_new_line(closer), self._held.append)
                if (yield from self._is_all_there_is()):
                    return
                break
            yield from scanner.take(found)
            self._thought.append(found)
        self._thought += self._held
        self.in_thought, self.is_closed = False, True
        if (yield from scanner.take("\n")):
            yield from scanner.take("\n")

    def _is_all_there_is(self) -> Reading[bool]:
        """Makes the held call the answer if the thought ended on it, and nothing follows."""
        scanner, held = self._scanner, "".join(self._held)
        if held.rstrip()[-1] not in ">}]":
            return False
        scanner.anchor()
        if (yield from scanner.at_end_of_turn()):
            scanner.release()
            scanner.unread(held)
            return True
        scanner.rewind()
        return False
