"""Finds the Responses tools that are strict because they do not say otherwise."""

from collections.abc import Iterator, Sequence

from appliance.api.schemas.responses import AnyTool, FlatFunctionTool, Namespace
from appliance.api.toolbox import qualified
from appliance.text.json_schema.schema import NOTES, subschemas

# The keywords that OpenAI's strict mode takes. A grammar enforces each of them.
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
            if all(part.keys() <= STRICT_KEYWORDS for part in parts):
                yield qualified(tool.name, namespace)
