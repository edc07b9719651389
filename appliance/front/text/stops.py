"""Finds stop strings and markers in text that is still streaming."""

import functools
import re
from collections.abc import Iterable

FIRST_WINDOW_CHARACTERS = 256


class StringMatcher:
    """A set of non-empty strings to search for, such as stop strings or a format's markers."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = sorted(set(texts), key=len, reverse=True)
        firsts = "".join(sorted({text[0] for text in self._texts}))
        self._first = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")
        self.may_begin_in = self._first.search

    def __contains__(self, text: str) -> bool:
        return text in self._texts

    def find(self, text: str, start: int = 0, ends_after: int = 0) -> tuple[int, str | None]:
        """Returns the position and the text of the match that ends first.

        That is the only choice that does not depend on how the text was cut into pieces. If two
        matches end together, the longer one wins. If there is no match, the text is None, and the
        position is that of the suffix that could still grow into a match.
        """
        first = self._first.search(text, start)
        if first is None:
            return len(text), None
        window = FIRST_WINDOW_CHARACTERS
        # The window grows, so that an early match does not cost a scan of the whole text.
        while True:
            best, end = None, first.start() + window
            for wanted in self._texts:
                at = text.find(wanted, max(first.start(), ends_after - len(wanted) + 1), end - 1)
                if at >= 0:
                    best, end = wanted, at + len(wanted)
            if best is not None:
                return end - len(best), best
            if end > len(text):
                break
            window *= 4
        return self.tail(text, first.start()), None

    def tail(self, text: str, start: int = 0) -> int:
        """Returns the start of the longest suffix that more text could complete to a match."""
        earliest = max(start, len(text) - len(self._texts[0]) + 1)
        for candidate in self._first.finditer(text, earliest):
            tail = text[candidate.start() :]
            if any(wanted.startswith(tail) and wanted != tail for wanted in self._texts):
                return candidate.start()
        return len(text)


@functools.cache
def on_a_new_line(*markers: str) -> StringMatcher:
    """Matches each marker together with the newlines that templates put before it."""
    return StringMatcher(lines + marker for marker in markers for lines in ("", "\n", "\n\n"))


class StopFilter:
    """Passes text on up to the first stop string, and holds back only what may begin one."""

    def __init__(self, stops: StringMatcher, *, keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.stopped = False

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is safe to send.

        If `may_stop` is false, a stop string may begin in this text but not end in it.
        """
        known, text = len(self._held), self._held + text
        at, stop = self._stops.find(text, ends_after=known if may_stop else len(text))
        if stop is None:
            self._held = text[at:]
            return text[:at]
        self._held = ""
        self.stopped = True
        return text[: at + len(stop)] if self._keep_stop else text[:at]

    def has(self, stop: str) -> bool:
        return stop in self._stops

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
