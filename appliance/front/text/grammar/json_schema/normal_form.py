"""Brings a schema into its normal form.

The alternatives of a schema contain all of its valid values. They contain invalid ones only where
they name a keyword as left out. One level is expanded at a time, so a schema may be recursive.
"""

from msgspec.structs import replace

from appliance.front.text.chat import Schema
from appliance.front.text.grammar.json_schema.alternatives import (
    IMPOSSIBLE,
    Alternative,
    Conjunction,
    Postponed,
    conjoined,
)
from appliance.front.text.grammar.json_schema.finishing import finished_scalar
from appliance.front.text.grammar.json_schema.keywords import Subschema
from appliance.front.text.grammar.json_schema.narrowing import Narrowing
from appliance.front.text.grammar.json_schema.negation import MAX_SPLITS, Negation
from appliance.front.text.grammar.json_schema.string_formats import FORMATS
from appliance.front.text.grammar.terminal_probe import TerminalProbe

MAX_LOOKAHEAD = 3  # This many levels of properties are expanded early, to rule alternatives out.
FORGIVABLE = ("oneOf", "not", "if", "format")
OBJECT, STRING = Subschema(type="object"), Subschema(type="string")
EVERYTHING = (
    Alternative("null", (None,)),
    Alternative("boolean", (True, False)),
    *(Alternative(kind) for kind in ("number", "string", "array", "object")),
)


class NormalForm:
    """Expands the parts of one schema into alternatives.

    If `forgiving` is set, a FORGIVABLE keyword is left out when no value could satisfy it.
    """

    def __init__(self, root: Schema, probe: TerminalProbe, *, forgiving: bool) -> None:
        self._narrowing = Narrowing(root, probe)
        self._negation = Negation(self._narrowing, self.is_empty, self.is_viable)
        self._forgiving = forgiving
        self.strings = self._narrowing.strings
        self._unfolded: dict[Conjunction, list[Alternative]] = {}
        self._unfolding: list[Conjunction] = []
        self.root = conjoined((), self._narrowing.document.read(root))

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
                found = self._narrowing.satisfying(found, part, 0)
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
        """Returns False if a required property or item is known to have no valid value."""
        if depth > MAX_LOOKAHEAD:
            return True
        needed = [value for key, value in found.members.items() if key in found.required]
        needed += (*found.prefix, found.items)[: found.least] if found.kind == "array" else ()
        return not any(self.is_empty(value, depth) for value in needed)

    def _settled(self, found: list[Alternative]) -> list[Alternative]:
        """Expands the postponed keywords, one for each alternative in each round.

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
            absent = self._narrowing.keys.without(given, entry.key)
            ways = [] if absent is given else self._narrowing.unordered(given, schema, 0)
            ways += [absent] if absent and given not in ways else []
        elif entry.branches:
            met = self._narrowing.unordered(given, schema.condition, 0)
            unmet = self._negation.violating(given, schema.condition, entry.keyword)
            ways = self._narrowing.satisfying(unmet, schema.otherwise, 0)
            ways += self._narrowing.satisfying(met, schema.then, 0)
        else:
            ways = self._negation.violating(given, schema, entry.keyword)
        return [way for way in ways if way is given or self.is_viable(way)]

    def _finished(self, found: Alternative) -> list[Alternative]:
        if found.kind != "object":
            return finished_scalar(found, self.strings, self._narrowing.probe)
        return [self._narrowing.keys.finished(found, self.alternatives((STRING, *found.names)))]


def _forgiven(given: Alternative, keywords: set[str]) -> Alternative:
    postponed = tuple(entry for entry in given.postponed if entry.keyword not in keywords)
    found = replace(given, postponed=postponed)
    found = found.leaving_out(*keywords.intersection(entry.keyword for entry in given.postponed))
    patterns = tuple(each for each in given.patterns if each[0] not in FORMATS.values())
    if "format" in keywords and patterns != given.patterns:
        return replace(found, patterns=patterns).leaving_out("format")
    return found
