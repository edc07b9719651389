"""Decides how many tokens the runner's draft model or head drafts. The runner draws the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.controller import DraftController, DraftOption
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.prefill_budget import SHARED_SECONDS, PrefillBudget
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.sequence import Sequence
from appliance.engine.step import UNDRAWN, DraftModel, Step
from appliance.spec.kv_cache import BLOCK_TOKENS

MAX_DEPTH = 7
# With a smaller margin, noise would switch drafts on and off, and a separate draft model would have
# to catch up each time for nothing.
GAIN_TO_BEGIN = 1.25
PRIOR_RATE = 0.7
PRIOR_TOKENS = 24  # The prior rate has the weight of so many drafted tokens.
# At each step the counts decay by these factors, so a sequence tries again after a bad stretch.
OWN_DECAY, SHARED_DECAY = 0.99, 0.998


@dataclass(slots=True)
class _AcceptanceRate:
    """Estimates the probability that a drafted token is accepted if those before it were."""

    tried: float = 0.0
    accepted: float = 0.0

    def add(self, drafted: int, accepted: int) -> None:
        self.tried += min(accepted + 1, drafted)
        self.accepted += accepted

    def decayed(self, prior: float, decay: float) -> float:
        self.tried, self.accepted = self.tried * decay, self.accepted * decay
        return (self.accepted + PRIOR_TOKENS * prior) / (self.tried + PRIOR_TOKENS)


@dataclass(slots=True)
class _DraftState:
    length: int  # how many positions a separate draft model has computed
    marked: int  # the position up to which the blocks are marked as having its KV
    rate: _AcceptanceRate = field(default_factory=_AcceptanceRate)


class DraftModelProposer(Proposer):
    """All sequences of a step get drafts of one length, whose tokens are left `UNDRAWN`.

    A head (MTP, EAGLE-3, a Gemma assistant) is always ready to draft. A separate draft model
    `lags`: it computes nothing until drafts are worthwhile, and then catches up on the sequence.
    Its KV lies in the target model's blocks, so it is cached and offloaded with them.
    """

    needs_tokens = False

    def __init__(
        self, model: DraftModel, capacity: Capacity, cache: KVCacheManager, budget: PrefillBudget
    ) -> None:
        super().__init__(capacity, cache, DraftController(model.cost, GAIN_TO_BEGIN))
        self._model = model
        self._budget = budget
        self._rate = _AcceptanceRate()  # over all sequences; it is the prior for each one's own
        self._states: dict[Sequence, _DraftState] = {}

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def _drafts(self, batch: ScheduledStep, room: int) -> Iterator[tuple[int, list[int]]]:
        if room < batch.decodes:
            return
        states = [self._state(sequence) for sequence in batch.sequences]
        shared = self._rate.decayed(PRIOR_RATE, SHARED_DECAY)
        rates = [state.rate.decayed(shared, OWN_DECAY) for state in states]
        options, accepted = [], 0.0
        for depth in range(1, min(room // batch.decodes, MAX_DEPTH) + 1):
            accepted += sum(rate**depth for rate in rates)
            options.append(DraftOption(depth, accepted))
        if depth := self._controller.choose(batch.decodes, options):
            ready = self._catch_up(batch.step, states) if self._model.lags else range(len(states))
            yield from ((index, [UNDRAWN] * depth) for index in ready)

    def _depth_of(self, batch: ScheduledStep) -> float | None:
        """The longest draft sets the number of passes. A step with many cut drafts is not timed."""
        depth = max(batch.step.counts) - 1
        is_typical = not batch.step.catch_up and 8 * batch.drafted >= 7 * depth * batch.decodes
        return depth if is_typical else None

    def _learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        state = self._states[sequence]
        state.rate.add(drafted, accepted)
        self._rate.add(drafted, accepted)
        if self._model.lags:
            state.length = sequence.computed - 1
            blocks = self._cache.full_attention_blocks(sequence)
            for block in blocks[state.marked // BLOCK_TOKENS : state.length // BLOCK_TOKENS]:
                block.has_draft_kv = True
            state.marked = state.length

    def _state(self, sequence: Sequence) -> _DraftState:
        state = self._states.get(sequence)
        if state is None:
            blocks = self._cache.full_attention_blocks(sequence) if self._model.lags else []
            cached = BLOCK_TOKENS * len(list(takewhile(lambda block: block.has_draft_kv, blocks)))
            state = self._states[sequence] = _DraftState(cached, cached)
        return state

    def _catch_up(self, step: Step, states: list[_DraftState]) -> Iterator[int]:
        """Gives the draft model a prefill chunk's time, and yields the indices that can draft."""
        budget, tokens = self._budget, self._capacity.max_step_tokens
        work = max(budget.allowance(SHARED_SECONDS, 0), budget.least_tokens(0)) / self._model.cost
        unsettled = set(step.unsettled)  # These drafted in the last step, so they are not behind.
        for index, state in enumerate(states):
            row = step.rows[index]
            behind = 0 if row in unsettled else step.starts[index] - 1 - state.length
            count = min(behind, tokens, budget.chunk_within(state.length, work))
            if count > 0:
                step.catch_up.append((row, state.length, count))
                tokens, work = tokens - count, work - budget.chunk_work(state.length, count)
                state.length += count
            if count >= behind:
                yield index
