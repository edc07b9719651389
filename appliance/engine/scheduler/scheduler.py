"""Continuous batching: fills each step with decodes first, then prefill chunks or drafts."""

from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse

from appliance.engine.drafting.lookup import LookupProposer
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.drafting.trained import TrainedProposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduler.admission import Admission
from appliance.engine.scheduler.preemption import Resource
from appliance.engine.scheduler.prefill_budget import ALONE_SECONDS, SHARED_SECONDS, PrefillBudget
from appliance.engine.scheduler.prefill_queue import PrefillQueue
from appliance.engine.scheduler.scheduled_step import ScheduledStep
from appliance.engine.sequence import Phase, Sequence
from appliance.engine.step import NewSequence, Runner, Step
from appliance.engine.tenants import Tenants
from appliance.spec.kv_cache import BLOCK_TOKENS


class Scheduler:
    """`commit` waits for the step in flight, if there is one, and takes in its result."""

    def __init__(
        self,
        cache: KVCacheManager,
        tenants: Tenants,
        runner: Runner,
        clock: Callable[[], float],
        commit: Callable[[], None],
        *,
        speculate: bool,
    ) -> None:
        capacity = runner.capacity
        self.admission = Admission(cache, tenants, capacity, clock, self._preempt)
        self._cache = cache
        self._capacity = capacity
        self._commit = commit
        self._budget = PrefillBudget(runner.properties.prefill_costs)
        self._prefill_queue = PrefillQueue(
            tenants, self.admission.prefix_waits, capacity.max_step_tokens
        )
        self.proposer: Proposer | None = None
        if speculate and runner.draft_model:
            self.proposer = TrainedProposer(runner.draft_model, capacity, cache, self._budget)
        elif speculate:
            self.proposer = LookupProposer()
        self._unsettled: set[Sequence] = set()  # they have drafts in the step in flight
        # The running sequences by phase. The dictionaries serve as ordered sets.
        self._loading: dict[Sequence, None] = {}
        self._prefilling: dict[Sequence, None] = {}
        self._decoding: dict[Sequence, None] = {}
        self._short: list[Sequence] = []  # the last step left them out for want of a block
        self.preemptions = 0

    def schedule(self, resting: Collection[Sequence] = ()) -> ScheduledStep | None:
        """The next step, if any sequence can run. Those in `resting` keep their rows, and wait."""
        if self._short:
            self._make_room()
        if self.admission.waiting:
            for sequence in self.admission.admit():
                is_loading = sequence.phase is Phase.LOADING
                (self._loading if is_loading else self._prefilling)[sequence] = None
        decoding = filterfalse(resting.__contains__, self._decoding) if resting else self._decoding
        if self._prefilling:
            paused = self._prefill_queue.paused_decodes(self._prefilling, len(self._decoding))
            batch = self._decode(filterfalse(paused.__contains__, decoding))
            self._prefill(batch)
        else:
            batch = self._decode(decoding)
            if self.proposer and batch.decodes and not self._short:
                self._add_drafts(batch, self.proposer.propose(batch))
        self._cache.complete(batch.sequences, batch.step)
        return batch if batch.sequences else None

    def observe(self, batch: ScheduledStep, seconds: float) -> None:
        """Learns from the time that a step took."""
        if batch.work:
            self._budget.observe(seconds, batch.work, batch.decodes)
        if self.proposer:
            self.proposer.observe(batch, seconds)

    def resume(self, finished_transfers: list[int]) -> None:
        """Lets the sequences whose blocks have all arrived from the host go on."""
        for sequence in list(self._loading):
            if not self._cache.is_loading(sequence):
                del self._loading[sequence]
                self._prefilling[sequence] = None
                sequence.phase = Phase.PREFILL

    def launched(self, batch: ScheduledStep) -> None:
        """The step has been sampled, and is now the one in flight."""
        if batch.drafted:
            self._unsettled = {s for s in batch.sequences if s.row in batch.step.drafts}

    def settle(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Takes back a committed step's rejected drafts, from under any step that came after it."""
        assert self.proposer is not None
        self._unsettled.remove(sequence)
        if accepted < drafted:
            sequence.scheduled -= drafted - accepted
            self._cache.drop_unreached_checkpoints(sequence)
        self.proposer.judged(sequence, drafted, accepted)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence in any phase. A step in flight may still compute it, to no effect."""
        self._remove(sequence, has_ended=True)
        sequence.phase = Phase.DONE
        self.admission.policy.forget(sequence)
        self.admission.prefix_waits.forget(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Takes back the row of a sequence whose mask must wait. Its step in flight has no effect.

        The caller enqueues it again once that step is committed.
        """
        self._remove(sequence, has_ended=False)
        sequence.phase = Phase.COMPILING
        self.preemptions += 1

    def _remove(self, sequence: Sequence, *, has_ended: bool) -> None:
        self.admission.remove(sequence, has_ended=has_ended)
        for phase in (self._loading, self._prefilling, self._decoding):
            phase.pop(sequence, None)
        if self.proposer:
            self.proposer.forget(sequence)
            self._unsettled.discard(sequence)

    def _decode(self, decoding: Iterable[Sequence]) -> ScheduledStep:
        sequences = [
            sequence
            for sequence in decoding
            if (start := sequence.scheduled) != sequence.mapped
            or (start != sequence.limit and self._extend(sequence, start + 1) != start)
        ]
        rows = [sequence.row for sequence in sequences]
        starts = [sequence.scheduled for sequence in sequences]
        for sequence in sequences:
            sequence.scheduled += 1
        step = Step(rows, starts, [1] * len(rows), [1] * len(rows), [], [], {}, [], [], [], [])
        if self._unsettled:
            for index, sequence in enumerate(sequences):
                if sequence in self._unsettled:
                    starts[index] = sequence.computed
                    step.unsettled.append(sequence.row)
        return ScheduledStep(step, sequences, len(rows))

    def _extend(self, sequence: Sequence, end: int) -> int:
        """Finds blocks for the positions before `end`, and returns how far it got."""
        end = self._cache.grow(sequence, end)
        if end > sequence.scheduled:
            sequence.mapped = self._cache.map(sequence, end)
        elif self._cache.is_exhausted(sequence):
            self._short.append(sequence)
        return end

    def _prefill(self, batch: ScheduledStep) -> None:
        """Adds prefill chunks for as long as there are tokens, logit rows and time."""
        decodes = batch.decodes
        tokens = self._capacity.max_step_tokens - decodes
        logit_rows = self._capacity.max_logit_rows - decodes
        owed = self._budget.least_tokens(decodes)
        awaited = bool(decodes)
        for sequence in self._prefill_queue.order(self._prefilling):
            seconds = SHARED_SECONDS if awaited else ALONE_SECONDS
            work = self._budget.allowance(seconds, decodes) - batch.work
            most = min(tokens, max(self._budget.chunk_within(sequence.scheduled, work), owed))
            if most <= 0 or logit_rows <= 0:
                break
            count, taken = self._add_chunk(batch, sequence, most, logit_rows)
            tokens, owed, logit_rows = tokens - count, owed - count, logit_rows - taken
            awaited = awaited or sequence.phase is Phase.DECODE

    def _add_chunk(
        self, batch: ScheduledStep, sequence: Sequence, most: int, logit_rows: int
    ) -> tuple[int, int]:
        """Adds at most that many tokens and logit rows, and returns how many of each."""
        step, group = batch.step, sequence.group
        start, length = sequence.scheduled, len(sequence.tokens)
        first_logit = max(start, len(group.prompt_scores)) if group.needs_scores else length - 1
        end = min(start + most, length, first_logit + logit_rows)
        if end < length and end - start >= 2 * BLOCK_TOKENS:
            end -= end % BLOCK_TOKENS  # whole blocks can be shared, and can have a checkpoint
        is_new = not sequence.mapped
        end = self._extend(sequence, self._cache.chunk_end(sequence, start, end))
        if end == start:
            return 0, 0

        if is_new:
            step.new_sequences.append(_new_sequence(sequence))
        count, taken = end - start, max(end - first_logit, 0)
        batch.sequences.append(sequence)
        work = self._budget.chunk_work(start, count)
        batch.work += work
        self._prefill_queue.charge(group.tenant, work)
        step.rows.append(sequence.row)
        step.starts.append(start)
        step.counts.append(count)
        step.logit_rows.append(taken)
        sequence.scheduled = end
        if end == length:
            del self._prefilling[sequence]
            self._decoding[sequence] = None
            sequence.phase = Phase.DECODE
        return count, taken

    def _add_drafts(self, batch: ScheduledStep, drafts: Iterable[tuple[int, list[int]]]) -> None:
        """Adds as much of each draft as there are tokens, logit rows and blocks for."""
        step = batch.step
        spare = self._capacity.max_drafted_tokens - batch.decodes
        for index, draft in drafts:
            sequence = batch.sequences[index]
            start = sequence.scheduled
            end = min(start + len(draft), start + spare - batch.drafted, sequence.limit)
            end = self._cache.grow(sequence, self._cache.draft_end(sequence, start, end))
            if end > start:
                sequence.mapped = self._cache.map(sequence, end)
                step.drafts[sequence.row] = draft[: end - start]
                step.counts[index] = step.logit_rows[index] = 1 + end - start
                batch.drafted += end - start
                sequence.scheduled = end

    def _make_room(self) -> None:
        """Preempts until there is room for the next token of each sequence that was short."""
        self._commit()
        for sequence in sorted(self._short, key=lambda sequence: sequence.admitted.order):
            while sequence.row >= 0 and self._cache.is_exhausted(sequence):
                self._preempt(self.admission.policy.victim(Resource.PAGES) or sequence)
            if sequence.row >= 0:
                self._cache.grow(sequence, sequence.scheduled + 1)
        self._short = []

    def _preempt(self, victim: Sequence) -> None:
        self._commit()  # a preempted sequence has no step in flight
        if victim.phase is Phase.DONE:
            return
        self.admission.policy.note_preempted(victim)
        self._remove(victim, has_ended=False)
        self.admission.enqueue(victim)
        self.preemptions += 1


def _new_sequence(sequence: Sequence) -> NewSequence:
    request = sequence.group.request
    logprobs = (request.logprobs or 0) if request.score_prompt else request.logprobs
    choice = sequence.id - request.id
    return NewSequence(
        sequence.row, sequence.tokens, len(request.prompt), request.sampling, choice, logprobs
    )
