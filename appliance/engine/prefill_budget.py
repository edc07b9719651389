"""Sizes prefill chunks so that a step takes a target time, by timing the earlier steps."""

from math import sqrt

from appliance.capacity.devices import PrefillCosts
from appliance.engine.scheduled_step import ScheduledStep
from appliance.spec.kv_cache import BLOCK_TOKENS

SHARED_SECONDS = 0.15  # the target for a step that gives some sequence a token
ALONE_SECONDS = 0.5  # the target for other steps, which new requests and aborts have to wait for


class PrefillBudget:
    """The unit of work is one prompt token at position 0. Later tokens cost more, for attention."""

    def __init__(self, costs: PrefillCosts) -> None:
        self._decode_work = costs.decode_work
        self._doubling = costs.doubling_position
        self._seconds = costs.first_token_seconds  # for one unit of work
        self._encoder_seconds: float | None = None  # for one unit of the image encoder's work

    @property
    def encoder_scale(self) -> float:
        """The prefill work that takes as long as one unit of the encoder's work."""
        return (self._encoder_seconds or self._seconds) / self._seconds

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

    def observe(self, seconds: float, batch: ScheduledStep) -> None:
        """Learns from a step with prefill: the encoder's pace if that had most of the work."""
        work = batch.prefill_work + batch.decodes * self._decode_work
        encoder_work = batch.encoder_work * self.encoder_scale
        if encoder_work <= work:
            self._seconds = _next_pace(self._seconds, seconds, work + encoder_work)
            return
        pace = self._encoder_seconds or self._seconds
        measured = _next_pace(pace, seconds - work * self._seconds, batch.encoder_work)
        # The encoder cannot stop just anywhere, so a short slice may have done next to nothing.
        self._encoder_seconds = max(measured, pace / 2)


def _next_pace(pace: float, seconds: float, work: float) -> float:
    """Returns a new estimate of the seconds for one unit of work."""
    measured = max(seconds / work, 1e-9)
    if measured < pace / 2:
        return measured
    # A step's fixed costs make a small one look slow, which says nothing about a full one.
    is_small = max(seconds, work * pace) < SHARED_SECONDS / 2
    return pace if is_small and measured >= pace else pace + (measured - pace) / 2
