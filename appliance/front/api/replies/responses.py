"""Renders events as a response: numbered events about items, and the object that they build."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import Raw, json, structs

from appliance.front.api.decoding.untyped import Json
from appliance.front.api.jobs.job import Job
from appliance.front.api.jobs.tool_set import ToolSet, qualified
from appliance.front.api.replies.base import new_id, token_logprob
from appliance.front.api.replies.events import TokenEvent
from appliance.front.api.replies.items import (
    CallOutput,
    CustomCallOutput,
    EventWriter,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from appliance.front.api.schemas.responses import (
    AnyTool,
    FlatFunctionTool,
    Namespace,
    ReasoningOptions,
    ResponseBody,
    SchemaFormat,
)
from appliance.front.call import ReplyRecord
from appliance.front.errors import ApiError
from appliance.front.text.chat import Piece, Thoughts
from appliance.front.text.output_stream import OutputOptions
from appliance.front.text.tokenizer.detokenizer import Detokenizer
from appliance.front.text.tokenizer.tokenizer import Tokenizer
from appliance.wire import Score

AnItem = TypeVar("AnItem", bound=OutputItem)
# This stores a response under its id, with its output items, and returns whether there was room.
SaveResponse = Callable[[str, bytes, list[Json]], bool]


class _Logprobs:
    """Assigns each token's logprob entry to the first piece of text that overlaps the token."""

    def __init__(self, tokenizer: Tokenizer, decoding: OutputOptions) -> None:
        self._tokenizer = tokenizer
        self._hidden = decoding.hidden
        self._detokenizer = Detokenizer(tokenizer, self._hidden, starts_text=decoding.starts_text)
        self._characters = 0
        self._unclaimed: deque[tuple[int, int, Raw]] = deque()  # Each has a start and an end.

    def add(self, token: int, score: Score) -> None:
        if token not in self._hidden:
            start = self._characters
            self._characters += len(self._detokenizer.push(token))
            end = max(self._characters, start + 1)  # A token may be only a part of a character.
            self._unclaimed.append((start, end, token_logprob(self._tokenizer, token, score)))

    def claim(self, piece: Piece) -> list[Raw]:
        entries = []
        while self._unclaimed and self._unclaimed[0][0] < piece.end:
            _, end, entry = self._unclaimed.popleft()
            if end > piece.end - len(piece.text):
                entries.append(entry)
        return entries


