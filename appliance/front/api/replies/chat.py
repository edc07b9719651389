"""Renders events as a chat completion."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec import Raw, json

from appliance.front.api.jobs.job import Job
from appliance.front.api.replies.base import (
    ChoicesReply,
    ChunkTemplate,
    new_id,
    prompt_logprobs,
    token_logprob,
)
from appliance.front.api.replies.events import TokenEvent
from appliance.front.api.schemas.chat import ChatBody
from appliance.front.call import ReplyRecord
from appliance.front.text.chat import Piece
from appliance.front.text.tokenizer.tokenizer import Tokenizer

KEYS = {"text": "content", "reasoning": "reasoning"}


@dataclass(slots=True)
class _ChatChoice:
    calls: int = 0
    finish: str | None = None
    # Each kind of piece has its own template.
    templates: dict[str, ChunkTemplate] = field(default_factory=dict)
    # Only a reply that is not streamed collects these.
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Raw] = field(default_factory=list)

    def delta(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        """Returns the message fields that these pieces add to, with one entry for each call."""
        texts: dict[str, list[str]] = {}
        calls: dict[int, dict[str, Any]] = {}
        arguments: dict[int, list[str]] = {}
        for piece in pieces:
            if piece.kind in KEYS:
                texts.setdefault(KEYS[piece.kind], []).append(piece.text)
            elif piece.kind == "call":
                function = {"name": piece.text, "arguments": ""}
                calls[self.calls] = {
                    "id": new_id("call_"),
                    "type": "function",
                    "function": function,
                }
                self.calls += 1
            elif piece.kind == "arguments":
                arguments.setdefault(self.calls - 1, []).append(piece.text)
        for index, parts in arguments.items():
            calls.setdefault(index, {"function": {}})["function"]["arguments"] = "".join(parts)
        delta: dict[str, Any] = {key: "".join(parts) for key, parts in texts.items()}
        if calls:
            delta["tool_calls"] = [{"index": index, **calls[index]} for index in sorted(calls)]
        return delta


class ChatReply(ChoicesReply):
    def __init__(self, body: ChatBody, job: Job, tokenizer: Tokenizer) -> None:
        super().__init__("chatcmpl-", "chat.completion.chunk", body, job)
        self._prompt_logprobs = body.prompt_logprobs
        self._more: dict[str, object] = {}  # These are extra fields of a whole reply.
        self._tokenizer = tokenizer
        self._prompt = job.requests[0].prompt
        self._may_call = bool(job.decoding.expected.tools)
        self._shows_reasoning = job.decoding.show_reasoning
        self._with_ids = bool(body.return_token_ids)
        self._with_logprobs = bool(body.logprobs)
        self._is_plain = not (self._with_ids or self._with_logprobs or self._is_continuous)
        self._choices = [_ChatChoice() for _ in range(job.requests[0].choices)]

    def render(self, events: list[TokenEvent]) -> bytes:
        chunks = []
        for event in events:
            pieces, choice = event.pieces, self._choices[event.choice]
            if self._is_plain and len(pieces) == 1 and not event.first and event.finish is None:
                kind = pieces[0].kind
                if kind in KEYS:
                    template = choice.templates.get(kind) or self._add_template(event.choice, kind)
                    chunks.append(template.fill(pieces[0].text))
                    continue
            self._streamed_tokens += event.token is not None
            delta = choice.delta(pieces)
            if event.first:
                role = {"role": "assistant", "content": None if self._may_call else ""}
                if event.choice and self._with_logprobs:
                    # The SDK's stream helper counts logprobs twice if a later choice opens with
                    # them.
                    chunks.append(self._chunk(event.choice, role))
                else:
                    delta = role | delta
            if delta or self._with_logprobs or self._with_ids:
                chunks.append(self._chunk(event.choice, delta, event))
            if event.finish is not None:
                choice.finish = event.finish
                # As in a whole reply, the content stays null only if there are calls.
                uncalled = self._may_call and not choice.calls
                last = {"content": ""} if uncalled else {}
                chunks.append(self._chunk(event.choice, last, finish=event.finish))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        """Returns an empty chunk. It has a choice, since many clients assume `choices[0]`."""
        running = (i for i, choice in enumerate(self._choices) if choice.finish is None)
        return self._chunk(next(running, 0), {})

    def collect(self, events: list[TokenEvent]) -> None:
        for event in events:
            choice = self._choices[event.choice]
            choice.pieces += event.pieces
            choice.finish = event.finish
            if event.first and not event.choice and self._prompt_logprobs is not None:
                self._more["prompt_logprobs"] = prompt_logprobs(
                    self._tokenizer, self._prompt, event.prompt_scores or [], self._prompt_logprobs
                )
            if event.token is not None:
                choice.tokens.append(event.token)
                if event.score is not None:
                    choice.logprobs.append(token_logprob(self._tokenizer, event.token, event.score))

    def whole(self, usage: ReplyRecord) -> bytes:
        choices: list[object] = []
        for index, choice in enumerate(self._choices):
            delta = choice.delta(_with_late_thoughts(choice.pieces, shown=self._shows_reasoning))
            for call in delta.get("tool_calls", ()):
                del call["index"]
            empty = {"content": None if choice.calls else "", "refusal": None}
            logprobs = {"content": choice.logprobs, "refusal": None}
            choices.append(
                {
                    "index": index,
                    "message": {"role": "assistant", **empty, "annotations": [], **delta},
                    "logprobs": logprobs if self._with_logprobs else None,
                    "finish_reason": choice.finish,
                    **({"token_ids": choice.tokens} if self._with_ids else {}),
                }
            )
        more = {"prompt_token_ids": self._prompt} if self._with_ids else {}
        return self._frame_whole("chat.completion", choices, usage, **more, **self._more)

    def _add_template(self, index: int, kind: str) -> ChunkTemplate:
        template = ChunkTemplate(lambda text: self._chunk(index, {KEYS[kind]: text}))
        return self._choices[index].templates.setdefault(kind, template)

    def _chunk(
        self, index: int, delta: object, event: TokenEvent | None = None, finish: str | None = None
    ) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish}
        if event is not None and event.token is not None:
            if event.score is not None:
                entry = token_logprob(self._tokenizer, event.token, event.score)
                choice["logprobs"] = {"content": [entry], "refusal": None}
            if self._with_ids:
                choice["token_ids"] = [event.token]
        if self._with_ids and event is not None and event.first and index == 0:
            return self._frame_chunk(choice, b',"prompt_token_ids":' + json.encode(self._prompt))
        return self._frame_chunk(choice)


def _with_late_thoughts(pieces: list[Piece], *, shown: bool) -> list[Piece]:
    """Turns text that proved to be reasoning into reasoning, or drops it unless `shown`."""
    last = max((i for i, piece in enumerate(pieces) if piece.kind == "late_thought"), default=-1)
    if last < 0:
        return pieces
    runs = groupby(pieces[:last], lambda piece: piece.kind)
    thoughts = ("".join(piece.text for piece in run).strip("\n") for _, run in runs)
    thought = "\n".join(filter(None, thoughts))
    return [Piece("reasoning", thought)] * shown + pieces[last + 1 :]
