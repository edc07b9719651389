"""Renders events as a text completion."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Raw, Struct, json

from appliance.front.api.jobs.job import Job
from appliance.front.api.replies.base import (
    ChoicesReply,
    ChunkTemplate,
    finite,
    prompt_logprobs,
)
from appliance.front.api.replies.events import TokenEvent
from appliance.front.api.schemas.completions import CompletionBody
from appliance.front.call import ReplyRecord
from appliance.front.text.tokenizer.detokenizer import Detokenizer
from appliance.front.text.tokenizer.tokenizer import Tokenizer
from appliance.wire import Score

KIND = "text_completion"


class _TextLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[Raw | None] = []
    text_offset: list[int] = []


@dataclass(slots=True)
class _TextChoice:
    """Holds a choice's output since its last chunk, or all of it if the reply is not streamed."""

    detokenizer: Detokenizer | None  # This counts offsets, even through held-back text.
    offset: int = 0
    sent: int = 0  # This counts the characters of its text so far.
    # These tokens begin in text that is held back, since a stop string may still cut it off.
    waiting: deque[tuple[int, Score | None, int]] = field(default_factory=deque)
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: _TextLogprobs | None = None
    finish: str | None = None
    prompt: list[int] | None = None
    prompt_logprobs: Raw | None = None
    template: ChunkTemplate | None = None  # This serves chunks that have only text.


class CompletionReply(ChoicesReply):
    def __init__(
        self,
        body: CompletionBody,
        prompts: Sequence[str | list[int]],
        job: Job,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__("cmpl-", KIND, body, job)
        self._body = body
        self._prompts = prompts
        self._job = job
        self._tokenizer = tokenizer
        self._choices: dict[int, _TextChoice] = {}

    def render(self, events: list[TokenEvent]) -> bytes:
        chunks: list[bytes] = []
        for event in events:
            if len(event.pieces) == 1 and not event.first and event.finish is None:
                template = self._choices[event.choice].template
                if template is not None:
                    chunks.append(template.fill(event.pieces[0].text))
                    continue
            self._streamed_tokens += event.token is not None
            choice = self._add(event)
            if choice.texts or choice.finish or choice.tokens or choice.logprobs or event.first:
                chunks.append(self._frame_chunk(self._take(event.choice)))
        return b"".join(chunks)

    def keep_alive(self) -> bytes:
        finished = {index for index, choice in self._choices.items() if choice.finish}
        running = set(range(len(self._prompts) * self._job.requests[0].choices)) - finished
        empty = {"text": "", "logprobs": None, "finish_reason": None}
        return self._frame_chunk({"index": min(running, default=0), **empty})

    def collect(self, events: list[TokenEvent]) -> None:
        for event in events:
            self._add(event)

    def whole(self, usage: ReplyRecord) -> bytes:
        choices: list[object] = [Raw(json.encode(self._take(i))) for i in sorted(self._choices)]
        return self._frame_whole(KIND, choices, usage)

    def _add(self, event: TokenEvent) -> _TextChoice:
        choice = self._begin(event) if event.first else self._choices[event.choice]
        for piece in event.pieces:
            choice.texts.append(piece.text)
            choice.sent += len(piece.text)
        choice.finish = event.finish
        if event.token is not None:
            if self._body.return_token_ids:
                choice.tokens.append(event.token)
            if choice.detokenizer is not None:
                choice.waiting.append((event.token, event.score, choice.offset))
                choice.offset += len(choice.detokenizer.push(event.token))
        while choice.waiting and (choice.finish or choice.waiting[0][2] <= choice.sent):
            token, score, offset = choice.waiting.popleft()
            self._score(choice, token, score, min(offset, choice.sent))
        return choice

    def _begin(self, event: TokenEvent) -> _TextChoice:
        number = event.choice // self._job.requests[0].choices
        stated, tokens = self._prompts[number], self._job.requests[number].prompt
        choice = self._choices[event.choice] = _TextChoice(None, prompt=tokens)
        if (count := self._body.prompt_logprobs) is not None:
            scored = event.prompt_scores or []
            choice.prompt_logprobs = prompt_logprobs(self._tokenizer, tokens, scored, count)
        if self._body.logprobs is not None:
            choice.logprobs = _TextLogprobs()
            choice.detokenizer = Detokenizer(
                self._tokenizer, self._job.decoding.hidden, starts_text=False
            )
        elif not (self._body.return_token_ids or self._is_continuous):
            rest = {"logprobs": None, "finish_reason": None}
            chunk = self._frame_chunk
            choice.template = ChunkTemplate(
                lambda text: chunk({"index": event.choice, "text": text} | rest)
            )
        if not self._body.echo:
            return choice
        text = stated if isinstance(stated, str) else self._tokenizer.decode(stated)
        choice.texts.append(text)
        if choice.detokenizer is not None:
            add_special = isinstance(stated, str) and self._body.add_special_tokens is not False
            unseen = len(self._tokenizer.opening) if add_special else 0
            detokenizer = Detokenizer(self._tokenizer, (), starts_text=True)
            scores = [None, *(event.prompt_scores or ())]
            for position, (token, score) in enumerate(zip(tokens, scores, strict=True)):
                self._score(choice, token, score, choice.offset)
                if position >= unseen:
                    choice.offset = min(choice.offset + len(detokenizer.push(token)), len(text))
        choice.offset = choice.sent = len(text)
        return choice

    def _score(self, choice: _TextChoice, token: int, score: Score | None, offset: int) -> None:
        logprobs = choice.logprobs = choice.logprobs or _TextLogprobs()
        logprobs.tokens.append(self._label(token))
        logprobs.text_offset.append(offset)
        if score is None:  # A prompt's first token has no log-probability.
            logprobs.token_logprobs.append(None)
            logprobs.top_logprobs.append(None)
            return
        top: dict[str, float] = {}
        for other, logprob in (*score.top[: self._body.logprobs], (token, score.logprob)):
            top.setdefault(self._label(other), finite(logprob))
        logprobs.token_logprobs.append(finite(score.logprob))
        logprobs.top_logprobs.append(Raw(json.encode(top)))

    def _label(self, token: int) -> str:
        """Returns a token's text. As at OpenAI, a part of a character is written as bytes."""
        data = self._tokenizer.token_bytes[token]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _take(self, index: int) -> dict[str, object]:
        choice = self._choices[index]
        taken: dict[str, object] = {
            "index": index,
            "text": "".join(choice.texts),
            "logprobs": choice.logprobs,
            "finish_reason": choice.finish,
        }
        if self._body.return_token_ids:
            taken |= {"token_ids": choice.tokens, "prompt_token_ids": choice.prompt}
            choice.tokens, choice.prompt = [], None
        if choice.prompt_logprobs is not None:
            taken["prompt_logprobs"] = choice.prompt_logprobs
        choice.texts.clear()
        choice.logprobs = None
        return taken
