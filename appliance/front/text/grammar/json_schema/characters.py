"""Sets of code points, and the ways in which a JSON string may spell them."""

import codecs
import functools
import re

import numpy as np
import regex

from appliance.front.text.errors import UnenforceableError
from appliance.front.text.grammar.json_schema.ranges import (
    Ranges,
    by_quotient,
    complement,
    digit_regex,
    intersection,
    one_of,
    union,
)
from appliance.front.text.grammar.lark import quoted

LAST_CODE_POINT = 0x10FFFF
FIRST_ASTRAL = 0x10000
# Each of these two blocks has SURROGATE_BLOCK code points.
HIGH_SURROGATES, LOW_SURROGATES = 0xD800, 0xDC00
SURROGATE_BLOCK = 0x400
BASIC_PLANE: Ranges = ((0, HIGH_SURROGATES - 1), (0xE000, FIRST_ASTRAL - 1))
ALL: Ranges = (BASIC_PLANE[0], (0xE000, LAST_CODE_POINT))
NO_CHARACTER = "[a&&b]"


def points_of(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


def inverse(characters: Ranges) -> Ranges:
    return intersection(complement(characters, LAST_CODE_POINT), ALL)


def _members(characters: Ranges) -> str:
    """Writes the inside of a class, in a way that both Python and Rust read."""

    def member(point: int) -> str:
        if point < 0x80:
            return chr(point) if chr(point).isalnum() else rf"\x{point:02x}"
        return rf"\u{point:04x}" if point < FIRST_ASTRAL else rf"\U{point:08x}"

    return "".join(member(a) if a == b else f"{member(a)}-{member(b)}" for a, b in characters)


SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', [*'"', r"\\", r"\x2f", *"bfnrt"], strict=True))
LITERAL = inverse(union([(0, 0x1F), *points_of('"\\')]))
# JSON encoders write these as \uXXXX. Python escapes everything outside ASCII, and Go, Java and
# .NET escape the characters that have a meaning in HTML. None escapes an ASCII letter or digit.
USUALLY_ESCAPED = union([(0, 0x1F), *points_of("\"\\/<>&'+=`"), (0x7F, LAST_CODE_POINT)])
ESCAPED_RUN = re.compile(f"([{_members(USUALLY_ESCAPED)}]+)")


@functools.cache
def with_property(name: str) -> Ranges:
    """Returns the code points that `\\p{name}` matches."""
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _every_code_point())
    except regex.error:
        raise UnenforceableError(f"a pattern names the unknown property {name!r}") from None
    return intersection(tuple((run.start(), run.end() - 1) for run in runs), ALL)


def in_any_case(characters: Ranges) -> Ranges:
    if not characters:
        return characters
    twins = re.findall(f"(?i)[{_members(characters)}]", _cased_letters())
    return union([*characters, *points_of("".join(twins))])


def as_regex(characters: Ranges) -> str:
    """Returns a regex for one of the characters, without JSON escapes."""
    if len(characters) == 1 and characters[0][0] == characters[0][1]:
        return _members(characters)
    return f"[{_members(characters)}]" if characters else NO_CHARACTER


@functools.lru_cache(256)
def as_json_regex(characters: Ranges, escapable: Ranges = USUALLY_ESCAPED) -> str:
    """Returns a regex for one of the characters inside a JSON string, but no lone surrogate."""
    escapes = [
        letter
        for character, letter in SHORT_ESCAPES.items()
        if intersection(characters, points_of(character))
    ]
    escaped = intersection(characters, escapable)
    if basic := intersection(escaped, BASIC_PLANE):
        escapes.append(_unicode_escape(basic, 0))
    astral = _shifted(intersection(escaped, ((FIRST_ASTRAL, LAST_CODE_POINT),)), -FIRST_ASTRAL)
    escapes += [
        rf"{_unicode_escape(high, HIGH_SURROGATES)}\\{_unicode_escape(low, LOW_SURROGATES)}"
        for low, high in by_quotient(astral, SURROGATE_BLOCK).items()
    ]
    options = [rf"\\{one_of(escapes)}"] if escapes else []
    literal = intersection(characters, LITERAL)
    return one_of([as_regex(literal), *options] if literal or not options else options)


def json_text(text: str, quote: str = "") -> str:
    """Returns a terminal for each usual spelling of `text` in JSON, between two `quote`s."""
    runs = ESCAPED_RUN.split(text)  # The odd ones have the characters that may be escaped.
    runs[0] = quote + runs[0]
    runs[-1] += quote
    terminals = [
        f"/{''.join(as_json_regex(points_of(c)) for c in run)}/" if index % 2 else quoted(run)
        for index, run in enumerate(runs)
        if run
    ]
    return " ".join(terminals) or '""'


def _shifted(ranges: Ranges, offset: int) -> Ranges:
    return tuple((first + offset, last + offset) for first, last in ranges)


def _unicode_escape(ranges: Ranges, offset: int) -> str:
    return "u" + digit_regex(_shifted(ranges, offset), 4, base=16)


@functools.cache
def _every_code_point() -> str:
    points = np.arange(LAST_CODE_POINT + 1, dtype="<u4")
    return codecs.utf_32_le_decode(points.tobytes(), "surrogatepass")[0]


@functools.cache
def _cased_letters() -> str:
    return "".join(regex.findall(r"\p{Changes_When_Casemapped}+", _every_code_point()))
