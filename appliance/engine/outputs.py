"""The output processor: adds a step's tokens to their sequences, and checks for their ends."""

from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.requests import OpenRequests
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.sequence import Sequence, Status
from appliance.engine.step import ConstraintError, StepResult
from appliance.engine.structured_output.masks import MaskBuilder
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Finish, Output, PromptScores, Start

NO_TOKEN = "the model gave no allowed token a finite score"


class OutputProcessor:
    def __init__(self, requests: OpenRequests, cache: KVCacheManager, masks: MaskBuilder) -> None:
        self.committed_steps = 0
        self._requests = requests
        self._cache = cache
        self._masks = masks
        self._now = 0.0

    def commit(self, batch: ScheduledStep, result: StepResult, now: float) -> None:
        row_counts, tokens, outputs = batch.step.logit_rows, result.tokens, self._requests.outputs
        self.committed_steps += 1
        self._now = now
        first, decodes, decode = 0, batch.decodes, Status.DECODE  # `first` counts logit rows.
        for index, sequence in enumerate(batch.sequences):
            logit_rows = row_counts[index]
            if (
                index < decodes
                and sequence.is_plain
                and sequence.status is decode
                and logit_rows == 1
                and (token := tokens[first]) >= 0
                and token not in sequence.group.stops
                and (computed := sequence.computed + 1) < sequence.limit
            ):  # This is a fast path for what `_emit` does, and nearly every token takes it.
                sequence.tokens.append(token)
                sequence.computed = computed
                outputs.append(Output(sequence.id, [token]))
                if not computed % BLOCK_TOKENS:
                    self._cache.publish(sequence)
            elif sequence.row < 0:
                pass  # It has ended or been withdrawn while the step was in flight.
            elif index >= decodes:
                self._commit_chunk(sequence, batch, index, result, first)
            else:
                usable = batch.usable_rows.get(index, logit_rows)
                draft = result.drafts.get(sequence.row, [])[: usable - 1]
                emitted = self._emit(sequence, result, first, draft)
                if logit_rows > 1:
                    batch.accepted[index] = max(emitted - 1, 0)
            first += logit_rows

    def _commit_chunk(
        self, sequence: Sequence, batch: ScheduledStep, index: int, result: StepResult, first: int
    ) -> None:
        logit_rows, group = batch.step.logit_rows[index], sequence.group
        end = batch.step.starts[index] + batch.step.counts[index]
        for row, position in enumerate(range(end - logit_rows, end), first):
            if group.needs_scores and position == len(group.prompt_scores):
                group.prompt_scores.append(result.scores[row])
        is_last = end == len(sequence.tokens)
        gives_token = is_last and group.request.max_tokens > 0
        # `_emit` counts a position together with its token. `computed` must never fall, since the
        # cache has published the blocks before it.
        sequence.computed = end - 1 if gives_token else end
        self._cache.publish(sequence)
        if gives_token:
            self._emit(sequence, result, first + logit_rows - 1, [])
        elif is_last:
            output = Output(sequence.id, start=self._start(sequence), finish="length")
            self._requests.outputs.append(output)
            self._requests.close(sequence)

    def _emit(self, sequence: Sequence, result: StepResult, first: int, draft: list[int]) -> int:
        """Outputs the token of logit row `first`, and the next for as long as the draft matches.

        Returns the number of tokens.
        """
        request, before = sequence.group.request, sequence.computed
        tokens: list[int] = []
        finish: Finish | None = None
        error = None
        for token in result.tokens[first : first + len(draft) + 1]:
            if token < 0:
                finish, error = "error", NO_TOKEN
                break
            tokens.append(token)
            sequence.tokens.append(token)
            sequence.computed += 1
            try:
                finish = self._finish_after(sequence, token)
            except ConstraintError as failure:
                finish, error = "rejected", str(failure)
            if finish or len(tokens) > len(draft) or token != draft[len(tokens) - 1]:
                break

        scores = None
        if request.logprobs is not None:
            scores = [result.scores[row] for row in range(first, first + len(tokens))]
        start = self._start(sequence)
        self._requests.outputs.append(Output(sequence.id, tokens, scores, start, finish, error))
        if sequence.computed // BLOCK_TOKENS > before // BLOCK_TOKENS:
            self._cache.publish(sequence)
        if finish:
            self._requests.close(sequence)
        elif request.logprobs is None and request.grammar is None:
            sequence.is_plain = len(sequence.tokens) >= len(request.prompt) + request.min_tokens
        return len(tokens)

    def _finish_after(self, sequence: Sequence, token: int) -> Finish | None:
        if token in sequence.group.stops or self._masks.advance(sequence, token):
            return "stop"
        return "length" if sequence.computed == sequence.limit else None

    def _start(self, sequence: Sequence) -> Start | None:
        """Returns what goes with a sequence's first output, and None for its later ones."""
        if sequence.has_started:
            return None
        sequence.has_started = True
        group, cached, queued = sequence.group, sequence.cached_tokens, sequence.queued_seconds
        scores = PromptScores.of(group.prompt_scores) if group.request.score_prompt else None
        steps = self.committed_steps - group.arrived_step
        prefill_seconds = self._now - group.arrived_at - queued
        return Start(cached, queued, scores, steps, prefill_seconds, sequence.load_seconds)
