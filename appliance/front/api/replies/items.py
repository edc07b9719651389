"""The kinds of output item in a response, each with its streaming events."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw
from msgspec.json import encode

from appliance.front.api.decoding.untyped import Json
from appliance.front.api.jobs.tool_set import CUSTOM_INPUT, ClientTool
from appliance.front.api.replies.base import new_id


class EventWriter:
    """Numbers and encodes a response's events. It drops them if the response is not streamed."""

    def __init__(self, *, streams: bool) -> None:
        self.streams = streams
        self._number = 0
        self._written: list[bytes] = []

    def emit(self, kind: str, members: Json) -> None:
        if self.streams:
            data = encode({"type": kind, "sequence_number": self._number, **members})
            self._written.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))
            self._number += 1

    def delta_writer(self, kind: str, members: Json) -> Callable[[str], None]:
        """Returns a function that emits one delta event. The other members are encoded once."""
        head = b'event: %b\ndata: {"type":%b,"sequence_number":' % (kind.encode(), encode(kind))
        middle = b',%b,"delta":' % encode(members)[1:-1]

        def write(text: str) -> None:
            if self.streams:
                self._written.append(b"%b%d%b%b}\n\n" % (head, self._number, middle, encode(text)))
                self._number += 1

        return write

    def drain(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


class OutputItem:
    """An item that is being generated. Its id begins with `stem`, and `index` is its position."""

    id_prefix: str

    def __init__(self, stem: str, index: int, events: EventWriter) -> None:
        self.id = new_id(self.id_prefix + stem)
        self.index = index
        self._events = events
        self._place: Json = {"item_id": self.id, "output_index": index}
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def json(self, status: str) -> Json:
        raise NotImplementedError

    def so_far(self) -> Json:
        """Returns the item as a client has built it from the events so far."""
        return self.json("incomplete") | {"status": "in_progress"}

    def begin(self) -> None:
        """Emits the events that follow `output_item.added`."""

    def add(self, text: str) -> None:
        self._texts.append(text)

    def end(self) -> None:
        """Emits the events that precede `output_item.done`."""

    def _emit(self, event: str, **members: object) -> None:
        self._events.emit(f"response.{event}", self._place | members)

    def _deltas(self, event: str, **members: object) -> Callable[[str], None]:
        return self._events.delta_writer(f"response.{event}", self._place | members)


class MessageOutput(OutputItem):
    id_prefix = "msg_"

    def __init__(self, stem: str, index: int, events: EventWriter) -> None:
        super().__init__(stem, index, events)
        self._logprobs: list[Raw] = []
        self._emit_text = self._deltas("output_text.delta", content_index=0, logprobs=())

    def json(self, status: str) -> Json:
        content = [] if status == "in_progress" else [self._part()]
        common = {"type": "message", "id": self.id, "status": status}
        return {**common, "role": "assistant", "content": content}

    def begin(self) -> None:
        self._emit("content_part.added", content_index=0, part=self._part())

    def add(self, text: str, logprobs: list[Raw] | None = None) -> None:
        self._texts.append(text)
        if logprobs:
            self._logprobs += logprobs
            self._emit("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
        else:
            self._emit_text(text)

    def end(self) -> None:
        self._emit("output_text.done", content_index=0, text=self.text, logprobs=self._logprobs)
        self._emit("content_part.done", content_index=0, part=self._part())

    def _part(self) -> Json:
        part = {"type": "output_text", "text": self.text}
        return {**part, "annotations": [], "logprobs": self._logprobs}


class _ThoughtForm(NamedTuple):
    """The event and field names of one of the two ways to stream reasoning."""

    part: str
    part_event: str
    text_event: str
    index_key: str


CONTENT = _ThoughtForm("reasoning_text", "content_part", "reasoning_text", "content_index")
SUMMARY = _ThoughtForm(
    "summary_text", "reasoning_summary_part", "reasoning_summary_text", "summary_index"
)


class ReasoningOutput(OutputItem):
    """A reasoning item. It has its text as content and as summary, since clients read either.

    Some clients show both, so the text is streamed only once: as the summary if `as_summary`.
    """

    id_prefix = "rs_"

    def __init__(self, stem: str, index: int, events: EventWriter, *, as_summary: bool) -> None:
        super().__init__(stem, index, events)
        self._form = SUMMARY if as_summary else CONTENT
        self._part_index = {self._form.index_key: 0}
        self._emit_text = self._deltas(f"{self._form.text_event}.delta", **self._part_index)

    def json(self, status: str) -> Json:
        done = status != "in_progress"
        return {
            "type": "reasoning",
            "id": self.id,
            "status": status,
            "summary": [self._part("summary_text")] if done else [],
            "content": [self._part("reasoning_text")] if done else [],
        }

    def begin(self) -> None:
        form = self._form
        self._emit(f"{form.part_event}.added", **self._part_index, part=self._part(form.part))

    def add(self, text: str) -> None:
        self._texts.append(text)
        self._emit_text(text)

    def end(self) -> None:
        form = self._form
        self._emit(f"{form.text_event}.done", **self._part_index, text=self.text)
        self._emit(f"{form.part_event}.done", **self._part_index, part=self._part(form.part))

    def _part(self, kind: str) -> Json:
        return {"type": kind, "text": self.text}


class CallOutput(OutputItem):
    id_prefix = "fc_"

    def __init__(self, stem: str, index: int, events: EventWriter, tool: ClientTool) -> None:
        super().__init__(stem, index, events)
        self._call = {"id": self.id, "call_id": new_id("call_"), "name": tool.name}
        self._emit_arguments = self._deltas("function_call_arguments.delta")
        if tool.namespace:
            self._call["namespace"] = tool.namespace

    def json(self, status: str) -> Json:
        return {"type": "function_call", **self._call, "status": status, "arguments": self.text}

    def add(self, text: str) -> None:
        self._texts.append(text)
        self._emit_arguments(text)

    def end(self) -> None:
        self._emit("function_call_arguments.done", name=self._call["name"], arguments=self.text)


class CustomCallOutput(CallOutput):
    """A custom tool's call. The model writes it as JSON, so its input is sent only at the end."""

    id_prefix = "ctc_"

    def json(self, status: str) -> Json:
        return {"type": "custom_tool_call", **self._call, "status": status, "input": self._input()}

    def add(self, text: str) -> None:
        self._texts.append(text)

    def end(self) -> None:
        self._emit("custom_tool_call_input.delta", delta=self._input())
        self._emit("custom_tool_call_input.done", input=self._input())

    def _input(self) -> str:
        """Returns the input, or nothing if it is cut short: half a patch might look complete."""
        with suppress(ValueError):
            arguments = json.loads(self.text)
            values = [arguments[CUSTOM_INPUT]] if CUSTOM_INPUT in arguments else arguments.values()
            match list(values):
                case [str(text)]:
                    return text.encode(errors="replace").decode()
            return self.text
        return ""
