"""The output processor: opens requests, commits each step's tokens, and ends sequences."""

from collections.abc import Callable
from itertools import accumulate

from appliance.capacity.pools import Capacity
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduler.scheduled_step import ScheduledStep
from appliance.engine.scheduler.scheduler import Scheduler
from appliance.engine.sequence import Phase, Sequence, SequenceGroup
from appliance.engine.step import ConstraintError, Mask, StepResult
from appliance.engine.structured_output.compile_queue import CompileQueue
from appliance.engine.structured_output.masks import MaskBuilder
from appliance.engine.tenants import Tenants
from appliance.engine.validation import fault_in
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Finish, Output, PromptScores, Request, Start

NO_TOKEN = "the model gave no allowed token a finite score"


class OutputProcessor:
    def __init__(
        self,
        scheduler: Scheduler,
        cache: KVCacheManager,
        tenants: Tenants,
        capacity: Capacity,
        grammars: CompileQueue,
        masks: MaskBuilder,
    ) -> None:
        self._scheduler = scheduler
        self._cache = cache
        self._capacity = capacity
        self._tenants = tenants
        self._grammars = grammars
        self._masks = masks
        self._arrivals = 0
        self._steps = 0  # committed
        self.sequences: dict[int, Sequence] = {}
        self._unstarted: set[Sequence] = set()  # their `Start` has yet to go out
        self._plain: set[Sequence] = set()  # they need neither masks nor scores any more
        # Sequences whose masks had to wait: those of the step in flight, and of committed steps.
        self._withdrawn: list[Sequence] = []
        self._returning: list[Sequence] = []
        self.outputs: list[Output] = []
        self.drafted_tokens = 0
        self.accepted_tokens = 0

    @property
    def awaits_compiler(self) -> bool:
        """Whether every sequence waits for its grammar, so that there is nothing to run."""
        phases = (sequence.phase for sequence in self.sequences.values())
        return bool(self.sequences) and all(phase is Phase.COMPILING for phase in phases)

    def open(self, requests: list[Request], now: float) -> None:
        """The requests are the prompts of one API request, and have the same grammar."""
        groups = [group for request in requests if (group := self._open(request, now))]
        groups = [group for group in groups if group.live]  # a later id may have collided
        if (source := requests[0].grammar) is None:
            for sequence in self._choices_of(groups):
                self._scheduler.admission.enqueue(sequence)
        elif groups:
            self._grammars.add(self._masks.open(source, groups))

    def _open(self, request: Request, now: float) -> SequenceGroup | None:
        ids = range(request.id, request.id + request.choices)
        limit = len(request.prompt) + max(request.max_tokens - 1, 0)
        fault = fault_in(request, self._capacity)
        if fault is None and not self._cache.could_hold(limit):
            fault = f"{limit} tokens do not fit in the device's cache"
        if any(id_ in self.sequences for id_ in ids):
            self.abort(list(ids))  # the outputs of the two could not be told apart
            fault = "its sequence ids are in use"
        if fault is not None:
            self.outputs += [Output(id_, finish="rejected", error=fault) for id_ in ids]
            return None

        tenant, stops = self._tenants.enter(request), frozenset(request.stop_tokens)
        group = SequenceGroup(request, tenant, now, self._steps, stops, live=request.choices)
        choices = [
            Sequence(id_, group, arrival, limit, request.prompt)
            for arrival, id_ in enumerate(ids, self._arrivals + 1)
        ]
        self._arrivals += len(choices)
        self.sequences.update(zip(ids, choices, strict=True))
        self._unstarted.update(choices)
        self._cache.add(choices)
        return group

    def _choices_of(self, groups: list[SequenceGroup]) -> list[Sequence]:
        """The sequences of these groups that have not ended."""
        return [
            sequence
            for group in groups
            for id_ in range(group.request.id, group.request.id + group.request.choices)
            if (sequence := self.sequences.get(id_)) and sequence.group is group
        ]

    def abort(self, ids: list[int]) -> None:
        ended = {id_ for id_ in ids if id_ in self.sequences}
        for id_ in sorted(ended):
            self._close(self.sequences[id_])
        if self.outputs:
            aborted = set(ids)
            self.outputs = [output for output in self.outputs if output.sequence not in aborted]

    def take_grammars(self) -> None:
        """Queues the requests whose grammars have compiled, and ends those whose have not."""
        while self._returning:
            if (sequence := self._returning.pop()).phase is Phase.COMPILING:
                self._scheduler.admission.enqueue(sequence)
        for grammar, result in self._grammars.take_verdicts():
            choices = self._choices_of(grammar.groups)
            if choices and not isinstance(result, BaseException):
                grammar.compiled = result
                self.outputs.append(Output(choices[0].id))
            for sequence in choices:
                if isinstance(result, ConstraintError):
                    self._fail(sequence, "rejected", str(result))
                elif isinstance(result, BaseException):
                    self._fail(sequence, "error", f"the grammar compiler failed: {result!r}")
                else:
                    self._scheduler.admission.enqueue(sequence)

    def masks(
        self, batch: ScheduledStep, read_drafts: Callable[[], dict[int, list[int]]]
    ) -> tuple[dict[int, Mask], list[int]]:
        """The arguments of `Runner.sample`. All earlier steps are committed by now."""
        masked = {
            index: sequence
            for index, sequence in enumerate(batch.sequences)
            if sequence not in self._plain
            and sequence.phase is Phase.DECODE
            and sequence.group.request.max_tokens
        }
        masks: dict[int, Mask] = {}
        last_draws: list[int] = []
        if not masked:
            return masks, last_draws
        drafts = read_drafts() if batch.drafted else {}
        jobs = {at: (sequence, drafts.get(sequence.row, [])) for at, sequence in masked.items()}
        ends = list(accumulate(batch.step.logit_rows))
        for index, found in zip(jobs, self._masks.make(list(jobs.values())), strict=True):
            sequence, draft = jobs[index]
            if found is None:  # it computes this position again later, as after a preemption
                self._scheduler.withdraw(sequence)
                self._withdrawn.append(sequence)
                continue
            if isinstance(found, ConstraintError):
                self._fail(sequence, "rejected", str(found))
                continue
            first = ends[index] - len(draft) - 1
            masks.update({row: mask for row, mask in enumerate(found, first) if mask is not None})
            if len(found) <= len(draft):
                batch.usable_rows[index] = len(found)
                last_draws.append(first + len(found) - 1)
        return masks, last_draws

    def commit(self, batch: ScheduledStep, result: StepResult) -> None:
        row_counts, tokens, outputs = batch.step.logit_rows, result.tokens, self.outputs
        self._steps += 1
        self.drafted_tokens += batch.drafted
        self._returning += self._withdrawn
        self._withdrawn.clear()
        first, decodes, plain = 0, batch.decodes, self._plain
        for index, sequence in enumerate(batch.sequences):
            logit_rows = row_counts[index]
            if (
                index < decodes
                and sequence in plain
                and logit_rows == 1
                and (token := tokens[first]) >= 0
                and token not in sequence.group.stops
                and (computed := sequence.computed + 1) < sequence.limit
            ):  # nearly every token comes this way
                sequence.tokens.append(token)
                sequence.computed = computed
                outputs.append(Output(sequence.id, [token]))
                if not computed % BLOCK_TOKENS:
                    self._cache.publish(sequence)
            elif sequence.phase in (Phase.DONE, Phase.COMPILING):
                pass
            elif index >= decodes:
                self._commit_chunk(sequence, batch, index, result, first)
            else:
                usable = batch.usable_rows.get(index, logit_rows)
                draft, before = result.drafts.get(sequence.row, [])[: usable - 1], sequence.computed
                self._emit(sequence, result, first, draft)
                if logit_rows > 1 and sequence.row >= 0:
                    self._scheduler.settle(sequence, logit_rows - 1, sequence.computed - before - 1)
            first += logit_rows

    def _commit_chunk(
        self, sequence: Sequence, batch: ScheduledStep, index: int, result: StepResult, first: int
    ) -> None:
        start, logit_rows = batch.step.starts[index], batch.step.logit_rows[index]
        end = start + batch.step.counts[index]
        group = sequence.group
        for row, position in enumerate(range(end - logit_rows, end), first):
            if group.needs_scores and position == len(group.prompt_scores):
                group.prompt_scores.append(result.scores[row])
        sequence.computed = end
        self._cache.publish(sequence)
        self._scheduler.admission.prefix_waits.advance(sequence, start)
        if end < len(sequence.tokens):
            return
        if group.request.max_tokens:
            sequence.computed -= 1  # the last position counts with the token that it yields
            self._emit(sequence, result, first + logit_rows - 1, [])
        else:
            first_output = self._start(sequence)
            self.outputs.append(Output(sequence.id, start=first_output, finish="length"))
            self._close(sequence)

    def _emit(self, sequence: Sequence, result: StepResult, first: int, draft: list[int]) -> None:
        """Takes the token of logit row `first`, and the next for as long as the draft was right."""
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
            self.accepted_tokens += 1

        scores = None
        if request.logprobs is not None:
            scores = [result.scores[row] for row in range(first, first + len(tokens))]
        start = self._start(sequence)
        self.outputs.append(Output(sequence.id, tokens, scores, start, finish, error))
        if sequence.computed // BLOCK_TOKENS > before // BLOCK_TOKENS:
            self._cache.publish(sequence)
        if finish:
            self._close(sequence)
        elif (
            request.logprobs is None
            and request.grammar is None
            and len(sequence.tokens) >= len(request.prompt) + request.min_tokens
        ):
            self._plain.add(sequence)

    def _finish_after(self, sequence: Sequence, token: int) -> Finish | None:
        if token in sequence.group.stops or self._masks.advance(sequence, token):
            return "stop"
        return "length" if sequence.computed == sequence.limit else None

    def _start(self, sequence: Sequence) -> Start | None:
        if sequence not in self._unstarted:
            return None
        self._unstarted.remove(sequence)
        group, admitted = sequence.group, sequence.admitted
        scores = PromptScores.of(group.prompt_scores) if group.request.score_prompt else None
        steps = self._steps - group.arrived_step
        return Start(admitted.cached_tokens, admitted.queued_seconds, scores, steps)

    def _fail(self, sequence: Sequence, finish: Finish, error: str) -> None:
        self.outputs.append(Output(sequence.id, finish=finish, error=error))
        self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        group = sequence.group
        group.live -= 1
        del self.sequences[sequence.id]
        self._unstarted.discard(sequence)
        self._plain.discard(sequence)
        self._scheduler.finish(sequence)
        self._cache.forget(sequence)
        if unused := self._masks.forget(sequence):
            self._grammars.release(unused)
        if not group.live:
            self._tenants.leave(group.tenant)
