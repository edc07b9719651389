"""Restates tools for a template that reads only `type`, `enum`, `items` and `properties`.

Such a template shows the model nothing of a nested model, an enum class or an optional field as
pydantic writes them. Only the prompt changes: grammars enforce the client's own schema.
"""

from typing import Any

from msgspec.structs import replace

from appliance.front.text.chat import Schema, Tool
from appliance.front.text.errors import InputError, SchemaError
from appliance.front.text.grammar.json_schema.schema import pointed_at, to_json, type_of

MAX_DEPTH = 32
MAX_COPIED_CHARACTERS = 1 << 20  # Nested references multiply a schema's size.
NULL = {"type": "null"}


def unfolded(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    unfolder = _Unfolder()
    return tuple(replace(tool, parameters=unfolder.root(tool.parameters)) for tool in tools)


class _Unfolder:
    def __init__(self) -> None:
        self._copied = 0

    def root(self, schema: Schema) -> Schema:
        self._root = schema
        plain: Schema = self._unfold(schema, ())
        return plain

    def _unfold(self, schema: Any, within: tuple[object, ...]) -> Any:
        """Inlines one schema. `within` lists each enclosing schema's `$ref`, or None for it."""
        if not isinstance(schema, dict) or len(within) > MAX_DEPTH:
            return schema
        if replacement := self._one_level_less(schema, within):
            return self._unfold(replacement, (*within, schema.get("$ref")))
        plain, inner = dict(schema), (*within, None)
        if isinstance(properties := plain.get("properties"), dict):
            plain["properties"] = {k: self._unfold(v, inner) for k, v in properties.items()}
        if "items" in plain:
            plain["items"] = self._unfold(plain["items"], inner)
        if "const" in plain:
            plain["enum"] = [plain.pop("const")]
        values = plain.get("enum")
        if isinstance(values, list) and len(types := set(map(type_of, values))) == 1:
            plain.setdefault("type", types.pop())
        is_choice = "enum" in plain or "oneOf" in plain
        if is_choice and not isinstance(plain.get("default", ""), str):
            # gpt-oss's template concatenates it with a string.
            plain["default"] = to_json(plain["default"])
        return plain

    def _one_level_less(self, schema: Schema, within: tuple[object, ...]) -> Schema | None:
        """Returns the schema with one `$ref` or single-branch combiner removed, if it has one."""
        if "$ref" in schema:
            return self._inlined(schema, recurs=schema["$ref"] in within)
        for keyword in ("allOf", "anyOf", "oneOf", "type"):
            if not isinstance(parts := schema.get(keyword), list):
                continue
            parts = [{"type": part} for part in parts] if keyword == "type" else parts
            others = [part for part in parts if part != NULL]
            if len(others) == 1 and isinstance(others[0], dict):
                rest = {key: value for key, value in schema.items() if key != keyword}
                return others[0] | rest | ({"nullable": True} if len(parts) > 1 else {})
        return None

    def _inlined(self, schema: Schema, *, recurs: bool) -> Schema | None:
        try:
            target = pointed_at(self._root, schema["$ref"])
        except SchemaError:
            return None  # A broken reference matters only to a grammar, which reports it.
        if not isinstance(target, dict):
            return None
        self._copied += len(to_json(target))
        if self._copied > MAX_COPIED_CHARACTERS:
            message = f"their references unfold to more than {MAX_COPIED_CHARACTERS} characters"
            raise InputError(f"this model's template cannot show these tools: {message}")
        if recurs:
            target = {key: target[key] for key in ("type", "description") if key in target}
        return target | {key: value for key, value in schema.items() if key != "$ref"}
