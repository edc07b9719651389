"""Parses a schema's `pattern` into a tree.

A pattern means what ECMA-262 says, so `\\d` and `\\w` are ASCII. The reader also takes the syntax
of Python and Rust that schemas hold in practice, such as `(?i)`, `(?P<name>` and `\\A`.
"""

import re
from typing import Literal

from msgspec import Struct

from appliance.front.text.errors import SchemaError, UnenforceableError
from appliance.front.text.grammar.json_schema.characters import (
    ALL,
    FIRST_ASTRAL,
    HIGH_SURROGATES,
    LAST_CODE_POINT,
    LOW_SURROGATES,
    SURROGATE_BLOCK,
    as_regex,
    in_any_case,
    inverse,
    points_of,
    with_property,
)
from appliance.front.text.grammar.json_schema.ranges import Ranges, intersection, union

MAX_GROUP_DEPTH = 32
CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "0": "\0"}
LINE_BREAKS = "\n\r\u2028\u2029"
CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union(
        [(0x2000, 0x200A), *points_of(f" \t\v\f\xa0\u1680\u202f\u205f\u3000\ufeff{LINE_BREAKS}")]
    ),
}
ANCHORS: dict[str, Literal["^", "$"]] = {"^": "^", "$": "$", r"\A": "^", r"\Z": "$", r"\z": "$"}
GROUP = re.compile(
    r"\((?:\?(?:(?P<look><?[=!])|P?<(?P<name>\w+)>|(?P<flags>[imsu]*)(?P<end>[:)])))?"
)
BACKREFERENCE = re.compile(r"\\([1-9]\d?)|\\k<(\w+)>|\(\?P=(\w+)\)")
QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{0,9}))?\})\??")
CODE_POINT = re.compile(r"\\(?:[ux]\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))")
CONTROL_LETTER = re.compile(r"\\c([A-Za-z])")
PROPERTY = re.compile(r"\\([pP])(?:\{([\w =]+)\}|([A-Z]))")
POSIX_CLASS = re.compile(r"\[:(alnum|alpha|digit|lower|upper|xdigit):\]")
_WORD = as_regex(CLASSES["w"])
WORD_BOUNDARIES = {
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}


class Characters(Struct, frozen=True):
    ranges: Ranges


class Branches(Struct, frozen=True):
    branches: list[list["Node"]]
    captures: bool = False


class Repeat(Struct, frozen=True):
    body: "Node"
    least: int
    most: int | None


class Anchor(Struct, frozen=True):
    kind: Literal["^", "$"]


class Lookaround(Struct, frozen=True):
    kind: str  # what follows "(?": "=", "!", "<=" or "<!"
    body: Branches


class Irregular(Struct, frozen=True):
    """A construct that only a backtracking engine matches, in that engine's syntax."""

    regex: str
    takes_text: bool = False


Node = Characters | Branches | Repeat | Anchor | Lookaround | Irregular


def parse(pattern: str) -> Branches:
    """Raises SchemaError for a broken pattern, and UnenforceableError for unknown syntax."""
    return _Reader(pattern).whole()


def restated(node: Node) -> str:
    """Writes a tree in the syntax of Rust's fancy-regex, with every class spelt out."""
    match node:
        case Characters(ranges):
            return as_regex(ranges)
        case Branches(branches, captures):
            inner = "|".join("".join(map(restated, nodes)) for nodes in branches)
            return f"({inner})" if captures else f"(?:{inner})"
        case Repeat(body, least, most):
            return f"{restated(body)}{{{least},{'' if most is None else most}}}"
        case Anchor(kind):
            return kind
        case Lookaround(kind, body):
            return f"(?{kind}{restated(body)})"
    return node.regex


