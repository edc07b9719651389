"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that yields whenever it needs more text. It decides nothing before the text
that settles it has come, so its result does not depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import TypeVar

from appliance.front.text.stops import StringMatcher

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")


class EndOfTextError(Exception):
    """The parser needs more text, and none will come."""


def discard(text: str) -> None:
    """Drops the text. This is the sink for markup."""


class Scanner:
    """A cursor over streaming text, whose reading methods yield until enough text has arrived."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._dropped = 0  # This many characters were consumed before `_text`.
        self._anchor: int | None = None
        self._ended = False
        self.is_cut = False  # A limit ended the text, and the model would have gone on.

    @property
    def consumed(self) -> int:
        return self._dropped + self._at

    def feed(self, text: str) -> None:
        if self._anchor is None:
            self._dropped += self._at
            self._text = self._text[self._at :] + text
            self._at = 0
        else:
            self._text += text

    def pass_over(self, text: str) -> bool:
        """Counts `text` as fed and consumed, unless earlier text is still waiting to be read."""
        if self._at < len(self._text) or self._anchor is not None:
            return False
        self._dropped += self._at + len(text)
        self._text, self._at = "", 0
        return True

    def end(self, *, cut: bool) -> None:
        self._ended, self.is_cut = True, cut

    def anchor(self) -> None:
        """Keeps the text from here on, until `release` or `rewind`."""
        self._anchor = self._at

    def release(self) -> None:
        self._anchor = None

    def rewind(self) -> None:
        if self._anchor is not None:
            self._at, self._anchor = self._anchor, None

    def unread(self, text: str) -> None:
        """Puts back the text that was consumed last. There must be no anchor."""
        if self._text.endswith(text, 0, self._at):
            self._at -= len(text)
        else:
            self._dropped = self.consumed - len(text)
            self._text, self._at = text + self._text[self._at :], 0

    def look_ahead(self, read: Callable[["Scanner"], Reading[T]]) -> Reading[T]:
        """Runs `read` on the upcoming text without consuming it, and returns the result."""
        other, seen = Scanner(), list[str]()
        reading = read(other)
        try:
            while True:
                seen.append(self.rest())
                other.feed(seen[-1])
                if self._ended:
                    other.end(cut=self.is_cut)
                try:
                    next(reading)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                yield
        finally:
            self.unread("".join(seen))

    def rest(self) -> str:
        """Consumes and returns all the text that has arrived."""
        text, self._at = self._text[self._at :], len(self._text)
        return text

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._at == len(self._text)

    def at_end_of_turn(self) -> Reading[bool]:
        """Consumes space, and tells whether the model has chosen to end its reply after that."""
        yield from self.skip_space_if_any()
        return (yield from self.at_end()) and not self.is_cut

    def peek(self) -> Reading[str]:
        while self._at == len(self._text):
            yield from self._more()
        return self._text[self._at]

    def character(self) -> Reading[str]:
        character = yield from self.peek()
        self._at += 1
        return character

    def take(self, literal: str) -> Reading[bool]:
        """Consumes `literal` if it comes next."""
        while not self._text.startswith(literal, self._at):
            if not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield from self._more()
        self._at += len(literal)
        return True

    def take_any(self, literals: Iterable[str]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.take(literal)):
                return True
        return False

    def skip_all(self, *literals: str) -> Reading[None]:
        """Consumes any run of these literals and of space."""
        yield from self.skip_space()
        while (yield from self.take_any(literals)):
            yield from self.skip_space()

    def sees(self, *literals: str) -> Reading[bool]:
        """Says whether one of `literals` comes next, and consumes nothing."""
        for literal in literals:
            if (yield from self.take(literal)):
                self._at -= len(literal)
                return True
        return False

    def take_after_space(self, literal: str) -> Reading[bool]:
        """Consumes space and `literal`, or nothing."""
        self.anchor()
        yield from self.skip_space()
        if (yield from self.take(literal)):
            self.release()
            return True
        self.rewind()
        return False

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Consumes a run of `characters`, up to the first character that is not one of them."""
        while True:
            if (found := characters.match(self._text, self._at)) and found[0]:
                self._at = found.end()
                sink(found[0])
            if self._at < len(self._text):
                return
            yield from self._more()

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Reading[None]:
        return self.run(SPACE, discard)

    def skip_space_if_any(self) -> Reading[None]:
        """Skips whitespace. Unlike `skip_space`, it allows the text to end there."""
        with suppress(EndOfTextError):
            yield from self.skip_space()

    def until(self, markers: StringMatcher, sink: Sink) -> Reading[str]:
        """Passes on the text before the next marker, then consumes the marker and returns it."""
        while True:
            at, marker = markers.find(self._text, self._at)
            before, self._at = self._text[self._at : at], at
            if before:
                sink(before)
            if marker is not None:
                self._at += len(marker)
                return marker
            if self._ended:
                raise EndOfTextError
            yield

    def _more(self) -> Reading[None]:
        if self._ended:
            raise EndOfTextError
        yield
