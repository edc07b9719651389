"""Proposes n-gram drafts for a step's decoding sequences, as far as they are likely to pay."""

from collections.abc import Iterator

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.cost import DraftCost
from appliance.engine.drafting.ngram_index import NgramIndex
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduler.scheduled_step import ScheduledStep
from appliance.engine.sequence import Sequence

LOOKUPS_A_STEP = 32  # in a larger batch, the sequences with no match take turns to look for one


class NgramProposer(Proposer):
    needs_tokens = True

    def __init__(self, capacity: Capacity, cache: KVCacheManager) -> None:
        super().__init__(capacity, cache)
        self._cost = DraftCost()
        self._indexes: dict[Sequence, NgramIndex] = {}
        self._rounds = 0

    def _drafts(self, batch: ScheduledStep) -> Iterator[tuple[int, list[int]]]:
        sequences = batch.sequences
        price = self._cost.price(len(sequences))
        if price >= 1:
            return
        stride = 1 + len(sequences) // LOOKUPS_A_STEP
        self._rounds += 1
        for index, sequence in enumerate(sequences):
            ngrams = self._indexes.get(sequence)
            if ngrams is None:
                ngrams = self._indexes[sequence] = NgramIndex()
            if (index + self._rounds) % stride and not ngrams.has_match:
                continue
            unknown = sequence.scheduled - len(sequence.tokens)
            draft = ngrams.draft(sequence.tokens, unknown, price)
            if draft and (request := sequence.group.request).images:
                placeholder = request.prompt[request.images[0].start]  # No model generates it.
                draft = draft[: draft.index(placeholder)] if placeholder in draft else draft
            if draft:
                yield index, draft

    def _observe(self, batch: ScheduledStep, seconds: float) -> None:
        if not batch.has_prefill:
            self._cost.observe(seconds, batch.decodes, batch.drafted)

    def _learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Each sequence's index learns from its tokens, drafted or not."""

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)
