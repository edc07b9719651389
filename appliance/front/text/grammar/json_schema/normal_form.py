"""Brings a schema into its normal form.

The alternatives of a schema hold all of its values. They hold others too only where they name a
keyword as left out. One level is unfolded at a time, so a schema may contain itself.
"""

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
    Conjunction,
    Postponed,
    bounds_of,
    conjoined,
    of_kind,
    shape_of,
    typed,
)
from appliance.front.text.grammar.json_schema.finishing import finished_scalar
from appliance.front.text.grammar.json_schema.keywords import ALWAYS, SchemaDocument, Subschema
from appliance.front.text.grammar.json_schema.negation import MAX_SPLITS, Negation
from appliance.front.text.grammar.json_schema.objects import ObjectKeys
from appliance.front.text.grammar.json_schema.schema import MAX_WALK_DEPTH
from appliance.front.text.grammar.json_schema.string_formats import FORMATS, INEXACT_FORMATS
from appliance.front.text.grammar.json_schema.strings import StringTerminals
from appliance.front.text.grammar.terminal_probe import TerminalProbe

MAX_ALTERNATIVES = 16_384  # of one value
MAX_LOOKAHEAD = 3  # levels of properties that are unfolded early, to rule alternatives out
FORGIVABLE = ("oneOf", "not", "if", "format")
OBJECT, STRING = Subschema(type="object"), Subschema(type="string")
EVERYTHING = (
    Alternative("null", (None,)),
    Alternative("boolean", (True, False)),
    *(Alternative(kind) for kind in ("number", "string", "array", "object")),
)


class NormalForm:
    """A `forgiving` one leaves out a FORGIVABLE keyword where that would leave no value at all."""

    def __init__(self, root: Schema, probe: TerminalProbe, *, forgiving: bool) -> None:
        self.strings = StringTerminals(probe)
        self.document = SchemaDocument(root)
        self.keys = ObjectKeys(self.document, self.strings)
        self._probe = probe
        self._forgiving = forgiving
        self._read = self.document.read
        self._negation = Negation(self)
        self._unfolded: dict[Conjunction, list[Alternative]] = {}
        self._unfolding: list[Conjunction] = []
        self.root = conjoined((), self._read(root))

    def alternatives(self, conjunction: Conjunction) -> list[Alternative]:
        if conjunction not in self._unfolded:
            self._unfolding.append(conjunction)
            self._unfolded[conjunction] = self._unfold(conjunction)
            self._unfolding.pop()
        return self._unfolded[conjunction]

    def _unfold(self, conjunction: Conjunction) -> list[Alternative]:
        found = list(EVERYTHING)
        for part in conjunction:
            if isinstance(part, Postponed):
                found = [each.postponing(part) for each in found]
            else:
                found = self.satisfying(found, part, 0)
        settled = self._settled(found)
        # Several parts often contradict each other by design, as the branches of an `if` do.
        parts = [part for part in conjunction if part is not OBJECT]
        if self._forgiving and len(parts) == 1 and isinstance(parts[0], Subschema):
            for keywords in [*({keyword} for keyword in FORGIVABLE), set(FORGIVABLE)]:
                settled = settled or self._settled([_forgiven(each, keywords) for each in found])
        return settled

    def is_empty(self, conjunction: Conjunction, depth: int = 0) -> bool:
        """Says whether it is known by now that no value meets the conjunction."""
        is_early = len(self._unfolding) > MAX_LOOKAHEAD or conjunction in self._unfolding
        if is_early and conjunction not in self._unfolded:
            return conjunction == IMPOSSIBLE
        return not any(self.is_viable(each, depth + 1) for each in self.alternatives(conjunction))

    def is_viable(self, found: Alternative, depth: int = 0) -> bool:
        """Says False if a property or an item that it needs is known to have no value."""
        if depth > MAX_LOOKAHEAD:
            return True
        needed = [value for key, value in found.members.items() if key in found.required]
        needed += (*found.prefix, found.items)[: found.least] if found.kind == "array" else ()
        return not any(self.is_empty(value, depth) for value in needed)

    def overlaps(self, given: Alternative, schema: Subschema, depth: int) -> bool:
        """Says False if it is known that no value of `given` satisfies the schema."""
        return any(
            self.is_viable(each) and finished_scalar(each, self.strings, self._probe)
            for each in self.satisfying([given], schema, depth)
        )

    # What satisfies a schema

    def satisfying(self, given: list[Alternative], part: object, depth: int) -> list[Alternative]:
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
        """Is like `satisfying`, for a schema that tests properties and does not declare them."""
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
        """Where constants tell the branches apart, none has to be held against the others."""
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
        """Returns a property that has other constants in each branch."""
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
        """Adds the keywords that leave it one alternative."""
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
        """Holds its constants to its other keywords. Returns None if it plainly has no value."""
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

    # The postponed keywords

    def _settled(self, found: list[Alternative]) -> list[Alternative]:
        """Meets one postponed keyword of each alternative at a time.

        A keyword that would split the value into too many alternatives is left out.
        """
        room = MAX_SPLITS
        while any(each.postponed for each in found):
            before, found = found, []
            for each in before:
                if not each.postponed:
                    found.append(each)
                    continue
                entry, rest = each.postponed[0], replace(each, postponed=each.postponed[1:])
                ways = self._ways(rest, entry)
                ways = ways if len(ways) - 1 <= room else [rest.leaving_out(entry.keyword)]
                room -= len(ways) - 1
                found += ways
        return [finished for each in found for finished in self._finished(each)]

    def _ways(self, given: Alternative, entry: Postponed) -> list[Alternative]:
        schema = entry.schema
        if entry.key is not None:
            absent = self.keys.without(given, entry.key)
            ways = [] if absent is given else self.unordered(given, schema, 0)
            ways += [absent] if absent and given not in ways else []
        elif entry.branches:
            met = self.unordered(given, schema.condition, 0)
            unmet = self._negation.violating(given, schema.condition, entry.keyword)
            ways = self.satisfying(unmet, schema.otherwise, 0)
            ways += self.satisfying(met, schema.then, 0)
        else:
            ways = self._negation.violating(given, schema, entry.keyword)
        return [way for way in ways if way is given or self.is_viable(way)]

    def _finished(self, found: Alternative) -> list[Alternative]:
        if found.kind != "object":
            return finished_scalar(found, self.strings, self._probe)
        return [self.keys.finished(found, self.alternatives((STRING, *found.names)))]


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


def _forgiven(given: Alternative, keywords: set[str]) -> Alternative:
    postponed = tuple(entry for entry in given.postponed if entry.keyword not in keywords)
    found = replace(given, postponed=postponed)
    found = found.leaving_out(*keywords.intersection(entry.keyword for entry in given.postponed))
    patterns = tuple(each for each in given.patterns if each[0] not in FORMATS.values())
    if "format" in keywords and patterns != given.patterns:
        return replace(found, patterns=patterns).leaving_out("format")
    return found
