"""Continuous batching: fills each step with decodes first, and then prefill chunks or drafts."""

from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.images.encoder_scheduler import EncoderScheduler
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.prefill_budget import ALONE_SECONDS, SHARED_SECONDS, PrefillBudget
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.scheduler.admission import Admission
from appliance.engine.scheduler.preemption import Resource
from appliance.engine.scheduler.prefill_queue import PrefillQueue
from appliance.engine.scheduler.running import RunningSequences
from appliance.engine.sequence import Sequence, Status
from appliance.engine.step import NewSequence, Step
from appliance.engine.tenants import Tenants
from appliance.spec.kv_cache import BLOCK_TOKENS


class Scheduler:
    """For each step, call `admit` and `schedule`, and `end_step` once it has been committed."""

    def __init__(
        self,
        cache: KVCacheManager,
        tenants: Tenants,
        capacity: Capacity,
        budget: PrefillBudget,
        proposer: Proposer | None,
        clock: Callable[[], float],
    ) -> None:
        self.encoder = EncoderScheduler(capacity.images) if capacity.images else None
        self.running = RunningSequences(capacity, cache, proposer, self.encoder, clock)
        self.admission = Admission(cache, tenants, self.running, clock)
        self._cache = cache
        self._capacity = capacity
        self._budget = budget
        self._proposer = proposer
        self._prefill_queue = PrefillQueue(
            tenants, self.running, self.admission.prefix_waits, capacity.max_step_tokens
        )
        self._out_of_blocks: list[Sequence] = []  # The last step had no block for their next token.

    def admit(self, *, may_preempt: bool) -> bool:
        """Makes room for the running sequences, and then admits waiting ones.

        No sequence may be preempted while a step is in flight. If one has to be, this returns
        False, and the caller commits that step and calls again.
        """
        if self._out_of_blocks:
            if not may_preempt:
                return False
            self._make_room()
        return not self.admission.waiting or self.admission.admit(may_preempt=may_preempt)

    def schedule(
        self, paused: Collection[Sequence], in_flight: ScheduledStep | None
    ) -> ScheduledStep | None:
        """Returns the next step, if there is work. The `paused` sequences do not decode in it."""
        prompts: Collection[Sequence] = self.running.prefilling
        if encoder := self.encoder:
            encoder.ask_for_pixels()
            prompts = list(filterfalse(encoder.is_blocked, prompts))
        if prompts:
            paused = self._prefill_queue.paused_decodes(prompts).union(paused)
        decoding = self.running.decoding
        batch = self._decode(filterfalse(paused.__contains__, decoding) if paused else decoding)
        if self._proposer and batch.decodes:
            self._proposer.propose(batch, in_flight, may_draft=not (prompts or self._out_of_blocks))
        if prompts:
            self._prefill(batch, prompts)
        self._cache.finish_step(batch.sequences, batch.step)
        return batch if batch.sequences or batch.step.encodings else None

    def end_step(self, batch: ScheduledStep, seconds: float) -> None:
        """Learns from a committed step, and queues the sequences that were waiting for it."""
        if batch.has_prefill:
            self._budget.observe(seconds, batch)
        if self._proposer:
            self._proposer.end_step(batch, seconds)
        for index in range(batch.decodes, len(batch.sequences)):
            if (sequence := batch.sequences[index]).row >= 0:
                self.admission.prefix_waits.advance(sequence, batch.step.starts[index])
        for sequence in batch.withdrawn:
            if sequence.status is Status.WITHDRAWN:
                self.admission.enqueue(sequence)

    def _decode(self, decoding: Iterable[Sequence]) -> ScheduledStep:
        """Begins a step with one token for each of these sequences that has a block for it."""
        sequences = [
            sequence
            for sequence in decoding
            if (start := sequence.scheduled) != sequence.mapped
            or (start != sequence.limit and self._allocate(sequence, start + 1) != start)
        ]
        rows = [sequence.row for sequence in sequences]
        starts = [sequence.scheduled for sequence in sequences]
        for sequence in sequences:
            sequence.scheduled += 1
        step = Step(rows, starts, counts=[1] * len(rows), logit_rows=[1] * len(rows))
        return ScheduledStep(step, sequences, decodes=len(rows))

    def _allocate(self, sequence: Sequence, end: int) -> int:
        """Finds blocks for the positions before `end`, and returns the position that it reached."""
        end = self._cache.grow(sequence, end)
        if end > sequence.scheduled:
            sequence.mapped = self._cache.map(sequence, end)
        elif self._cache.is_exhausted(sequence):
            self._out_of_blocks.append(sequence)
        return end

    def _prefill(self, batch: ScheduledStep, prompts: Collection[Sequence]) -> None:
        """Adds encoder slices and chunks for as long as there are tokens, logit rows and time."""
        budget, decodes = self._budget, batch.decodes
        tokens = self._capacity.max_step_tokens - decodes
        logit_rows = self._capacity.max_logit_rows - decodes
        guaranteed = float(budget.least_tokens(decodes))  # tokens, even if the step then overruns
        spent, gives_tokens = 0.0, bool(decodes)
        for sequence in self._prefill_queue.order(prompts):
            start, before = sequence.scheduled, spent
            allowance = budget.allowance(SHARED_SECONDS if gives_tokens else ALONE_SECONDS, decodes)
            left = allowance - spent
            most = min(tokens, max(budget.chunk_within(start, left), int(guaranteed)))
            if most <= 0 or logit_rows <= 0:
                break
            if work := self._encode(batch, sequence, start + most, max(left, guaranteed)):
                spent, guaranteed = spent + work, guaranteed - work
                most = min(tokens, max(budget.chunk_within(start, left - work), int(guaranteed)))
            # A tile that cannot be split may overrun the time, if it is the step's first prefill.
            if not spent:
                most = min(tokens, max(most, sequence.least_end - start))
            count, taken = self._add_chunk(batch, sequence, most, logit_rows)
            tokens, guaranteed, logit_rows = tokens - count, guaranteed - count, logit_rows - taken
            work = budget.chunk_work(start, count)
            batch.prefill_work, spent = batch.prefill_work + work, spent + work
            self._prefill_queue.charge(sequence.group.tenant, spent - before)
            gives_tokens = gives_tokens or sequence.status is Status.DECODE
        if self.encoder:
            for sequence in batch.sequences[decodes:]:
                self.encoder.add_reads(sequence, batch.step)

    def _encode(self, batch: ScheduledStep, sequence: Sequence, end: int, work: float) -> float:
        """Spends up to that much prefill work on the tiles before `end`, and returns how much."""
        if self.encoder is None:
            return 0
        scale = self._budget.encoder_scale
        done = self.encoder.encode(sequence, batch.step, end, work / scale)
        batch.encoder_work += done
        return done * scale

    def _add_chunk(
        self, batch: ScheduledStep, sequence: Sequence, most: int, logit_rows: int
    ) -> tuple[int, int]:
        """Adds at most that many tokens and logit rows, and returns how many of each it added."""
        step, group = batch.step, sequence.group
        start, length = sequence.scheduled, len(sequence.tokens)
        first_logit = max(start, len(group.prompt_scores)) if group.needs_scores else length - 1
        encoded = self.encoder.encoded_until(sequence) if self.encoder else length
        end = group.last_chunk_end(min(start + most, encoded, first_logit + logit_rows))
        if end < length and end - start >= 2 * BLOCK_TOKENS:
            aligned = end - end % BLOCK_TOKENS  # Only whole blocks are shared or checkpointed.
            end = aligned if group.last_chunk_end(aligned) == aligned else end
        if end <= start:
            return 0, 0
        is_new = not sequence.mapped
        end = self._allocate(sequence, self._cache.chunk_end(sequence, start, end))
        if end == start:
            return 0, 0

        if is_new:
            step.new_sequences.append(_new_sequence(sequence))
        count, taken = end - start, max(end - first_logit, 0)
        batch.sequences.append(sequence)
        step.rows.append(sequence.row)
        step.starts.append(start)
        step.counts.append(count)
        step.logit_rows.append(taken)
        sequence.scheduled = end
        if end == length:
            self.running.finish_prefill(sequence)
        return count, taken

    def _make_room(self) -> None:
        """Preempts until each sequence that ran out of blocks has room to go on."""
        admission = self.admission
        for sequence in sorted(self._out_of_blocks, key=lambda sequence: sequence.admission_order):
            while sequence.row >= 0 and self._cache.is_exhausted(sequence):
                admission.preempt(admission.policy.victim(Resource.PAGES) or sequence)
            if sequence.row >= 0:
                self._cache.grow(sequence, sequence.least_end)
        self._out_of_blocks = []


def _new_sequence(sequence: Sequence) -> NewSequence:
    request = sequence.group.request
    logprobs = (request.logprobs or 0) if request.score_prompt else request.logprobs
    choice = sequence.id - request.id
    return NewSequence(
        sequence.row,
        sequence.tokens,
        len(request.prompt),
        request.sampling,
        choice,
        logprobs,
        request.images,
    )
