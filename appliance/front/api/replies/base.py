"""The interface of the reply formats, and the parts that they have in common."""

import secrets
import time
from collections.abc import Callable, Collection
from typing import Protocol

from msgspec import Raw, Struct, json

from appliance.front.api.jobs.job import Job
from appliance.front.api.replies.events import TokenEvent
from appliance.front.api.schemas.common import GenerationBody
from appliance.front.call import ReplyRecord
from appliance.front.errors import ApiError
from appliance.front.text.tokenizer.tokenizer import Tokenizer
from appliance.wire import Score

LOWEST_LOGPROB = -9999.0
DONE = b"data: [DONE]\n\n"


class Reply(Protocol):
    """Renders one request's reply.

    A stream calls `opening`, then `render` and `keep_alive`, and then `closing` or `failure`. A
    whole reply calls `collect` for each batch of events, and then `whole`.
    """

    id: str

    def opening(self) -> bytes: ...

    def render(self, events: list[TokenEvent]) -> bytes: ...

    def keep_alive(self) -> bytes:
        """Returns an event that may come at any point of the stream, and that adds nothing."""

    def closing(self, usage: ReplyRecord) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...

    def collect(self, events: list[TokenEvent]) -> None: ...

    def whole(self, usage: ReplyRecord) -> bytes: ...


class ChunkTemplate:
    """Encodes a stream's event once, so that later events only need their text filled in.

    `make` encodes an event from its text. Nothing that a client chooses may follow that text.
    """

    __slots__ = ("after", "before")

    def __init__(self, make: Callable[[str], bytes]) -> None:
        self.before, _, self.after = make("\0").rpartition(json.encode("\0"))

    def fill(self, text: str) -> bytes:
        return self.before + json.encode(text) + self.after


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def finite(logprob: float) -> float:
    # NaN becomes the lowest value too.
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


class TokenLogprob(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[TokenLogprob] | None" = None


def token_logprob(tokenizer: Tokenizer, token: int, score: Score) -> Raw:
    """Encodes one entry at once, since as objects the entries would take ten times the memory."""

    def entry(token: int, logprob: float) -> TokenLogprob:
        data = tokenizer.token_bytes[token]
        return TokenLogprob(data.decode(errors="replace"), finite(logprob), list(data))

    chosen = entry(token, score.logprob)
    chosen.top_logprobs = [entry(*alternative) for alternative in score.top]
    return Raw(json.encode(chosen))


def prompt_logprobs(
    tokenizer: Tokenizer, prompt: list[int], scores: Collection[Score], alternatives: int
) -> Raw:
    """Encodes prompt logprobs as vLLM does. Only a token among the alternatives has a rank."""

    def entries(token: int, score: Score) -> Raw:
        ranks = {other: rank for rank, (other, _) in enumerate(score.top, 1)}
        found = {
            other: {
                "logprob": finite(logprob),
                "rank": ranks.get(other),
                "decoded_token": tokenizer.token_bytes[other].decode(errors="replace"),
            }
            for other, logprob in [(token, score.logprob), *score.top[:alternatives]]
        }
        return Raw(json.encode(found))

    return Raw(json.encode([None, *map(entries, prompt[1:], scores)]))


class ChoicesReply:
    """The base of chat's and completions' replies. It writes what surrounds their choices."""

    def __init__(self, id_prefix: str, chunk_kind: str, body: GenerationBody, job: Job) -> None:
        self.id, options = new_id(id_prefix), body.stream_options
        self._head = {"id": self.id, "created": int(time.time()), "model": body.model}
        self._chunk_kind = chunk_kind
        self._is_continuous = bool(options and options.continuous_usage_stats)
        self._include_usage = self._is_continuous or bool(options and options.include_usage)
        usage = {"usage": None} if self._include_usage and not self._is_continuous else {}
        head = json.encode({**self._head, "object": chunk_kind, **usage})
        self._before = b'data: %b,"choices":[' % head[:-1]
        self._prompt_tokens = sum(len(request.prompt) for request in job.requests)
        self._streamed_tokens = 0  # This counts over all choices.

    def opening(self) -> bytes:
        return b""

    def _frame_chunk(self, choice: object, more: bytes = b"") -> bytes:
        """Encodes one chunk. `more` holds further members of it, each after a comma."""
        if self._is_continuous:
            prompt, output = self._prompt_tokens, self._streamed_tokens
            counts = b'"prompt_tokens":%d,"completion_tokens":%d' % (prompt, output)
            more += b',"usage":{%b,"total_tokens":%d}' % (counts, prompt + output)
        return b"%b%b]%b}\n\n" % (self._before, json.encode(choice), more)

    def closing(self, usage: ReplyRecord) -> bytes:
        if not self._include_usage:
            return DONE
        return b"data: %b\n\n%b" % (self._frame_whole(self._chunk_kind, [], usage), DONE)

    def failure(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % json.encode({"error": error.body()})

    def _frame_whole(
        self, kind: str, choices: list[object], usage: ReplyRecord, **more: object
    ) -> bytes:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return json.encode(
            {**self._head, "object": kind, "choices": choices, "usage": counts, **more}
        )
