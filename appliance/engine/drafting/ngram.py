"""Proposes n-gram drafts (prompt lookup): what followed a sequence's last tokens earlier in it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from operator import neg

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.controller import DraftController, DraftOption
from appliance.engine.drafting.ngram_index import DRAFT_LENGTHS, NgramDraft, NgramIndex
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.sequence import Sequence

LOOKUPS_A_STEP = 32  # In a larger batch, the sequences without a match take turns to look for one.
GAIN_TO_BEGIN = 1.02
# Each option for the controller cuts every draft where its probability falls to one of these.
THRESHOLDS = (0.9, 0.75, 0.6, 0.45, 0.33, 0.22, 0.13, 0.06)


class NgramProposer(Proposer):
    needs_tokens = True

    def __init__(self, capacity: Capacity, cache: KVCacheManager) -> None:
        super().__init__(capacity, cache, DraftController(0, GAIN_TO_BEGIN))
        self._indexes: dict[Sequence, NgramIndex] = defaultdict(NgramIndex)
        self._rounds = 0

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def _drafts(self, batch: ScheduledStep, room: int) -> Iterator[tuple[int, list[int]]]:
        drafts = dict(self._look_up(batch.sequences))
        options: dict[DraftOption, list[int]] = {}
        for threshold in THRESHOLDS if drafts else ():
            lengths = [_length_above(draft, threshold) for draft in drafts.values()]
            if drafted := sum(lengths):
                pairs = zip(drafts.values(), lengths, strict=True)
                accepted = sum(sum(draft.probabilities[:length]) for draft, length in pairs)
                kept = min(room / drafted, 1)  # The step has no room for the rest.
                options[DraftOption(kept * drafted / batch.decodes, kept * accepted)] = lengths
                if drafted >= room:
                    break
        if chosen := self._controller.choose(batch.decodes, list(options)):
            lengths = list(options.values())[chosen - 1]
            for (index, draft), length in zip(drafts.items(), lengths, strict=True):
                if length:
                    yield index, draft.tokens[:length]

    def _look_up(self, sequences: list[Sequence]) -> Iterator[tuple[int, NgramDraft]]:
        stride = 1 + len(sequences) // LOOKUPS_A_STEP
        self._rounds += 1
        for index, sequence in enumerate(sequences):
            ngrams = self._indexes[sequence]
            if (index + self._rounds) % stride and not ngrams.has_match:
                continue
            in_flight, request = sequence.scheduled - len(sequence.tokens), sequence.group.request
            if draft := ngrams.draft(sequence.tokens, in_flight, THRESHOLDS[-1]):
                # No model generates the token that fills an image's positions.
                placeholder = request.prompt[request.images[0].start] if request.images else -1
                if placeholder in draft.tokens:
                    del draft.probabilities[draft.tokens.index(placeholder) :]
                yield index, draft


def _length_above(draft: NgramDraft, threshold: float) -> int:
    likely = bisect_left(draft.probabilities, -threshold, key=neg)
    return DRAFT_LENGTHS[bisect_right(DRAFT_LENGTHS, likely) - 1]
