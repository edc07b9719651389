"""Turns the messages, tools and formats of chat and responses into the same types."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from appliance.api import limits
from appliance.api.body import excess_of, invalid, parse_json
from appliance.api.schemas import chat, common, responses
from appliance.api.toolbox import CUSTOM_INPUT, qualified
from appliance.text.chat import ChatMessage, Expectation, OutputShape, Schema, Tool, ToolCall

Mode = Literal["none", "auto", "required", "named"]


def from_messages(messages: Iterable[chat.AnyMessage]) -> tuple[ChatMessage, ...]:
    arguments = _ArgumentDecoder("messages")
    result = []
    for message in messages:
        text, name = _text(message.content), message.name or ""
        if isinstance(message, chat.AssistantMessage):
            calls = tuple(
                ToolCall(call.id, call.function.name, arguments.decode(call.function.arguments))
                for call in message.tool_calls or ()
            )
            thought = message.reasoning or message.reasoning_content or ""
            text = text or message.refusal or ""
            result.append(ChatMessage("assistant", text, thought, calls, name=name))
        elif isinstance(message, chat.ToolMessage):
            result.append(ChatMessage("tool", text, call_id=message.tool_call_id, name=name))
        else:
            is_user = isinstance(message, chat.UserMessage)
            result.append(ChatMessage("user" if is_user else "system", text, name=name))
    return tuple(result)


def from_items(items: Iterable[responses.Item]) -> tuple[ChatMessage, ...]:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    arguments = _ArgumentDecoder("input")
    result: list[ChatMessage] = []

    def turn(*, after_text: bool) -> ChatMessage:
        if result and result[-1].role == "assistant" and (after_text or not result[-1].content):
            return result.pop()
        return ChatMessage("assistant")

    for item in items:
        if isinstance(item, responses.ReasoningItem):
            if thought := _thought(item):
                result.append(ChatMessage("assistant", reasoning=thought))
        elif isinstance(item, responses.CallItem | responses.CustomCallItem):
            if isinstance(item, responses.CallItem):
                values = arguments.decode(item.arguments)
            else:
                values = {CUSTOM_INPUT: item.input}
            call = ToolCall(item.call_id, qualified(item.name, item.namespace), values)
            message = turn(after_text=True)
            result.append(replace(message, calls=(*message.calls, call)))
        elif isinstance(item, responses.ResultItem):
            result.append(ChatMessage("tool", _text(item.output), call_id=item.call_id))
        elif item.role == "assistant":
            # Text between calls and their results must not part them.
            message = turn(after_text=bool(result and result[-1].calls))
            text = "\n".join(filter(None, [message.content, _text(item.content)]))
            result.append(replace(message, content=text))
        else:
            result.append(
                ChatMessage("user" if item.role == "user" else "system", _text(item.content))
            )
    return tuple(result)


def essence_of(item: responses.Item) -> responses.Item:
    """An item with only what `from_items` reads."""
    if isinstance(item, responses.ReasoningItem):
        return responses.ReasoningItem(content=[responses.ReasoningText(_thought(item))])
    if isinstance(item, responses.CallItem):
        return responses.CallItem(item.call_id, item.name, item.arguments, namespace=item.namespace)
    if isinstance(item, responses.CustomCallItem):
        return responses.CustomCallItem(item.call_id, item.name, item.input, item.namespace)
    if isinstance(item, responses.ResultItem):
        return responses.ResultItem(item.call_id, _text(item.output))
    return responses.MessageItem(item.role, _text(item.content))


def _thought(item: responses.ReasoningItem) -> str:
    """A client that reads only summaries sends only them back."""
    return "\n".join(part.text for part in item.content or item.summary or ())


def _text(content: chat.Content | responses.Content) -> str:
    if isinstance(content, str):
        return content
    refusals = (chat.RefusalPart, responses.Refusal)
    return "\n".join(part.refusal if isinstance(part, refusals) else part.text for part in content)


class _ArgumentDecoder:
    """Decodes the arguments of a request's calls. Together they get the bounds of one body."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._marks = 0

    def decode(self, text: str) -> dict[str, Any]:
        raw = text.encode()
        self._marks += raw.count(b"{") + raw.count(b"[") + raw.count(b",")
        if self._marks > limits.MAX_KEYS:
            raise invalid(self._param, "the arguments of the tool calls hold too many values")
        if not excess_of(raw):
            with suppress(msgspec.DecodeError):
                if isinstance(values := parse_json(raw.strip() or b"{}"), dict):
                    return values
        # A call that was cut short or malformed must not make its conversation unusable.
        return {"arguments": text}


def tools_of(functions: Sequence[common.Function]) -> tuple[Tool, ...]:
    tools: dict[str, Tool] = {}
    for i, function in enumerate(functions):
        if function.name in tools:
            raise invalid(f"tools[{i}].function.name", f"two tools are named {function.name}")
        tools[function.name] = function.tool(f"tools[{i}].function")
    return tuple(tools.values())


def expectation(
    tools: tuple[Tool, ...],
    mode: Mode,
    names: Sequence[str] | None,
    parallel: bool | None,
    shape: OutputShape | None,
) -> Expectation:
    """`names` are the only tools that may be called, if the request narrows them."""
    allowed = () if mode == "none" else tools
    if names is not None:
        if unknown := set(names) - {tool.name for tool in tools}:
            raise invalid("tool_choice", f"no tool in tools is named {min(unknown)}")
        allowed = tuple(tool for tool in allowed if tool.name in names)
    must_call = mode in ("required", "named")
    if must_call and not allowed:
        raise invalid("tool_choice", "a call is required, but there is no tool to call")
    return Expectation(
        tools=allowed,
        must_call=must_call,
        one_call=mode == "named" or parallel is False,
        narrowed=0 < len(allowed) < len(tools),
        shape=None if must_call else shape,
        is_chat=True,
    )


def shape_of(
    form: common.ResponseFormat | responses.SchemaFormat | None,
    param: str,
    structured: common.StructuredOutputs | None,
    *,
    lenient: bool,
) -> tuple[OutputShape | None, str]:
    """What the text has to match, and the field that says so."""
    schema = _schema_of(form, param)
    lenient = lenient and not is_strict(form)
    if structured is None or structured == common.StructuredOutputs():
        return (None if schema is None else OutputShape(schema, lenient=lenient)), param
    if schema is not None:
        raise invalid("structured_outputs", f"give either this or {param}")
    if sum(part is not None for part in msgspec.structs.astuple(structured)) > 1:
        raise invalid("structured_outputs", "give only one of json, regex, choice and grammar")
    if structured.json is not None:
        shape = OutputShape(
            _decoded_schema(structured.json, "structured_outputs.json"), lenient=lenient
        )
    elif structured.choice is not None:
        shape = OutputShape(choices=tuple(structured.choice))
    else:
        shape = OutputShape(regex=structured.regex, grammar=structured.grammar)
    return shape, "structured_outputs"


def is_strict(form: common.ResponseFormat | responses.SchemaFormat | None) -> bool:
    named = form.json_schema if isinstance(form, common.JsonSchemaFormat) else form
    return isinstance(named, common.NamedSchema) and bool(named.strict)


def _schema_of(
    form: common.ResponseFormat | responses.SchemaFormat | None, param: str
) -> Schema | None:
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
