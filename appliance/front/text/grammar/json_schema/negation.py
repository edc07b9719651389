"""Finds the values that violate a schema, as `not`, `if` and `oneOf` need them.

The result always contains every such value. Where they cannot be described exactly, the alternative
stays unchanged, and the keyword that asked for the negation is marked as left out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from msgspec.structs import replace

from appliance.front.text.grammar.json_schema.alternatives import (
    IMPOSSIBLE,
    NUMBERS,
    Alternative,
    Conjunction,
    bounds_of,
    excluding,
    is_multiple,
    of_kind,
    shape_of,
    typed,
)
from appliance.front.text.grammar.json_schema.finishing import finished_scalar
from appliance.front.text.grammar.json_schema.keywords import ALWAYS, NEVER, Subschema
from appliance.front.text.grammar.json_schema.narrowing import Narrowing
from appliance.front.text.grammar.json_schema.string_formats import FORMATS, INEXACT_FORMATS

MAX_SPLITS = 32  # The postponed keywords of one value may add this many alternatives.

# Each way is a part of the given alternative that violates a keyword. None is an empty part.
_Ways = Iterator[Alternative | None]


class Negation:
    """`is_empty` and `is_viable` are those of `NormalForm`, which looks into nested values."""

    def __init__(
        self,
        narrowing: Narrowing,
        is_empty: Callable[[Conjunction], bool],
        is_viable: Callable[[Alternative], bool],
    ) -> None:
        self._narrowing = narrowing
        self._document = narrowing.document
        self._is_empty = is_empty
        self._is_viable = is_viable

    def violating(
        self, given: Alternative, part: object, keyword: str, depth: int = 0
    ) -> list[Alternative]:
        """Returns parts of `given` that hold all of its values that violate the schema."""
        schema = self._document.read(part)
        if not self._overlaps(given, schema, depth):
            return [given]
        unknown = given.leaving_out(keyword)
        ways: list[Alternative] = []
        for way in self._violations(given, schema, keyword, depth + 1):
            found = way and self._narrowing.checked(way)
            if found and found not in ways and self._is_viable(found):
                ways.append(found)
            if found == unknown or len(ways) > MAX_SPLITS:
                return [unknown]
        return ways

    def _overlaps(self, given: Alternative, schema: Subschema, depth: int) -> bool:
        """Returns False if it is known that no value of `given` satisfies the schema."""
        narrowing = self._narrowing
        return any(
            self._is_viable(each) and finished_scalar(each, narrowing.strings, narrowing.probe)
            for each in narrowing.satisfying([given], schema, depth)
        )

    def _violating_all(
        self, given: Alternative, parts: list[Any], keyword: str, depth: int
    ) -> list[Alternative]:
        found = [given]
        for part in parts:
            found = [way for each in found for way in self.violating(each, part, keyword, depth)]
            if len(found) > MAX_SPLITS:
                return [given.leaving_out(keyword)]
        return found

    def _violations(self, given: Alternative, schema: Subschema, keyword: str, depth: int) -> _Ways:
        """Yields the ways for every keyword, since one violated keyword is enough."""
        if typed(given, schema) != given:  # The schema asks for an integer.
            # With enough digits a fraction rounds to a whole float, which only the final validation
            # can detect.
            fractional = replace(given, fractional=True)
            yield fractional if given.constants else fractional.leaving_out(keyword)
        for constants in schema.constant_lists():
            yield from self._other_than(given, constants, keyword, depth)
        least, most = schema.counts(given.kind)
        if least:
            yield given.counted(0, least - 1)
        if most is not None:
            yield given.counted(most + 1, None)
        if given.kind == "object":
            yield from self._of_object(given, schema, keyword, depth)
        elif given.kind == "array":
            yield from self._of_array(given, schema, keyword)
        elif given.kind == "string":
            yield from self._of_string(given, schema, keyword)
        elif given.kind in NUMBERS:
            yield from _of_number(given, schema, keyword)
        yield from self._of_combiners(given, schema, keyword, depth)

    def _of_combiners(
        self, given: Alternative, schema: Subschema, keyword: str, depth: int
    ) -> _Ways:
        narrowing = self._narrowing
        target = None if schema.ref is None else self._document.target(schema)
        if (schema.ref is not None and not target) or schema.dynamic_ref or schema.recursive_ref:
            yield given.leaving_out(keyword)
        for part in [target, *schema.all_of] if target else schema.all_of:
            yield from self.violating(given, part, keyword, depth)
        for parts in (schema.any_of, schema.one_of):
            yield from () if parts is None else self._violating_all(given, parts, keyword, depth)
        for first, second in combinations(schema.one_of or (), 2):
            for met in narrowing.unordered(given, first, depth):
                yield from narrowing.unordered(met, second, depth)
        if schema.negation is not None:
            yield from narrowing.unordered(given, schema.negation, depth)
        if schema.condition is not None:
            for met in narrowing.unordered(given, schema.condition, depth):
                yield from self.violating(met, schema.then, keyword, depth)
            neither = [schema.condition, schema.otherwise]
            yield from self._violating_all(given, neither, keyword, depth)

    def _other_than(
        self, given: Alternative, constants: list[Any], keyword: str, depth: int
    ) -> list[Alternative]:
        fitting = of_kind(constants, given.kind)
        if given.kind in ("array", "object"):
            shapes = [self._document.made(shape_of(constant)) for constant in fitting]
            return self._violating_all(given, shapes, keyword, depth)
        if given.constants is not None:
            barred = set(fitting)
            return [replace(given, constants=tuple(c for c in given.constants if c not in barred))]
        if given.kind in NUMBERS:
            fitting = list(filter(given.has_number, fitting))
        return [replace(given, excluded=tuple(dict.fromkeys([*given.excluded, *fitting])))]

    def _of_string(self, given: Alternative, schema: Subschema, keyword: str) -> _Ways:
        for pattern in (schema.pattern, FORMATS.get(schema.format or "")):
            if pattern is None:
                continue
            is_loose = pattern != schema.pattern and schema.format in INEXACT_FORMATS
            if is_loose or not self._narrowing.strings.is_exact(pattern):
                yield given.leaving_out(keyword)
            elif (pattern, True) not in given.patterns:
                yield given.matching(pattern, holds=False)

    def _of_array(self, given: Alternative, schema: Subschema, keyword: str) -> _Ways:
        own = [*map(self._document.read, schema.prefix_items)]
        later = ALWAYS if schema.items is None else self._document.read(schema.items)
        length = max(len(own), len(given.prefix))
        prefix = tuple(given.item(index) for index in range(length))
        for index, item in enumerate(prefix):
            broken = excluding(item, own[index] if index < len(own) else later, keyword)
            items = (*prefix[:index], broken, *prefix[index + 1 :])
            yield replace(given, prefix=items).counted(index + 1, None)
        if not self._is_empty(excluding(given.items, later, keyword)):
            longer = given.counted(length + 1, None)
            yield longer if later is NEVER else longer.leaving_out(keyword)
        if schema.unique_items and not given.unique:
            yield given.counted(2, None).leaving_out(keyword)
        if schema.contains is not None and (schema.min_contains, schema.max_contains) == (1, None):
            unwanted = self._document.read(schema.contains)
            *head, rest = (excluding(it, unwanted, keyword) for it in (*given.prefix, given.items))
            yield replace(given, prefix=tuple(head), items=rest)
        elif schema.contains is not None:
            yield given.leaving_out(keyword)
        if schema.unevaluated_items is not None:
            yield given.leaving_out(keyword)

    def _of_object(self, given: Alternative, schema: Subschema, keyword: str, depth: int) -> _Ways:
        keys = self._narrowing.keys
        if self._may_break_at_any_key(given, schema):
            yield given.leaving_out(keyword)
            return
        yield from (keys.without(given, key) for key in schema.required)
        for key in dict.fromkeys([*given.members, *schema.properties]):
            for part in keys.schemas_at(schema, key):
                value = excluding(keys.member(given, key), part, keyword)
                if value != IMPOSSIBLE:
                    members = given.members | {key: value}
                    yield replace(given, members=members, required=given.required | {key})
        for key, needs in schema.dependents():
            for keyed in self._narrowing.unordered(given, self._document.needed([key]), depth):
                yield from self.violating(keyed, self._document.needed(needs), keyword, depth)

    def _may_break_at_any_key(self, given: Alternative, schema: Subschema) -> bool:
        """Says whether a violation may lie at a key that neither of the two lists."""
        read = self._document.read
        if read(schema.property_names) is not ALWAYS or schema.unevaluated_properties is not None:
            return True
        if not self._narrowing.keys.has_exact_patterns(schema):
            return True
        others = [*schema.pattern_properties.values(), schema.additional_properties]
        is_closed = any(
            scope.additional_properties is False and not scope.pattern_properties
            for scope in given.scopes
        )
        return not is_closed and any(it is not None and read(it) is not ALWAYS for it in others)


def _of_number(given: Alternative, schema: Subschema, keyword: str) -> _Ways:
    lows, highs = bounds_of(schema)
    yield from (given.below((bound, not exclusive)) for bound, exclusive in lows)
    yield from (given.above((bound, not exclusive)) for bound, exclusive in highs)
    if (divisor := schema.multiple_of) is None:
        return
    if given.constants is not None:
        others = tuple(number for number in given.constants if not is_multiple(number, divisor))
        yield replace(given, constants=others)
    elif not any(is_multiple(step, divisor) for step in given.divisors):
        yield given.leaving_out(keyword)
