"""Proposes how much the runner's draft model or head should draft. The runner draws the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.depth import DraftDepth
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduler.prefill_budget import SHARED_SECONDS, PrefillBudget
from appliance.engine.scheduler.scheduled_step import ScheduledStep
from appliance.engine.sequence import Sequence
from appliance.engine.step import UNDRAWN, DraftModel, Step
from appliance.spec.kv_cache import BLOCK_TOKENS

FIRST_ODDS = 0.7
PRIOR_DRAFTS = 24  # what was expected counts as so many drafts
OWN_MEMORY = 0.99  # of its own record, at each step: so it tries again after a bad spell
SHARED_MEMORY = 0.998  # the same, for the record of all sequences


@dataclass(slots=True)
class _AcceptanceRate:
    tried: float = 0.0  # drafts that came first, or after an accepted one
    accepted: float = 0.0

    def add(self, drafted: int, accepted: int) -> None:
        self.tried += min(accepted + 1, drafted)
        self.accepted += accepted

    def odds(self, prior: float, memory: float) -> float:
        """Asked once a step."""
        self.tried, self.accepted = self.tried * memory, self.accepted * memory
        return (self.accepted + PRIOR_DRAFTS * prior) / (self.tried + PRIOR_DRAFTS)


@dataclass(slots=True)
class _Record:
    ready: int  # the positions that a draft model which lags has computed
    noted: int  # those that the cache knows of
    tally: _AcceptanceRate


class DraftModelProposer(Proposer):
    """All sequences of a step get the same number of drafts."""

    needs_tokens = False

    def __init__(
        self, model: DraftModel, capacity: Capacity, cache: KVCacheManager, budget: PrefillBudget
    ) -> None:
        super().__init__(capacity, cache)
        self._model, self._budget = model, budget
        self._depth = DraftDepth(model.cost)
        self._tally = _AcceptanceRate()
        self._records: dict[Sequence, _Record] = {}

    def _drafts(self, batch: ScheduledStep) -> Iterator[tuple[int, list[int]]]:
        most = self._capacity.max_drafted_tokens // batch.decodes - 1
        if most < 1:
            return
        records = [self._record(sequence) for sequence in batch.sequences]
        shared = self._tally.odds(FIRST_ODDS, SHARED_MEMORY)
        depth = self._depth.choose([each.tally.odds(shared, OWN_MEMORY) for each in records], most)
        if not depth:
            return
        ready = self._catch_up(batch.step, records) if self._model.lags else range(batch.decodes)
        for index in ready:
            yield index, [UNDRAWN] * depth

    def _observe(self, batch: ScheduledStep, seconds: float) -> None:
        if batch.encoder_work:
            return
        self._depth.observe_tokens(seconds, sum(batch.step.counts))
        if batch.prefill_work or batch.step.catch_up:
            return
        depth = max(batch.step.counts) - 1
        if 8 * batch.drafted >= 7 * depth * batch.decodes:  # else too many drafts were cut
            self._depth.observe(seconds, batch.decodes, depth)

    def _learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records[sequence]
        record.tally.add(drafted, accepted)
        self._tally.add(drafted, accepted)
        if self._model.lags:
            record.ready = sequence.computed - 1
            blocks = self._cache.full_attention_blocks(sequence)
            for block in blocks[record.noted // BLOCK_TOKENS : record.ready // BLOCK_TOKENS]:
                block.has_draft_kv = True
            record.noted = record.ready

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    def _record(self, sequence: Sequence) -> _Record:
        record = self._records.get(sequence)
        if record is None:
            blocks = self._cache.full_attention_blocks(sequence) if self._model.lags else []
            ready = BLOCK_TOKENS * len(list(takewhile(lambda block: block.has_draft_kv, blocks)))
            record = self._records[sequence] = _Record(ready, ready, _AcceptanceRate())
        return record

    def _catch_up(self, step: Step, records: list[_Record]) -> Iterator[int]:
        """Adds what takes as long as a prefill chunk may. Yields those that can then draft."""
        budget, tokens = self._budget, self._capacity.max_step_tokens
        work = max(budget.allowance(SHARED_SECONDS, 0), budget.least_tokens(0)) / self._model.cost
        unsettled = set(step.unsettled)  # these have just drafted, and so do not lag
        for index, record in enumerate(records):
            row = step.rows[index]
            behind = 0 if row in unsettled else step.starts[index] - 1 - record.ready
            count = min(behind, tokens, budget.chunk_within(record.ready, work))
            if count > 0:
                step.catch_up.append((row, record.ready, count))
                tokens, work = tokens - count, work - budget.chunk_work(record.ready, count)
                record.ready += count
            if count >= behind:
                yield index
