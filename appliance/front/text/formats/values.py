"""Reads JSON as models write it, and passes on valid JSON while it arrives.

Valid JSON passes unchanged. Unambiguous mistakes are repaired: a raw newline or a stray backslash
in a string, single quotes, a bare key, a trailing comma, and Python's True, False and None.
Anything else raises BrokenCallError.
"""

import re

from appliance.front.text.formats.base import BrokenCallError
from appliance.front.text.formats.scanner import SPACE, EndOfTextError, Reading, Scanner, Sink
from appliance.front.text.formats.syntax import GEMMA_BARE_KEY, GEMMA_QUOTE
from appliance.front.text.grammar.json_schema.schema import to_json
from appliance.front.text.stops import StringMatcher

MAX_DEPTH = 128
BRACKETS = {"{": "}", "[": "]", "(": ")"}
SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
HEX_DIGITS = "0123456789abcdefABCDEF"


def escaped(text: str) -> str:
    """Returns the text as it stands between the quotes of a JSON string."""
    return to_json(text)[1:-1]


class JsonReader:
    """Reads JSON from a scanner into a sink. Each method starts at the first character to read."""

    bare_key = re.compile(r"[\w-]*")
    bare_value = re.compile(r"[\w.+-]*")
    colons: tuple[str, ...] = (":",)  # One of these separates a key from its value.

    def __init__(self, scanner: Scanner, sink: Sink) -> None:
        self._scanner = scanner
        self._sink = sink

    @classmethod
    def repair(cls, text: str) -> str | None:
        """Returns the text as valid JSON, or None if it cannot be read as one value."""
        scanner, pieces = Scanner(), list[str]()
        scanner.feed(f"{text.strip()} ")
        scanner.end(cut=False)
        try:
            next(cls(scanner, pieces.append).value(), None)
        except (BrokenCallError, EndOfTextError):
            return None
        return None if scanner.rest().strip() else "".join(pieces)

    def value(self, depth: int = 0) -> Reading[None]:
        if (yield from self._string(self._sink)):
            return
        if (yield from self._scanner.peek()) in "{[":
            self._sink((yield from self.contents(depth)))
        else:
            self._sink(self._word((yield from self._scanner.word(self.bare_value)).strip()))

    def contents(self, depth: int = 0) -> Reading[str]:
        """Reads an object or an array. Its closing bracket is returned, not passed on.

        Arguments in round brackets become an object.
        """
        scanner, sink = self._scanner, self._sink
        if depth >= MAX_DEPTH:
            raise BrokenCallError
        opening = yield from scanner.character()
        closing, is_object = BRACKETS[opening], opening != "["
        sink("{" if is_object else "[")
        # This is held back, since a comma in it may be a trailing one.
        gap = yield from self._space()
        while not (yield from scanner.take(closing)):
            sink(gap)
            if is_object:
                sink((yield from self.key()))
            yield from self.value(depth + 1)
            gap = yield from self._space()
            if (yield from scanner.take(",")):
                gap += "," + (yield from self._space(after_mark=True))
            elif (yield from scanner.peek()) != closing:
                raise BrokenCallError
        sink("" if "," in gap else gap)
        return "}" if is_object else "]"

    def key(self) -> Reading[str]:
        """Reads up to a member's value, and returns the key with its colon."""
        pieces: list[str] = []
        if not (yield from self._string(pieces.append)):
            if not (word := (yield from self._scanner.word(self.bare_key)).strip()):
                raise BrokenCallError
            pieces.append(to_json(word))
        pieces.append((yield from self._space()))
        if not (yield from self._scanner.take_any(self.colons)):
            raise BrokenCallError
        return "".join(pieces) + ":" + (yield from self._space(after_mark=True))

    def _space(self, *, after_mark: bool = False) -> Reading[str]:
        return self._scanner.word(SPACE)

    def _word(self, word: str) -> str:
        if SCALAR.fullmatch(word := PYTHON_WORDS.get(word, word)):
            return word
        raise BrokenCallError

    def _string(self, sink: Sink) -> Reading[bool]:
        """Reads a string if one comes next."""
        scanner = self._scanner
        if (quote := (yield from scanner.peek())) not in IN_STRING:
            return False
        yield from scanner.character()
        sink('"')
        while True:
            yield from scanner.run(IN_STRING[quote], lambda text: sink(escaped(text)))
            if (yield from scanner.character()) == quote:
                sink('"')
                return True
            sink((yield from self._escape(quote)))

    def _escape(self, quote: str) -> Reading[str]:
        """Reads an escape. A backslash that escapes nothing, as in `\\d`, stays a backslash."""
        scanner = self._scanner
        if quote == "'" and (yield from scanner.take(quote)):
            return "'"
        if (yield from scanner.peek()) in '"\\/bfnrt':
            return "\\" + (yield from scanner.character())
        if not (yield from scanner.take("u")):
            return "\\\\"
        digits = ""
        while len(digits) < 4 and (yield from scanner.peek()) in HEX_DIGITS:
            digits += yield from scanner.character()
        return f"\\u{digits}" if len(digits) == 4 else f"\\\\u{digits}"


class GemmaReader(JsonReader):
    """Reads Gemma 4's notation, which has bare keys and a marker in place of quotes."""

    bare_key = GEMMA_BARE_KEY
    bare_value = re.compile(r"[^,{}\[\]<]*")
    _string_end = StringMatcher([GEMMA_QUOTE])

    def _space(self, *, after_mark: bool = False) -> Reading[str]:
        yield from self._scanner.skip_space()
        return " " if after_mark else ""

    def _word(self, word: str) -> str:
        plain = PYTHON_WORDS.get(word, word or "null")
        return plain if SCALAR.fullmatch(plain) else to_json(word)

    def _string(self, sink: Sink) -> Reading[bool]:
        if not (yield from self._scanner.take(GEMMA_QUOTE)):
            return (yield from super()._string(sink))
        sink('"')
        yield from self._scanner.until(self._string_end, lambda text: sink(escaped(text)))
        sink('"')
        return True


class GemmaKeywordReader(GemmaReader):
    """Reads arguments in the form `(key=value)`, which Gemma 4 uses in long conversations."""

    bare_key = re.compile(r"""[^:=,(){}\[\]<"']*""")
    bare_value = re.compile(r"[^,(){}\[\]<]*")
    colons = (":", "=")
