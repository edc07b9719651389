"""Turns the engine's outputs for one job into the stream of events that every API renders."""

from collections.abc import Collection

from msgspec import Struct

from appliance.front.api.jobs.job import Job
from appliance.front.backend import Generation
from appliance.front.call import ReplyRecord
from appliance.front.errors import ApiError, engine_error
from appliance.front.helpers.tasks import GrammarRefusal
from appliance.front.text.chat import Piece
from appliance.front.text.model import TextModel
from appliance.front.text.output_stream import OutputStream, Reason
from appliance.wire import Output, Score


class TokenEvent(Struct, gc=False):
    """One token of one choice, with the pieces of the reply that it completes."""

    choice: int
    token: int | None  # This is None if the choice ends without a token.
    score: Score | None
    pieces: list[Piece]
    first: bool = False
    prompt_scores: Collection[Score] | None = None  # Only a choice's first event has these.
    finish: Reason | None = None


class TokenEvents:
    """Reads a job's events. Choices begin in index order, as the SDK's stream helper requires."""

    def __init__(
        self, model: TextModel, job: Job, generation: Generation, record: ReplyRecord
    ) -> None:
        self._job = job
        self._generation = generation
        self._record = record
        self._choices = job.requests[0].choices
        self._running = {
            choice: OutputStream(model, job.decoding)
            for choice in range(len(job.requests) * self._choices)
        }
        self._unread: list[Output] = []
        self._begun = 0  # The choices below this index have had an event.
        self._early: dict[int, list[TokenEvent]] = {}
        record.prompt_tokens = sum(len(request.prompt) for request in job.requests)

    async def admit(self) -> None:
        """Waits until the engine has compiled the grammar, so that a failure can be a 400."""
        if self._job.requests[0].grammar is not None:
            self._unread = await self._generation.read()
            for output in self._unread:
                if output.finish in ("rejected", "error"):
                    raise self._failure(output)

    async def read(self) -> list[TokenEvent]:
        """Returns the next events, or none once every choice has finished. Raises ApiError."""
        events: list[TokenEvent] = []
        while self._running and not events:
            outputs, self._unread = self._unread or await self._generation.read(), []
            if not outputs:
                raise engine_error("The generation ended without a reason.")
            for output in outputs:
                if output.sequence < self._begun:
                    self._decode(output, events)
                    continue
                self._decode(output, self._early.setdefault(output.sequence, []))
                while self._early.get(self._begun):
                    events += self._early.pop(self._begun)
                    self._begun += 1
        return events

    def _decode(self, output: Output, events: list[TokenEvent]) -> None:
        choice = output.sequence
        decoder = self._running.get(choice)
        if decoder is None:
            return
        start, before = len(events), decoder.tokens
        scores = output.scores
        if scores and (shown := self._job.logprobs) != self._job.requests[0].logprobs:
            scores = None if shown is None else [Score(s.logprob, s.top[:shown]) for s in scores]
        for i, token in enumerate(output.tokens):
            events.append(
                TokenEvent(choice, token, scores[i] if scores else None, decoder.push(token))
            )
            if decoder.stopped:
                self._generation.stop(choice)
                break
        self._record.completion_tokens += decoder.tokens - before
        if decoder.stopped or output.finish is not None:
            if not decoder.stopped and output.finish in ("rejected", "error"):
                raise self._failure(output)
            if len(events) == start:
                events.append(TokenEvent(choice, None, None, []))
            pieces, reason = decoder.finish(cut=output.finish == "length")
            events[-1].finish = reason
            events[-1].pieces += pieces
            self._record.reasoning_tokens += decoder.reasoning_tokens
            self._record.finish_reasons.append(reason)
            del self._running[choice]
        if before == 0 and len(events) > start:
            events[start].first = True
            if output.start is not None:
                events[start].prompt_scores = output.start.prompt_scores
                if choice % self._choices == 0:  # A prompt is counted once for all of its choices.
                    self._record.cached_tokens += output.start.cached_tokens

    def _failure(self, output: Output) -> ApiError:
        if output.finish == "error":
            return engine_error(f"The generation failed: {output.error}")
        if task := self._job.grammar_task:
            return task.error_for(GrammarRefusal(str(output.error), "grammar"))
        return ApiError(400, f"The request cannot be served: {output.error}")
