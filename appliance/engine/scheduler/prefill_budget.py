"""Sizes prefill chunks so that a step takes a target time, by timing the earlier steps."""

from math import sqrt

from appliance.capacity.devices import PrefillCosts
from appliance.spec.kv_cache import BLOCK_TOKENS

SHARED_SECONDS = 0.15  # the target for a step that gives some sequence a token
ALONE_SECONDS = 0.5  # the target for other steps, which new requests and aborts have to wait for


class PrefillBudget:
    """The unit of work is one prompt token at position 0. Later tokens cost more, for attention."""

    def __init__(self, costs: PrefillCosts) -> None:
        self._decode_work = costs.decode_work
        self._doubling = costs.doubling_position
        self._seconds = costs.first_token_seconds  # for one unit of work

    def chunk_work(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self._doubling)

    def chunk_within(self, start: int, work: float) -> int:
        """Returns how many tokens from `start` on take that much work. It inverts `chunk_work`."""
        offset = self._doubling + start
        return int(sqrt(offset * offset + 2 * self._doubling * max(work, 0)) - offset)

    def allowance(self, seconds: float, decodes: int) -> float:
        """Returns the prefill work that fits in a step of that length beside its decodes."""
        return seconds / self._seconds - decodes * self._decode_work

    @staticmethod
    def least_tokens(decodes: int) -> int:
        """Prefill gets this much even if the step then overruns, since less is mostly overhead."""
        return max(BLOCK_TOKENS, decodes // 2)

    def observe(self, seconds: float, work: float, decodes: int) -> None:
        """Learns from a step that had prefill in it."""
        work += decodes * self._decode_work
        measured = max(seconds / work, 1e-9)
        # A step's fixed costs make a small one look slow, which says nothing about a full one.
        small = max(seconds, work * self._seconds) < SHARED_SECONDS / 2
        if measured < self._seconds / 2:
            self._seconds = measured
        elif measured < self._seconds or not small:
            self._seconds += (measured - self._seconds) / 2
