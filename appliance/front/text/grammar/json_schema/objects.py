"""Works out which keys an object may have, and what is asked of the value at each."""

from msgspec.structs import replace

from appliance.front.text.grammar.json_schema.alternatives import (
    IMPOSSIBLE,
    Alternative,
    Conjunction,
    conjoined,
)
from appliance.front.text.grammar.json_schema.finishing import finished_string
from appliance.front.text.grammar.json_schema.keywords import SchemaDocument, Subschema
from appliance.front.text.grammar.json_schema.strings import StringTerminals

MAX_KEY_GROUPS = 48  # Each group has the keys that match the same `patternProperties`.


class ObjectKeys:
    """Applies the keywords that constrain an object's keys and the values under them."""

    def __init__(self, document: SchemaDocument, strings: StringTerminals) -> None:
        self._document = document
        self._strings = strings

    def constrained(self, found: Alternative, schema: Subschema) -> Alternative:
        """Adds the schema's `properties`, `patternProperties` and `additionalProperties`."""
        scope = schema
        if not self.has_exact_patterns(schema):
            found = found.leaving_out("patternProperties")
            scope = Subschema(properties=schema.properties)
        keys = [*found.members, *schema.properties, *schema.required]
        members = {key: self._valued(self.member(found, key), scope, key) for key in keys}
        constrains = scope.pattern_properties or scope.additional_properties is not None
        return replace(found, members=members, scopes=found.scopes + (scope,) * bool(constrains))

    def has_exact_patterns(self, schema: Subschema) -> bool:
        return all(map(self._strings.is_exact, schema.pattern_properties))

    def member(self, found: Alternative, key: str) -> Conjunction:
        if key in found.members:
            return found.members[key]
        conjunction: Conjunction = ()
        for scope in found.scopes:
            conjunction = self._valued(conjunction, scope, key)
        return conjunction

    def schemas_at(self, scope: Subschema, key: str) -> list[Subschema]:
        """Returns what `scope`, whose patterns have to be exact, asks of the value at `key`."""
        patterns = scope.pattern_properties.items()
        parts = [part for pattern, part in patterns if self._strings.finds(pattern, key)]
        if key in scope.properties:
            parts.append(scope.properties[key])
        elif not parts and scope.additional_properties is not None:
            parts.append(scope.additional_properties)
        return [self._document.shared(part) for part in parts]

    def without(self, given: Alternative, key: str) -> Alternative | None:
        """Returns the objects in `given` that lack the key. That is `given` itself if all do."""
        if key in given.required:
            return None
        if self.member(given, key) == IMPOSSIBLE:
            return given
        return replace(given, members=given.members | {key: IMPOSSIBLE})

    def finished(self, found: Alternative, names: list[Alternative]) -> Alternative:
        """Applies `names`, which are the strings that `propertyNames` allows, and sets `extras`."""
        members = found.members
        if found.names:
            listed = (key for name in names for key in name.constants or ())
            members = {
                key: self.member(found, key)
                if any(self._strings.admits(name, key) for name in names)
                else IMPOSSIBLE
                for key in [*members, *listed]
            }
        extras = [
            extra
            for name in names
            if name.constants is None
            for extra in self._extras(found, replace(name, excluded=(*name.excluded, *members)))
        ]
        for key in (*names, *(key for key, _ in extras)):
            found = found.leaving_out(*key.left_out)
        return replace(found, members=members, extras=tuple(extras))

    def _valued(self, given: Conjunction, scope: Subschema, key: str) -> Conjunction:
        for schema in self.schemas_at(scope, key):
            given = conjoined(given, schema)
        return given

    def _extras(
        self, found: Alternative, name: Alternative
    ) -> list[tuple[Alternative, Conjunction]]:
        """Splits the undeclared keys into groups whose values have the same schemas."""
        groups = finished_string(name, self._strings)
        for pattern in dict.fromkeys(p for scope in found.scopes for p in scope.pattern_properties):
            halves = [key.matching(pattern, holds=half) for key in groups for half in (False, True)]
            groups = [key for half in halves for key in finished_string(half, self._strings)]
            if len(groups) > MAX_KEY_GROUPS or not all(key.patterns for key in groups):
                return [(name.leaving_out("patternProperties"), ())]
        extras = [(key, self._other_value(found, key)) for key in groups]
        return [(key, value) for key, value in extras if value != IMPOSSIBLE]

    def _other_value(self, found: Alternative, key: Alternative) -> Conjunction:
        value: Conjunction = ()
        for scope in found.scopes:
            parts = [it for p, it in scope.pattern_properties.items() if (p, True) in key.patterns]
            if not parts and scope.additional_properties is not None:
                parts.append(scope.additional_properties)
            for part in parts:
                value = conjoined(value, self._document.shared(part))
        return value
