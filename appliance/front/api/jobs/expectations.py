"""Reads what a request expects of the reply: its tools, its tool choice and its output format."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from appliance.front.api.decoding.body import invalid
from appliance.front.api.decoding.json_size import excess_of
from appliance.front.api.schemas import common, responses
from appliance.front.text.chat import (
    Expectation,
    OutputShape,
    Schema,
    Tool,
)
from appliance.front.text.grammar.json_schema.schema import subschemas

Mode = Literal["none", "auto", "required", "named"]
OutputFormat = common.ResponseFormat | responses.SchemaFormat | None


def tools_of(functions: Sequence[common.Function]) -> tuple[Tool, ...]:
    tools: dict[str, Tool] = {}
    for i, function in enumerate(functions):
        if function.name in tools:
            raise invalid(f"tools[{i}].function.name", f"two tools are named {function.name}")
        tools[function.name] = function.tool(f"tools[{i}].function")
    return tuple(tools.values())


def expectation(
    tools: tuple[Tool, ...], mode: Mode, names: Sequence[str] | None, parallel: bool | None
) -> Expectation:
    """Applies `tool_choice`. If it allows only some of the tools, `names` lists those."""
    allowed = () if mode == "none" else tools
    if names is not None:
        chosen = set(names)
        if unknown := chosen - {tool.name for tool in tools}:
            raise invalid("tool_choice", f"no tool in tools is named {min(unknown)}")
        allowed = tuple(tool for tool in allowed if tool.name in chosen)
    must_call = mode in ("required", "named")
    if must_call and not allowed:
        raise invalid("tool_choice", "a call is required, but there is no tool to call")
    return Expectation(
        tools=allowed,
        must_call=must_call,
        one_call=mode == "named" or parallel is False,
        narrowed=0 < len(allowed) < len(tools),
        is_chat=True,
    )


def shape_of(
    form: OutputFormat, param: str, structured: common.StructuredOutputs | None, *, lenient: bool
) -> tuple[OutputShape | None, str]:
    """Returns the format that the reply's text must match, and the field that asks for it."""
    schema = _schema_of(form, param)
    lenient = lenient and not is_strict(form)
    structured = structured or common.StructuredOutputs()
    stated = [structured.json, structured.regex, structured.choice, structured.grammar]
    count = sum(part is not None for part in stated) + bool(structured.json_object)
    if count > 1:
        problem = "give only one of json, json_object, regex, choice and grammar"
        raise invalid("structured_outputs", problem)
    if count and schema is not None:
        raise invalid("structured_outputs", f"give either this or {param}")
    param = "structured_outputs" if count else param
    if structured.json_object:
        schema = {"type": "object"}
    elif structured.json is not None:
        schema = _decoded_schema(structured.json, "structured_outputs.json")
    if schema is not None:
        if structured.disable_additional_properties:
            for part in [part for part in subschemas(schema) if "properties" in part]:
                part.setdefault("additionalProperties", False)
        return OutputShape(schema, lenient=lenient), param
    if structured.choice is not None:
        return OutputShape(choices=tuple(structured.choice)), param
    return OutputShape(regex=structured.regex, grammar=structured.grammar) if count else None, param


def is_strict(form: OutputFormat) -> bool:
    named = form.json_schema if isinstance(form, common.JsonSchemaFormat) else form
    return isinstance(named, common.NamedSchema) and bool(named.strict)


def _schema_of(form: OutputFormat, param: str) -> Schema | None:
    if isinstance(form, common.JsonObjectFormat):
        return {"type": "object"}
    named = form.json_schema if isinstance(form, common.JsonSchemaFormat) else form
    if not isinstance(named, common.NamedSchema):
        return None
    if named.schema is None:
        raise invalid(param, "the type json_schema needs a schema")
    return common.bounded_schema(named.schema, param)


def _decoded_schema(schema: Schema | str, param: str) -> Schema:
    if isinstance(schema, dict):
        return common.bounded_schema(schema, param)
    if excess := excess_of(schema.encode()):
        raise invalid(param, excess)
    try:
        return common.bounded_schema(msgspec.json.decode(schema, type=Schema), param)
    except msgspec.DecodeError as error:
        raise invalid(param, f"not a JSON object: {error}") from None
