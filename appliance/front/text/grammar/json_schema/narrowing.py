"""Narrows a list of alternatives to the values that satisfy a schema."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from appliance.front.text.chat import Schema
from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.json_schema import evaluated
from appliance.front.text.grammar.json_schema.alternatives import (
    IMPOSSIBLE,
    NUMBERS,
    Alternative,
    Postponed,
    bounds_of,
    conjoined,
    of_kind,
    shape_of,
    typed,
)
from appliance.front.text.grammar.json_schema.keywords import ALWAYS, SchemaDocument, Subschema
from appliance.front.text.grammar.json_schema.objects import ObjectKeys
from appliance.front.text.grammar.json_schema.schema import MAX_WALK_DEPTH
from appliance.front.text.grammar.json_schema.string_formats import FORMATS, INEXACT_FORMATS
from appliance.front.text.grammar.json_schema.strings import StringTerminals
from appliance.front.text.grammar.terminal_probe import TerminalProbe

MAX_ALTERNATIVES = 16_384  # This limit applies to each value.


class Narrowing:
    """Applies a schema's simple keywords and combiners, and postpones those that need negation."""

    def __init__(self, root: Schema, probe: TerminalProbe) -> None:
        self.probe = probe
        self.strings = StringTerminals(probe)
        self.document = SchemaDocument(root)
        self.keys = ObjectKeys(self.document, self.strings)
        self._read = self.document.read

    def satisfying(self, given: list[Alternative], part: object, depth: int) -> list[Alternative]:
        """Narrows the alternatives to their values that satisfy the schema."""
        schema = self._read(part)
        if depth > MAX_WALK_DEPTH:
            raise SchemaError("its references go in a circle, or its combiners nest too deeply")
        if schema is ALWAYS or not given:
            return given
        found = [kept for each in given if (kept := typed(each, schema))]
        for constants in schema.constant_lists():
            found = [new for each in found for new in self._among(each, constants, depth + 1)]
        if schema.combiners_first:
            found = self._with_combiners(found, schema, depth + 1)
        found = [new for each in found if (new := self.checked(self._own(each, schema)))]
        if not schema.combiners_first:
            found = self._with_combiners(found, schema, depth + 1)
        if len(found) > MAX_ALTERNATIVES:
            raise SchemaError("its parts combine in too many ways")
        return found

    def unordered(self, given: Alternative, part: object, depth: int) -> list[Alternative]:
        """Works like `satisfying` for a schema that only tests properties, so their order stays."""
        return [replace(each, order=given.order) for each in self.satisfying([given], part, depth)]

    def _with_combiners(
        self, found: list[Alternative], schema: Subschema, depth: int
    ) -> list[Alternative]:
        if schema.ref is not None and (target := self.document.target(schema)):
            found = self.satisfying(found, target, depth)
        elif schema.ref is not None:
            found = [each.leaving_out("$ref") for each in found]
        for part in schema.all_of:
            found = self.satisfying(found, part, depth)
        if schema.any_of is not None:
            found = [new for part in schema.any_of for new in self.satisfying(found, part, depth)]
        if schema.one_of is not None:
            found = list(self._one_of(found, [*map(self._read, schema.one_of)], depth))
        return found

    def _one_of(
        self, given: list[Alternative], branches: list[Subschema], depth: int
    ) -> Iterator[Alternative]:
        """Expands `oneOf`. If constants tell the branches apart, no branch needs to be negated."""
        targets = [self._resolved(branch) for branch in branches]
        are_distinct, tag = _are_distinct(targets), self._tag_of(targets)
        for index, branch in enumerate(branches):
            found = self.satisfying(given, branch, depth)
            if are_distinct:
                yield from found
                continue
            if tag is not None:
                tagged = self.document.made({"type": "object", "required": [tag]})
                yield from self.satisfying(found, tagged, depth)
                untagged = self.document.made({"properties": {tag: False}})
                found = self.satisfying(found, untagged, depth)
            others = branches[:index] + branches[index + 1 :]
            for each in found:
                yield each.postponing(*(Postponed("oneOf", other) for other in others))

    def _tag_of(self, branches: list[Subschema]) -> str | None:
        """Returns a property whose constants differ in every branch, such as a type tag."""
        first = branches[0] if branches else ALWAYS
        for key in sorted(first.properties, key=lambda key: key not in first.required):
            if _are_distinct(self._resolved(each.properties.get(key, True)) for each in branches):
                return key
        return None

    def _resolved(self, part: object) -> Subschema:
        """Follows references to a schema that `part` implies."""
        schema = self._read(part)
        for _ in range(MAX_WALK_DEPTH):
            if schema.ref is None:
                return schema
            schema = self.document.target(schema) or ALWAYS
        return ALWAYS

    def _among(self, given: Alternative, constants: list[Any], depth: int) -> list[Alternative]:
        fitting = of_kind(constants, given.kind)
        if given.kind in ("array", "object"):
            shapes = [self.document.made(shape_of(constant)) for constant in fitting]
            return [new for shape in shapes for new in self.unordered(given, shape, depth)]
        if given.constants is not None:
            fitting = list(filter(set(given.constants).__contains__, fitting))
        return [replace(given, constants=tuple(dict.fromkeys(fitting)))] if fitting else []

    def _own(self, given: Alternative, schema: Subschema) -> Alternative:
        """Applies the schema's keywords that do not split the alternative."""
        found = given.counted(*schema.counts(given.kind))
        if schema.negation is not None:
            found = found.postponing(Postponed("not", self._read(schema.negation)))
        if schema.condition is not None and (schema.then, schema.otherwise) != (True, True):
            found = found.postponing(Postponed("if", schema, branches=True))
        if schema.dynamic_ref is not None:
            found = found.leaving_out("$dynamicRef")
        if schema.recursive_ref is not None:
            found = found.leaving_out("$recursiveRef")
        if found.kind == "string":
            return self._own_string(found, schema)
        if found.kind == "array":
            return self._own_array(found, schema)
        if found.kind == "object":
            return self._own_object(found, schema)
        if found.kind in NUMBERS:
            lows, highs = bounds_of(schema)
            for bound in lows:
                found = found.above(bound)
            for bound in highs:
                found = found.below(bound)
            if schema.multiple_of not in (None, *found.divisors):
                found = replace(found, divisors=(*found.divisors, schema.multiple_of))
        return found

    def _own_string(self, found: Alternative, schema: Subschema) -> Alternative:
        if schema.format is not None and schema.format in FORMATS:
            found = found.matching(FORMATS[schema.format])
            found = found.leaving_out("format") if schema.format in INEXACT_FORMATS else found
        if schema.pattern is not None:
            found = found.matching(schema.pattern)
            found = found if self.strings.is_exact(schema.pattern) else found.leaving_out("pattern")
        return found

    def _own_array(self, found: Alternative, schema: Subschema) -> Alternative:
        if schema.unevaluated_items is not None:
            closing, is_exact = evaluated.other_items(self.document, schema)
            found = self._own_array(found, closing)
            found = found if is_exact else found.leaving_out("unevaluatedItems")
        own = list(map(self._read, schema.prefix_items))
        later = ALWAYS if schema.items is None else self._read(schema.items)
        prefix = tuple(
            conjoined(found.item(index), own[index] if index < len(own) else later)
            for index in range(max(len(found.prefix), len(own)))
        )
        if schema.contains is not None and (schema.min_contains or schema.max_contains is not None):
            found = found.counted(schema.min_contains, None).leaving_out("contains")
        unique = found.unique or schema.unique_items
        return replace(found, prefix=prefix, items=conjoined(found.items, later), unique=unique)

    def _own_object(self, found: Alternative, schema: Subschema) -> Alternative:
        found = replace(
            self.keys.constrained(found, schema),
            order=tuple(dict.fromkeys([*found.order, *schema.properties])),
            required=found.required.union(schema.required),
            names=conjoined(found.names, self._read(schema.property_names)),
        )
        if schema.unevaluated_properties is not None:
            closing, is_exact = evaluated.other_properties(self.document, schema)
            found = self.keys.constrained(found, closing)
            found = found if is_exact else found.leaving_out("unevaluatedProperties")
        for key, needs in schema.dependents():
            found = found.postponing(Postponed("dependencies", self.document.needed(needs), key))
        return found

    def checked(self, found: Alternative) -> Alternative | None:
        """Filters an alternative's constants by its other keywords. Returns None if it is empty."""
        if not found.constants or found.kind in ("null", "boolean"):
            is_overfull = found.most is not None and found.most < max(
                found.least, len(found.required)
            )
            lacks_key = any(found.members[key] == IMPOSSIBLE for key in found.required)
            return None if is_overfull or lacks_key or found.constants == () else found
        rules = replace(found, constants=None, postponed=(), left_out=frozenset())
        if rules == Alternative(found.kind):
            return found
        if found.kind == "string":
            kept = tuple(text for text in found.constants if self.strings.admits(rules, text))
        else:
            kept = tuple(filter(rules.has_number, found.constants))
        listed = Alternative(found.kind, kept, postponed=found.postponed, left_out=found.left_out)
        return listed if kept else None


def _are_distinct(schemas: Iterable[Subschema]) -> bool:
    """Says whether each schema lists scalars, and no two list the same."""
    seen: set[Any] = set()
    for schema in schemas:
        lists = schema.constant_lists()
        if not lists or any(isinstance(each, list | dict) for each in lists[0]):
            return False
        if not seen.isdisjoint(lists[0]):
            return False
        seen.update(lists[0])
    return True
