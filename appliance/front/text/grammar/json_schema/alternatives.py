"""Defines a schema's normal form: a list of alternatives that each have a single type."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from appliance.front.text.chat import Schema
from appliance.front.text.grammar.json_schema.keywords import ALWAYS, NEVER, Kind, Number, Subschema
from appliance.front.text.grammar.json_schema.schema import type_of


class Postponed(Struct, frozen=True):
    """A keyword, such as `not` or `if`, that is expanded after the simple keywords."""

    keyword: str
    schema: Subschema  # A value must violate it, unless one of the next two fields is set.
    key: str | None = None  # An object that has this key must satisfy the schema.
    branches: bool = False  # A value must meet the schema's `if`, `then` and `else`.


# A value has to meet all of a conjunction's parts.
Conjunction = tuple[Subschema | Postponed, ...]
Bound = tuple[Number, bool]  # The flag says whether the bound is exclusive.
IMPOSSIBLE: Conjunction = (NEVER,)
NUMBERS = ("integer", "number")


def conjoined(given: Conjunction, schema: Subschema) -> Conjunction:
    if schema is ALWAYS or schema in given or given == IMPOSSIBLE:
        return given
    return IMPOSSIBLE if schema is NEVER else (*given, schema)


def excluding(given: Conjunction, schema: Subschema, keyword: str) -> Conjunction:
    """Adds that the value violates `schema`, because `keyword` asks for that."""
    if schema is NEVER or Postponed(keyword, schema) in given or given == IMPOSSIBLE:
        return given
    if schema is ALWAYS or schema in given:
        return IMPOSSIBLE
    return (*given, Postponed(keyword, schema))


class Alternative(Struct, frozen=True):
    """A set of values of one JSON type, described without `anyOf`, `$ref` or other combiners."""

    kind: Kind
    constants: tuple[Any, ...] | None = None  # A scalar's values are listed here if they are known.
    excluded: tuple[Any, ...] = ()
    least: int = 0  # The bounds count characters, items or properties.
    most: int | None = None

    low: Bound | None = None
    high: Bound | None = None
    divisors: tuple[Number, ...] = ()
    fractional: bool = False

    # The flag says whether the pattern must match or must not.
    patterns: tuple[tuple[str, bool], ...] = ()

    prefix: tuple[Conjunction, ...] = ()
    items: Conjunction = ()  # This applies to the items after the prefix.
    unique: bool = False

    members: dict[str, Conjunction] = {}
    # These are the keys of `properties`. Other members may stand anywhere.
    order: tuple[str, ...] = ()
    required: frozenset[str] = frozenset()
    scopes: tuple[Subschema, ...] = ()  # These schemas constrain the values of undeclared keys.
    names: Conjunction = ()
    # These describe the undeclared keys and their values.
    extras: tuple[tuple["Alternative", Conjunction], ...] = ()

    postponed: tuple[Postponed, ...] = ()
    left_out: frozenset[str] = frozenset()  # A value in this set may still violate these keywords.

    def leaving_out(self, *keywords: str) -> Self:
        return replace(self, left_out=self.left_out.union(keywords))

    def postponing(self, *keywords: Postponed) -> Self:
        return replace(self, postponed=self.postponed + keywords)

    def matching(self, pattern: str, *, holds: bool = True) -> Self:
        return replace(self, patterns=tuple(dict.fromkeys([*self.patterns, (pattern, holds)])))

    def counted(self, least: int, most: int | None) -> Self:
        bounds = [bound for bound in (self.most, most) if bound is not None]
        return replace(self, least=max(self.least, least), most=min(bounds, default=None))

    def above(self, bound: Bound) -> Self:
        return replace(self, low=max(bound, self.low or bound))

    def below(self, bound: Bound) -> Self:
        return replace(self, high=min(bound, self.high or bound, key=lambda b: (b[0], not b[1])))

    def item(self, index: int) -> Conjunction:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def has_number(self, number: Number) -> bool:
        is_whole = number == int(number)
        return (
            (is_whole if self.kind == "integer" else not (is_whole and self.fractional))
            and (self.low is None or (number, False) >= self.low)
            and (self.high is None or (number, self.high[1]) <= (self.high[0], False))
            and all(is_multiple(number, divisor) for divisor in self.divisors)
            and number not in self.excluded
        )


def exact(number: Number) -> Fraction:
    """Returns the decimal that a number is written as, and not its nearest binary fraction."""
    return Fraction(str(number))


def is_multiple(number: Number, divisor: Number) -> bool:
    return exact(number) % exact(divisor) == 0


def bounds_of(schema: Subschema) -> tuple[list[Bound], list[Bound]]:
    """Returns the schema's lower bounds and its upper bounds."""

    def side(inclusive: Number | None, exclusive: Number | None) -> list[Bound]:
        stated = ((inclusive, False), (exclusive, True))
        return [(number, flag) for number, flag in stated if number is not None]

    return (
        side(schema.minimum, schema.exclusive_minimum),
        side(schema.maximum, schema.exclusive_maximum),
    )


def typed(given: Alternative, schema: Subschema) -> Alternative | None:
    """Returns the part of `given` that has one of the schema's types."""
    kinds = [schema.type] if isinstance(schema.type, str) else schema.type
    if kinds is None or given.kind in kinds or (given.kind == "integer" and "number" in kinds):
        return given
    if given.kind == "number" and "integer" in kinds and not given.fractional:
        constants = given.constants and tuple(of_kind(given.constants, "integer"))
        return None if constants == () else replace(given, kind="integer", constants=constants)
    return None


def of_kind(constants: Iterable[Any], kind: Kind) -> list[Any]:
    if kind not in NUMBERS:
        return [constant for constant in constants if type_of(constant) == kind]
    numbers = [constant for constant in constants if type_of(constant) in NUMBERS]
    return numbers if kind == "number" else [int(n) for n in numbers if n == int(n)]


def shape_of(constant: list[Any] | dict[str, Any]) -> Schema:
    """Returns a schema that, among values of its type, only this array or object satisfies."""
    if isinstance(constant, list):
        items = [{"enum": [item]} for item in constant]
        return {"items": items, "minItems": len(items), "maxItems": len(items)}
    properties = {key: {"enum": [value]} for key, value in constant.items()}
    return {"properties": properties, "required": list(constant), "additionalProperties": False}