class ResponseReply:
    def __init__(
        self,
        body: ResponseBody,
        job: Job,
        tool_set: ToolSet,
        tokenizer: Tokenizer,
        save: SaveResponse | None,
        thoughts: Thoughts,
    ) -> None:
        """`thoughts` is the effective `reasoning.context`, which the response reports."""
        self._response = _new_response(body, job, thoughts, stored=save is not None)
        self.id: str = self._response["id"]
        options = body.reasoning or ReasoningOptions()
        as_summary = bool(options.summary or options.generate_summary)
        self._new_thought = partial(ReasoningOutput, as_summary=as_summary)
        self._shows_reasoning = job.decoding.show_reasoning
        # The items before this index have already been turned into reasoning.
        self._thoughts_end = 0
        self._only_prewarms = body.only_prewarms
        self._events = EventWriter(streams=bool(body.stream))
        self._save = save
        self._tool_set = tool_set
        self._item: OutputItem | None = None
        self._logprobs = None if job.logprobs is None else _Logprobs(tokenizer, job.decoding)
        self._cut = False

    def opening(self) -> bytes:
        self._events.emit("response.created", {"response": self._response})
        self._events.emit("response.in_progress", {"response": self._response})
        return self._events.drain()

    def render(self, events: list[TokenEvent]) -> bytes:
        self.collect(events)
        return self._events.drain()

    def keep_alive(self) -> bytes:
        """Repeats the response so far, since some SDKs replace their state with this event's."""
        output = [*self._response["output"], *([self._item.so_far()] if self._item else [])]
        self._events.emit("response.in_progress", {"response": self._response | {"output": output}})
        return self._events.drain()

    def closing(self, usage: ReplyRecord) -> bytes:
        whole = Raw(self.whole(usage))
        self._events.emit(f"response.{self._response['status']}", {"response": whole})
        return self._events.drain()

    def failure(self, error: ApiError) -> bytes:
        if self._item is not None:
            self._response["output"].append(self._item.json("incomplete"))
        flat = {"code": error.code, "message": error.message, "param": error.param}
        self._events.emit("error", {**flat, "error": error.body()})
        code = "invalid_prompt" if error.status == 400 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": error.message}}
        self._events.emit(
            "response.failed", {"response": self._response | failed | {"store": False}}
        )
        return self._events.drain()

    def collect(self, events: list[TokenEvent]) -> None:
        for event in events:
            if self._logprobs and event.score is not None and event.token is not None:
                self._logprobs.add(event.token, event.score)
            for piece in event.pieces:
                self._add(piece)
            if event.finish is not None and not self._only_prewarms:
                self._cut = event.finish == "length"
                if self._item is None and not self._response["output"]:
                    self._open(MessageOutput)
                self._close("incomplete" if self._cut else "completed")

    def whole(self, usage: ReplyRecord) -> bytes:
        response = self._response
        if self._cut:
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        encoded = json.encode(response)
        if self._save is None or self._save(self.id, encoded, response["output"]):
            return encoded
        return json.encode(response | {"store": False})

    def _add(self, piece: Piece) -> None:
        item = self._item
        if piece.kind == "text":
            message = item if isinstance(item, MessageOutput) else self._open(MessageOutput)
            message.add(piece.text, self._logprobs.claim(piece) if self._logprobs else None)
        elif piece.kind == "reasoning":
            thought = item if isinstance(item, ReasoningOutput) else self._open(self._new_thought)
            thought.add(piece.text)
        elif piece.kind == "late_thought":
            if not self._events.streams:
                self._reclassify_text_as_reasoning()
        elif piece.kind == "call":
            tool = self._tool_set.origin(piece.text)
            self._open(partial(CustomCallOutput if tool.is_custom else CallOutput, tool=tool))
        elif piece.kind == "call_end":
            self._close("completed")
        elif item is not None:
            item.add(piece.text)

    def _reclassify_text_as_reasoning(self) -> None:
        """Turns the messages so far into reasoning. No call can precede a late thought."""
        self._close("completed")
        output, thoughts = self._response["output"], list[str]()
        while len(output) > self._thoughts_end:
            thoughts.append(output.pop()["content"][0]["text"].strip("\n"))
        if self._shows_reasoning:
            self._open(self._new_thought).add("\n".join(reversed(thoughts)))
        self._thoughts_end = len(output) + self._shows_reasoning

    def _open(self, make: Callable[[str, int, EventWriter], AnItem]) -> AnItem:
        self._close("completed")
        # An item's id shares a prefix with its response's, so a proxy routes both to one replica.
        stem = self.id.removeprefix("resp_")[:16]
        item = self._item = make(stem, len(self._response["output"]), self._events)
        added = {"output_index": item.index, "item": item.json("in_progress")}
        self._events.emit("response.output_item.added", added)
        item.begin()
        return item

    def _close(self, status: str) -> None:
        item, self._item = self._item, None
        if item is not None:
            item.end()
            finished = item.json(status)
            self._events.emit(
                "response.output_item.done", {"output_index": item.index, "item": finished}
            )
            self._response["output"].append(finished)


def _new_response(body: ResponseBody, job: Job, thoughts: Thoughts, *, stored: bool) -> Json:
    form = body.text.format if body.text else None
    if isinstance(form, SchemaFormat):
        form = structs.replace(form, name=form.name or "response", strict=bool(form.strict))
    sampling = job.requests[0].sampling
    reasoning = body.reasoning or ReasoningOptions()
    context = {} if reasoning.context is None else {"context": thoughts}
    enforced = {tool.name for tool in job.decoding.expected.tools if tool.enforced}
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": body.model,
        "output": [],
        "usage": None,
        "background": False,
        "frequency_penalty": sampling.frequency_penalty,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "presence_penalty": sampling.presence_penalty,
        "previous_response_id": body.previous_response_id,
        "prompt_cache_key": body.prompt_cache_key,
        "reasoning": {"effort": reasoning.effort, "summary": reasoning.summary, **context},
        "safety_identifier": body.safety_identifier,
        "service_tier": "default",
        "store": stored,
        "temperature": sampling.temperature,
        "text": Raw(json.encode({"format": form or {"type": "text"}})),
        "tool_choice": Raw(json.encode(body.tool_choice or "auto")),
        "tools": Raw(json.encode([_echoed(tool, enforced) for tool in body.tools or ()])),
        "top_logprobs": body.top_logprobs or 0,
        "top_p": sampling.top_p,
        "truncation": "disabled",
        "user": body.user,
    }


def _echoed(tool: AnyTool, enforced: set[str], namespace: str | None = None) -> object:
    """Returns a tool as the response repeats it. `enforced` names those strict by default."""
    if isinstance(tool, Namespace):
        described = {"name": tool.name, "description": tool.description or ""}
        members = [_echoed(member, enforced, tool.name) for member in tool.tools]
        return {"type": "namespace", **described, "tools": members}
    if not isinstance(tool, FlatFunctionTool):
        return tool
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict or qualified(tool.name, namespace) in enforced,
    }
