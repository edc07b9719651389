"""Converts chat's messages and the items of Responses into the same `ChatMessage` type."""

from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from appliance.front import limits
from appliance.front.api.decoding.body import invalid, parse_json
from appliance.front.api.decoding.json_size import excess_of
from appliance.front.api.images.request_images import RequestImages
from appliance.front.api.jobs.tool_set import CUSTOM_INPUT, qualified
from appliance.front.api.schemas import chat, responses
from appliance.front.text.chat import (
    IMAGE_MARK,
    ChatMessage,
    ToolCall,
)


def from_messages(
    messages: Iterable[chat.AnyMessage], images: RequestImages
) -> tuple[ChatMessage, ...]:
    arguments = _ArgumentDecoder("messages")
    result = []
    for i, message in enumerate(messages):
        role = str(message.__struct_config__.tag)
        text = _text(message.content, images, f"messages[{i}].content", role)
        name = message.name or ""
        if isinstance(message, chat.AssistantMessage):
            calls = tuple(
                arguments.call(call.id, call.function.name, call.function.arguments)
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


def from_items(
    items: Iterable[responses.Item], stored_count: int, images: RequestImages
) -> tuple[ChatMessage, ...]:
    """Joins the reasoning, text and calls of each turn, which are separate items, into a message.

    The first `stored_count` items come from the store, and the others from the request's input.
    """
    arguments, unanswered = _ArgumentDecoder("input"), _UnansweredCalls()
    result: list[ChatMessage | _Turn] = []

    def turn(*, for_text: bool) -> _Turn:
        # A second text starts a new message, unless that would separate calls from their results.
        last = result[-1] if result else None
        if not isinstance(last, _Turn) or (for_text and last.texts and not last.calls):
            result.append(last := _Turn())
        return last

    for i, item in enumerate(items, -stored_count):
        place = f"input[{i}]" if i >= 0 else "previous_response_id"
        if isinstance(item, responses.ReasoningItem):
            if thought := _thought(item):
                result.append(_Turn(thought))
        elif isinstance(item, responses.CallItem | responses.CustomCallItem):
            name = qualified(item.name, item.namespace)
            if isinstance(item, responses.CallItem):
                call = arguments.call(item.call_id, name, item.arguments)
            else:
                call = ToolCall(item.call_id, name, {CUSTOM_INPUT: item.input})
            turn(for_text=False).calls.append(call)
            unanswered.add(call)
        elif isinstance(item, responses.ResultItem):
            name = qualified(item.name, item.namespace) if item.name else ""
            call_id = unanswered.answer(item.call_id, name)
            text = _text(item.output, images, f"{place}.output", "tool")
            result.append(ChatMessage("tool", text, call_id=call_id, name=name))
        elif item.role == "assistant":
            text = _text(item.content, images, f"{place}.content", item.role)
            turn(for_text=True).texts += filter(None, [text])
        else:
            role: Literal["user", "system"] = "user" if item.role == "user" else "system"
            result.append(ChatMessage(role, _text(item.content, images, f"{place}.content", role)))
            unanswered = _UnansweredCalls()
    return tuple(each.message() if isinstance(each, _Turn) else each for each in result)


@dataclass(slots=True)
class _Turn:
    """The items of one assistant message, which are joined once they are all known."""

    reasoning: str = ""
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> ChatMessage:
        return ChatMessage("assistant", "\n".join(self.texts), self.reasoning, tuple(self.calls))


class _UnansweredCalls:
    """Matches a result that has no `call_id` to the oldest open call that it can answer."""

    def __init__(self) -> None:
        # Each id is listed under its tool's name, and under "".
        self._ids: defaultdict[str, deque[str]] = defaultdict(deque)
        self._open: set[str] = set()

    def add(self, call: ToolCall) -> None:
        self._open.add(call.id)
        for name in ("", call.name):
            self._ids[name].append(call.id)

    def answer(self, call_id: str | None, name: str) -> str:
        waiting = self._ids.get(name) or self._ids[""]
        while call_id is None and waiting:
            if (oldest := waiting.popleft()) in self._open:
                call_id = oldest
        self._open.discard(call_id or "")
        return call_id or ""


def stored_form(item: responses.Item) -> responses.Item:
    """Returns the item as it is stored, with only the fields that `from_items` reads."""
    if isinstance(item, responses.ReasoningItem):
        return responses.ReasoningItem(content=[responses.ReasoningText(_thought(item))])
    if isinstance(item, responses.CallItem):
        return responses.CallItem(item.call_id, item.name, item.namespace, arguments=item.arguments)
    if isinstance(item, responses.CustomCallItem):
        return responses.CustomCallItem(item.call_id, item.name, item.namespace, input=item.input)
    if isinstance(item, responses.ResultItem):
        return responses.ResultItem(
            _stored_content(item.output), item.call_id, name=item.name, namespace=item.namespace
        )
    return responses.MessageItem(item.role, _stored_content(item.content))


def _thought(item: responses.ReasoningItem) -> str:
    """Returns the reasoning's content, or its summary for a client that sends only that back."""
    return "\n".join(part.text for part in item.content or item.summary or ())


def _stored_content(content: responses.Content) -> responses.Content:
    if isinstance(content, str):
        return content
    parts = [
        responses.InputImage(part.image_url, detail=part.detail)
        if isinstance(part, responses.InputImage)
        else responses.InputText(part.refusal if isinstance(part, responses.Refusal) else part.text)
        for part in content
    ]
    texts = [part.text for part in parts if isinstance(part, responses.InputText)]
    return "\n".join(texts) if len(texts) == len(parts) else list(parts)


def _text(
    content: chat.Content | responses.Content, images: RequestImages, place: str, role: str
) -> str:
    """Joins the parts of a message. Only two texts in a row have a newline between them."""
    if isinstance(content, str):
        return content
    pieces, follows_text = [], False
    for i, part in enumerate(content):
        match part:
            case chat.ImagePart(image_url=stated):
                image = chat.ImageUrl(stated) if isinstance(stated, str) else stated
                text = images.add(image.url, image.detail, f"{place}[{i}]", "image_url", role)
            case responses.InputImage(image_url=url, detail=detail):
                text = images.add(url, detail, f"{place}[{i}]", "input_image", role)
            case chat.RefusalPart() | responses.Refusal():
                text = part.refusal
            case _:
                text = part.text
        is_text = not IMAGE_MARK.match(text)
        pieces.append("\n" + text if is_text and follows_text else text)
        follows_text = is_text
    return "".join(pieces)


class _ArgumentDecoder:
    """Decodes the arguments of a request's calls, which together have the limits of one body."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._marks = 0

    def call(self, call_id: str, name: str, text: str) -> ToolCall:
        return ToolCall(call_id, name, self._decode(text), text)

    def _decode(self, text: str) -> dict[str, Any]:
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
