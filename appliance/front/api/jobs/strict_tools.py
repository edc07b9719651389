"""Finds the Responses tools that are strict by default, as they are at OpenAI."""

from collections.abc import Iterator, Sequence

from appliance.front.api.jobs.tool_set import qualified
from appliance.front.api.schemas.responses import AnyTool, FlatFunctionTool, Namespace
from appliance.front.text.chat import Schema
from appliance.front.text.grammar.json_schema.schema import NOTES, subschemas

# OpenAI's strict mode accepts these keywords, and a grammar can enforce each of them.
STRICT_KEYWORDS = NOTES | {
    *("type", "enum", "const", "anyOf", "$ref"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def strict_by_default(tools: Sequence[AnyTool], namespace: str | None = None) -> Iterator[str]:
    """Yields the full name of each function that omits `strict`, and whose schema allows it."""
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from strict_by_default(tool.tools, tool.name)
        elif isinstance(tool, FlatFunctionTool) and tool.strict is None:
            parts = subschemas(tool.parameters or {})
            if tool.parameters and all(map(_allows_strict, parts)):
                yield qualified(tool.name, namespace)


def _allows_strict(schema: Schema) -> bool:
    """Checks one subschema. An object must forbid other properties, or require all of its own."""
    if not schema.keys() <= STRICT_KEYWORDS:
        return False
    if "properties" not in schema and schema.get("type") != "object":
        return True
    match schema:
        case {"additionalProperties": others}:
            return others is False
        case {"properties": dict(declared), "required": list(required)} if declared:
            return declared.keys() <= {key for key in required if isinstance(key, str)}
    return False
