"""Expands a whole schema, and drops the alternatives that no finite value satisfies."""

from collections.abc import Iterator

from msgspec.structs import replace

from appliance.front.text.chat import Schema
from appliance.front.text.grammar.json_schema.alternatives import (
    NUMBERS,
    Alternative,
    Conjunction,
    conjoined,
)
from appliance.front.text.grammar.json_schema.lists import MAX_MEMBERS
from appliance.front.text.grammar.json_schema.normal_form import OBJECT, NormalForm
from appliance.front.text.grammar.json_schema.numbers import NumberSet
from appliance.front.text.grammar.terminal_probe import TerminalProbe


class ValueGraph:
    """The alternatives of every value in a schema. A value is live if it can be completed.

    `forgiving` is passed to `NormalForm`. With `only_objects`, the root must be an object.
    """

    def __init__(
        self, schema: Schema, probe: TerminalProbe, *, forgiving: bool, only_objects: bool = False
    ) -> None:
        self._form = NormalForm(schema, probe, forgiving=forgiving)
        self.strings = self._form.strings
        self.root = self._form.root
        if only_objects:
            self.root = conjoined(self.root, OBJECT)
        self._unfolded: dict[Conjunction, list[Alternative]] = {}
        self._live: set[Conjunction] = set()
        self._unfold_all()
        self._find_live()

    def is_live(self, conjunction: Conjunction) -> bool:
        return conjunction in self._live

    def alternatives(self, conjunction: Conjunction) -> list[Alternative]:
        return list(filter(self._has_value, self._unfolded[conjunction]))

    def listed_items(self, array: Alternative) -> list[Alternative] | None:
        """Returns every value that an item may have, if a grammar can track that many."""
        values: dict[tuple[bool, object], Alternative] = {}
        for each in self._form.alternatives(array.items):
            constants = each.constants
            if constants is None and each.kind in NUMBERS:
                constants = NumberSet(each).listed(MAX_MEMBERS)
            if constants is None:
                return None
            for value in constants:
                # Python takes True for 1.
                values[each.kind == "boolean", value] = Alternative(
                    each.kind, (value,), left_out=each.left_out
                )
        return list(values.values()) if len(values) <= MAX_MEMBERS and not array.prefix else None

    def _unfold_all(self) -> None:
        waiting = [self.root]
        while waiting:
            conjunction = waiting.pop()
            if conjunction not in self._unfolded:
                found = [*map(self._within_memory, self._form.alternatives(conjunction))]
                self._unfolded[conjunction] = found
                waiting += [part for each in found for part in _parts(each)]

    def _within_memory(self, found: Alternative) -> Alternative:
        """Leaves out `uniqueItems` unless a grammar can remember which items have come."""
        if found.unique and found.most is not None and found.most < 2:
            return replace(found, unique=False)
        if found.unique and self.listed_items(found) is None:
            return replace(found, unique=False).leaving_out("uniqueItems")
        return found

    def _find_live(self) -> None:
        unknown = list(reversed(self._unfolded))
        while True:
            for conjunction in unknown:
                if any(map(self._has_value, self._unfolded[conjunction])):
                    self._live.add(conjunction)
            before, unknown = unknown, [each for each in unknown if each not in self._live]
            if len(unknown) == len(before):
                return

    def _has_value(self, found: Alternative) -> bool:
        if found.kind == "array" and found.unique:
            return len(self.listed_items(found) or ()) >= found.least
        if found.kind == "array":
            return all(map(self.is_live, (*found.prefix, found.items)[: found.least]))
        if not all(self.is_live(found.members[key]) for key in found.required):
            return False
        if found.kind != "object" or found.least <= len(found.required):
            return True
        has_extras = any(self.is_live(value) for _, value in found.extras)
        return has_extras or sum(map(self.is_live, found.members.values())) >= found.least


def _parts(found: Alternative) -> Iterator[Conjunction]:
    if found.kind == "array":
        yield from (*found.prefix, found.items)
    yield from found.members.values()
    yield from (value for _, value in found.extras)