def _span(first: int, last: int) -> Ranges:
    if first > last or last > LAST_CODE_POINT:
        raise SchemaError("a pattern has a range of characters that is out of order")
    if characters := intersection(((first, last),), ALL):
        return characters
    raise UnenforceableError("a pattern names half of a surrogate pair")


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        self._flags = ""
        self._groups: list[str | None] = []  # the name of each capturing group so far

    def whole(self) -> Branches:
        tree = Branches(self._branches(0))
        if self._at < len(self._pattern):
            raise SchemaError("a pattern closes a group that it did not open")
        return tree

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _next(self) -> str:
        if self._at == len(self._pattern):
            raise SchemaError("a pattern ends inside a group, a class or an escape")
        self._at += 1
        return self._pattern[self._at - 1]

    def _branches(self, depth: int) -> list[list[Node]]:
        if depth > MAX_GROUP_DEPTH:
            raise UnenforceableError("a pattern's groups nest too deeply")
        branches: list[list[Node]] = [[]]
        while self._pattern[self._at : self._at + 1] not in ("", ")"):
            if self._take("|"):
                branches.append([])
            else:
                branches[-1].append(self._quantified(self._atom(depth)))
        return branches

    def _quantified(self, node: Node) -> Node:
        if not (found := self._match(QUANTIFIER)):
            return node
        if found[1]:
            return Repeat(node, int(found[1] == "+"), 1 if found[1] == "?" else None)
        least = int(found[2])
        most = least if found[3] is None else int(found[4]) if found[4] else None
        if most is not None and most < least:
            raise SchemaError("a pattern has a count whose bounds are out of order")
        return Repeat(node, least, most)

    def _atom(self, depth: int) -> Node:
        if reference := self._match(BACKREFERENCE):
            return self._backreference(reference)
        if opening := self._match(GROUP):
            return self._group(opening, depth)
        if self._pattern.startswith(("*", "+", "?", "{,"), self._at):
            raise UnenforceableError(f"a pattern has an unknown construct at {self._at}")
        for anchor, kind in ANCHORS.items():
            if self._take(anchor):
                is_of_line = "m" in self._flags and anchor == kind
                return Irregular(f"(?m:{kind})") if is_of_line else Anchor(kind)
        for boundary, lookarounds in WORD_BOUNDARIES.items():
            if self._take(boundary):
                return Irregular(lookarounds)
        if self._take("."):
            return Characters(ALL if "s" in self._flags else inverse(points_of(LINE_BREAKS)))
        if self._take("["):
            return Characters(self._class())
        member = self._member()
        return Characters(self._cased(_span(member, member)) if isinstance(member, int) else member)

    def _backreference(self, found: re.Match[str]) -> Irregular:
        name = found[2] or found[3]
        number = (
            self._groups.index(name) + 1 if name and name in self._groups else int(found[1] or 0)
        )
        if not 0 < number <= len(self._groups):
            raise UnenforceableError(f"a pattern's {found[0]} refers to no earlier group")
        return Irregular(rf"(?{'i' * ('i' in self._flags)}:\{number})", takes_text=True)

    def _group(self, opening: re.Match[str], depth: int) -> Node:
        outer_flags = self._flags
        self._flags += opening["flags"] or ""
        if opening["end"] == ")":
            return Branches([[]])
        captures = not (opening["look"] or opening["end"])
        self._groups += [opening["name"]] * captures
        body = Branches(self._branches(depth + 1), captures)
        self._next()
        self._flags = outer_flags
        return Lookaround(opening["look"], body) if opening["look"] else body

    def _cased(self, characters: Ranges) -> Ranges:
        return in_any_case(characters) if "i" in self._flags else characters

    def _class(self) -> Ranges:
        negated = self._take("^")
        parts: list[tuple[int, int]] = []
        while not self._take("]"):
            if posix := self._match(POSIX_CLASS):
                parts += intersection(with_property(posix[1]), ((0, 0x7F),))
            elif not isinstance(first := self._member(), int):
                parts += first
            elif self._pattern.startswith("-]", self._at) or not self._take("-"):
                parts += _span(first, first)
            elif isinstance(last := self._member(), int):
                parts += _span(first, last)
            else:  # The hyphen of [a-\d] stands for itself.
                parts += [*_span(first, first), *points_of("-"), *last]
        members = self._cased(union(parts))
        return inverse(members) if negated else members

    def _member(self) -> int | Ranges:
        """Reads a code point, or an escape that names a class."""
        if found := self._match(CODE_POINT):
            return self._paired(int(found[found.lastindex or 0], 16))
        if found := self._match(CONTROL_LETTER):
            return ord(found[1]) % 32
        if found := self._match(PROPERTY):
            members = with_property(found[2] or found[3])
            return inverse(members) if found[1] == "P" else members
        if (character := self._next()) != "\\":
            return ord(character)
        name = self._next()
        if name.lower() in CLASSES:
            return inverse(CLASSES[name.lower()]) if name.isupper() else CLASSES[name]
        if name in CONTROLS or name == "b":
            return ord(CONTROLS.get(name, "\b"))
        if name.isascii() and name.isalnum():
            raise UnenforceableError(f"a pattern has \\{name}")
        return ord(name)

    def _paired(self, point: int) -> int:
        """Joins a high surrogate with a low one that follows it."""
        following = CODE_POINT.match(self._pattern, self._at)
        if following and point - HIGH_SURROGATES in range(SURROGATE_BLOCK):
            low = int(following[following.lastindex or 0], 16) - LOW_SURROGATES
            if low in range(SURROGATE_BLOCK):
                self._at = following.end()
                return FIRST_ASTRAL + (point - HIGH_SURROGATES) * SURROGATE_BLOCK + low
        return point
