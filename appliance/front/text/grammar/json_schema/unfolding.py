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
MAX_COPIED_CHARACTERS = 1 << 20  # references to references multiply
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
        """`within` has the enclosing schemas' references, or None for one that is no reference."""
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
            plain["default"] = to_json(plain["default"])  # gpt-oss's template adds it to a string
        return plain

    def _one_level_less(self, schema: Schema, within: tuple[object, ...]) -> Schema | None:
        """The same without one of its indirections, if it has any that can go."""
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
            return None  # only a grammar needs it to hold, and says so if it does not
        if not isinstance(target, dict):
            return None
        self._copied += len(to_json(target))
        if self._copied > MAX_COPIED_CHARACTERS:
            message = f"their references unfold to more than {MAX_COPIED_CHARACTERS} characters"
            raise InputError(f"this model's template cannot show these tools: {message}", "tools")
        if recurs:
            target = {key: target[key] for key in ("type", "description") if key in target}
        return target | {key: value for key, value in schema.items() if key != "$ref"}
