"""Parses the rules of a GBNF grammar."""

import re
from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.json_schema.characters import ALL, LAST_CODE_POINT, inverse
from appliance.front.text.grammar.json_schema.ranges import Ranges, intersection, union

Token = tuple[str, str]  # A token is its kind and its text.

MAX_GROUP_DEPTH = 64
CHARACTER = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|."
CLASS_MEMBER = re.compile(f"({CHARACTER})(?:-({CHARACTER}))?")
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class CharacterSet(Struct, eq=False):
    ranges: Ranges


class RuleReference(Struct, eq=False):
    name: str


class Concatenation(Struct, eq=False):
    parts: list["Node"]


class Alternation(Struct, eq=False):
    parts: list["Node"]


class Repetition(Struct, eq=False):
    parts: list["Node"]  # There is exactly one.
    least: int
    most: int | None


Node = CharacterSet | RuleReference | Concatenation | Alternation | Repetition


def parse(tokens: list[Token]) -> dict[str, Node]:
    """Returns each rule's body by its name. The tokens have no line breaks or comments."""
    heads = [index - 1 for index, (_, text) in enumerate(tokens) if text == "::="]
    if heads[:1] != [0] or any(tokens[head][0] != "name" for head in heads):
        raise SchemaError("each rule has to begin with its name and `::=`")
    rules: dict[str, Node] = {}
    for head, end in pairwise([*heads, len(tokens)]):
        if (name := tokens[head][1]) in rules:
            raise SchemaError(f"the rule {name!r} is defined twice")
        rules[name] = _choice(iter(tokens[head + 2 : end]), name, 0)
    if missing := {"root"}.union(*map(references, rules.values())) - rules.keys():
        raise SchemaError(f"the rule {min(missing)!r} is not defined")
    return rules


def references(node: Node) -> set[str]:
    if isinstance(node, RuleReference):
        return {node.name}
    return set() if isinstance(node, CharacterSet) else set().union(*map(references, node.parts))


def _choice(tokens: Iterator[Token], rule: str, depth: int) -> Node:
    """Reads up to the parenthesis that closes the group, or at depth 0 to the rule's end."""
    if depth > MAX_GROUP_DEPTH:
        raise SchemaError(f"the groups of the rule {rule!r} nest too deeply")
    branches: list[list[Node]] = [[]]
    is_closed = False
    for kind, text in tokens:
        if is_closed := text == ")":
            break
        if text == "|":
            branches.append([])
        elif kind == "count" or text in QUANTIFIERS:
            if not branches[-1]:
                raise SchemaError(f"the rule {rule!r} has a {text} that follows nothing")
            branches[-1].append(Repetition([branches[-1].pop()], *_counts(text)))
        else:
            branches[-1].append(
                _choice(tokens, rule, depth + 1) if text == "(" else _atom(kind, text)
            )
    if is_closed != bool(depth):
        raise SchemaError(f"the parentheses of the rule {rule!r} do not match")
    options = [parts[0] if len(parts) == 1 else Concatenation(parts) for parts in branches]
    return options[0] if len(options) == 1 else Alternation(options)


def _counts(text: str) -> tuple[int, int | None]:
    if text in QUANTIFIERS:
        return QUANTIFIERS[text]
    first, comma, last = "".join(text[1:-1].split()).partition(",")
    last = last if comma else first
    if not (first or comma) or max(len(first), len(last)) > 9 or int(first or 0) > int(last or 1e9):
        raise SchemaError(f"{text[:20]} is no count")
    return int(first or 0), int(last) if last else None


def _atom(kind: str, text: str) -> Node:
    if kind == "name":
        return RuleReference(text)
    if kind == "string":
        characters = re.findall(CHARACTER, text[1:-1])
        return Concatenation([CharacterSet(_span(each, each)) for each in characters])
    if kind == "set":
        negated = text.startswith("[^")
        members = CLASS_MEMBER.findall(text[1 + negated : -1])
        ranges = union(span for first, last in members for span in _span(first, last or first))
        return CharacterSet(inverse(ranges) if negated else ranges)
    return CharacterSet(ALL)


def _span(first: str, last: str) -> Ranges:
    low, high = _code_point(first), _code_point(last)
    if high > LAST_CODE_POINT or low > high or not (span := intersection(((low, high),), ALL)):
        raise SchemaError(f"{first}-{last} is no range of characters")
    return span


def _code_point(text: str) -> int:
    if len(text) > 2:
        return int(text[2:], 16)
    return ord({r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(text, text[-1]))
