"""Repairs a lenient tenant's history if it holds unsupported media or another provider's items.

An agent sends its whole history with every turn, and its user cannot edit that. A refusal would
therefore end the conversation. Each function here changes the decoded JSON in place, and yields a
name for the X-Ignored header for whatever it drops or converts.
"""

from collections.abc import Iterator

from msgspec import json

from appliance.front import limits
from appliance.front.api.decoding.leniency import note
from appliance.front.api.decoding.untyped import Json, objects_in

ITEM_TYPES = (
    *("message", "reasoning", "item_reference"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
CHAT_PARTS = ("text", "refusal", "image_url")
RESPONSE_PARTS = ("input_text", "output_text", "refusal", "input_image")
THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
# If a part's type has one of these words in it, the note that replaces the part uses this name.
MEDIA = {
    "image": "An image",
    "screenshot": "An image",
    "audio": "A recording",
    "video": "A video",
    "file": "A file",
    "document": "A file",
}


def repair_history(fields: Json) -> Iterator[str]:
    for message in objects_in(fields.get("messages")):
        yield from _repair_message(message)
    if isinstance(fields.get("input"), list):
        items: list[object] = []
        for item in fields["input"]:
            if isinstance(item, dict):
                yield from _repair_item(item, items)
            else:
                items.append(item)
        fields["input"] = items


def _repair_message(message: Json) -> Iterator[str]:
    if message.get("role") == "function":  # Chat used this role before it had tools.
        message["role"] = "tool"
        yield "messages[].role"
    if message.get("role") == "tool":
        yield from _repair_id(message, "tool_call_id", "messages[]", required=True)
    yield from _repair_id(message, "id", "messages[]")
    thoughts: list[str] = []
    yield from _repair_content(message, "content", "messages[]", CHAT_PARTS, thoughts)
    if message.get("role") != "assistant":
        return
    for key in ("reasoning", "reasoning_content"):
        if not isinstance(message.get(key, ""), str):
            message[key] = _text_in(message[key])
            yield f"messages[].{key}"
    if thoughts and not (message.get("reasoning") or message.get("reasoning_content")):
        message["reasoning"] = "\n".join(thoughts)
    if isinstance(message.get("function_call"), dict) and not message.get("tool_calls"):
        message["tool_calls"] = [{"id": "", "function": message.pop("function_call")}]
        yield "messages[].function_call"
    for call in objects_in(message.get("tool_calls")):
        yield from _repair_call(call)


def _repair_call(call: Json) -> Iterator[str]:
    path = "messages[].tool_calls[]"
    yield from _repair_id(call, "id", path, required=True)
    if isinstance(custom := call.get("custom"), dict):
        arguments = json.encode({"input": custom.get("input", "")}).decode()
        call["function"] = {"name": custom.get("name"), "arguments": arguments}
    if isinstance(function := call.get("function"), dict):
        if (kind := call.pop("type", "function")) != "function":
            yield f"{path}.{kind}"
        yield from _repair_arguments(function, f"{path}.function")


def _repair_item(item: Json, items: list[object]) -> Iterator[str]:
    """Appends to `items` what is left of one item of a Responses input."""
    kind = item.get("type")
    if isinstance(kind, str) and kind not in ITEM_TYPES:
        yield f"input[].{kind}"
        return
    yield from _repair_id(item, "id", "input[]")
    is_call = kind in ("function_call", "custom_tool_call")
    yield from _repair_id(item, "call_id", "input[]", required=is_call)
    if item.get("caller", {"type": "direct"}) != {"type": "direct"}:
        del item["caller"]
        yield "input[].caller"
    if item.pop("async", False):
        yield "input[].async"
    if kind == "message":
        thoughts: list[str] = []
        yield from _repair_content(item, "content", "input[]", RESPONSE_PARTS, thoughts)
        if thoughts:
            content = [{"type": "reasoning_text", "text": "\n".join(thoughts)}]
            items.append({"type": "reasoning", "content": content})
    elif kind == "reasoning":
        yield from _repair_thought(item, "content", "reasoning_text")
        yield from _repair_thought(item, "summary", "summary_text")
    elif kind == "function_call":
        yield from _repair_arguments(item, "input[]")
    elif kind in ("function_call_output", "custom_tool_call_output"):
        yield from _repair_content(item, "output", "input[]", RESPONSE_PARTS, [])
    items.append(item)


def _repair_content(
    holder: Json, key: str, path: str, known: tuple[str, ...], thoughts: list[str]
) -> Iterator[str]:
    """Leaves only parts of the `known` types, and moves an assistant's reasoning to `thoughts`."""
    content, path = holder.get(key), f"{path}.{key}"
    is_result = key == "output" or holder.get("role") == "tool"
    is_assistant = holder.get("role") == "assistant"
    if content is None:
        if not (is_assistant or is_result):
            yield path
        holder[key] = ""
    elif is_result and not isinstance(content, str) and not _has_parts(content):
        holder[key] = json.encode(content).decode()  # The tool returned plain JSON.
        yield path
    elif isinstance(content, dict | list):
        parts = holder[key] = []
        for part in content if isinstance(content, list) else [content]:
            kind = part.get("type") if isinstance(part, dict) else "string"
            if kind in known and _is_complete(part):
                parts.append(part)
                continue
            yield f"{path}[].{kind}"
            if is_assistant and kind in THOUGHT_PARTS:
                thoughts += filter(None, [_text_in(part)])
            elif url := _image_url_in(part):
                parts.append({"type": known[-1], "image_url": url})
            elif text := _replacement_text(part, str(kind), is_assistant=is_assistant):
                parts.append({"type": known[0], "text": text})


def _is_complete(part: Json) -> bool:
    match part:
        case {"type": "image_url", "image_url": str() | {"url": str()}}:
            return True
        case {"type": "image_url" | "input_image"}:
            return isinstance(part.get("image_url"), str)
    return isinstance(part.get("text", part.get("refusal")), str)


def _image_url_in(part: object) -> str | None:
    """Finds the image in a part of our other route, of Anthropic's API or of an MCP result."""
    match part:
        case {"image_url": str(url) | {"url": str(url)}}:
            return url
        case {"type": "image", "source": {"data": str(data)}} | {
            "type": "image",
            "data": str(data),
        }:
            return f"data:;base64,{data}"
    return None


def _has_parts(content: object) -> bool:
    """Tells content parts from a tool's own JSON data, which may have a `type` too."""
    parts = content if isinstance(content, list) else [content]
    return not parts or any(
        isinstance(kind := part.get("type"), str)
        and (kind in (*CHAT_PARTS, *RESPONSE_PARTS) or _medium(kind))
        for part in objects_in(parts)
    )


def _replacement_text(part: object, kind: str, *, is_assistant: bool) -> str:
    """Returns the text that the model gets in place of a part that is not one of ours."""
    if medium := _medium(kind):
        return note(medium)
    if is_assistant:  # An assistant's other parts are records of a provider's hosted tools.
        return _text_in(part) if kind.endswith(("text", "string")) else ""
    return _text_in(part) or note("An attachment")


def _medium(kind: str) -> str:
    words = kind.split("_")
    return next((medium for word, medium in MEDIA.items() if word in words), "")


def _repair_thought(item: Json, key: str, kind: str) -> Iterator[str]:
    parts = item.get(key, [])
    readable = [part for part in objects_in(parts) if part.get("type") == kind and "text" in part]
    if parts != readable:
        item[key] = [{"type": kind, "text": text} for text in [_text_in(parts)] if text]
        yield f"input[].{key}"


def _repair_arguments(call: Json, path: str) -> Iterator[str]:
    if not isinstance(call.get("arguments", ""), str):
        call["arguments"] = json.encode(call["arguments"]).decode()
        yield f"{path}.arguments"


def _repair_id(holder: Json, key: str, path: str, *, required: bool = False) -> Iterator[str]:
    """Adds a missing id, or cuts one that a gateway has extended with a reasoning signature."""
    value = holder.get(key)
    if value is None and required:
        holder[key] = ""
        yield f"{path}.{key}"
    elif isinstance(value, str) and len(value) > limits.MAX_LABEL_CHARACTERS:
        holder[key] = value[: limits.MAX_LABEL_CHARACTERS]
        yield f"{path}.{key}"


def _text_in(value: object) -> str:
    """Returns the text of a part or of a list of parts, under the keys that providers use."""
    if isinstance(value, dict):
        keys = ("text", "thinking", "reasoning", "content", "summary", "resource")
        return next(filter(None, (_text_in(value.get(key)) for key in keys)), "")
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_in, value)))
    return value if isinstance(value, str) else ""
