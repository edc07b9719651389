"""The running sequences: those that have a row in the batch, and blocks in the KV cache."""

from collections import defaultdict
from collections.abc import Callable, Collection

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.proposer import Proposer
from appliance.engine.images.encoder_scheduler import EncoderScheduler
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.sequence import Sequence, Status
from appliance.engine.tenants import TenantState


class RunningSequences:
    """The dictionaries of sequences serve as ordered sets."""

    def __init__(
        self,
        capacity: Capacity,
        cache: KVCacheManager,
        proposer: Proposer | None,
        encoder: EncoderScheduler | None,
        clock: Callable[[], float],
    ) -> None:
        # Every running sequence must be able to have a token in every step.
        self.row_count = min(capacity.max_rows, capacity.max_step_tokens)
        self.free_rows = list(reversed(range(self.row_count)))
        self.prefilling: dict[Sequence, None] = {}
        self.decoding: dict[Sequence, None] = {}
        self._loading: dict[Sequence, float] = {}  # with the time at which each began to wait
        self._by_tenant: dict[TenantState, dict[Sequence, None]] = defaultdict(dict)
        self._cache = cache
        self._proposer = proposer
        self._encoder = encoder
        self._clock = clock

    def __len__(self) -> int:
        return self.row_count - len(self.free_rows)

    def of(self, tenant: TenantState) -> Collection[Sequence]:
        return self._by_tenant[tenant]

    def older_than(self, sequence: Sequence) -> list[Sequence]:
        """Returns the running sequences of its tenant that arrived before it."""
        others = self._by_tenant[sequence.group.tenant]
        return [other for other in others if other.arrival < sequence.arrival]

    def add(self, sequence: Sequence, cached_tokens: int) -> None:
        """Gives a row to a sequence that has just been given its blocks."""
        sequence.start(self.free_rows.pop(), cached_tokens)
        self._by_tenant[sequence.group.tenant][sequence] = None
        if self._encoder:
            self._encoder.add(sequence)
        if self._cache.is_loading(sequence):
            sequence.status, self._loading[sequence] = Status.LOADING, self._clock()
        else:
            sequence.status, self.prefilling[sequence] = Status.PREFILL, None

    def finish_loads(self) -> None:
        """Starts the prefill of each sequence whose blocks have all arrived from the host tier."""
        for sequence in list(self._loading):
            if not self._cache.is_loading(sequence):
                sequence.load_seconds += self._clock() - self._loading.pop(sequence)
                sequence.status, self.prefilling[sequence] = Status.PREFILL, None

    def finish_prefill(self, sequence: Sequence) -> None:
        del self.prefilling[sequence]
        sequence.status, self.decoding[sequence] = Status.DECODE, None

    def remove(self, sequence: Sequence, *, has_ended: bool) -> None:
        """Takes back a sequence's row and its blocks."""
        self._cache.release(sequence, has_ended=has_ended)
        self.free_rows.append(sequence.row)
        sequence.row = -1
        del self._by_tenant[sequence.group.tenant][sequence]
        for sequences in (self._loading, self.prefilling, self.decoding):
            sequences.pop(sequence, None)
        if self._proposer:
            self._proposer.forget(sequence)
        if self._encoder:
            self._encoder.forget(sequence)
