"""The scheduler's one interface to speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from appliance.capacity.pools import Capacity
from appliance.engine.drafting.controller import DraftController
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.sequence import Sequence


class Proposer(ABC):
    """Adds drafts to steps, and takes the rejected tokens back once a step has been committed.

    A sequence's `scheduled` advances as if all of its draft were accepted. The runner samples at
    every drafted position, and a drafted token is accepted if it equals the sample. So the output
    is the same as without drafts.

    Nothing has to be rolled back on the device. The KV of a rejected token is overwritten by the
    next step. A recurrent layer does not update its state during the pass: it saves its inputs, and
    advances over the accepted tokens once they have been verified.
    """

    # Whether it needs a step's tokens on the host before it can draft for the next step.
    needs_tokens: ClassVar[bool]

    def __init__(
        self, capacity: Capacity, cache: KVCacheManager, controller: DraftController
    ) -> None:
        self.drafts = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._capacity = capacity
        self._cache = cache
        self._controller = controller

    def propose(
        self, batch: ScheduledStep, in_flight: ScheduledStep | None, *, may_draft: bool
    ) -> None:
        """Completes a step that has only its decodes so far. A step with prefill gets no drafts."""
        step = batch.step
        if in_flight and in_flight.drafted:
            # Only the device knows yet how many of those drafts were accepted, so it adds them.
            for index, sequence in enumerate(batch.sequences):
                if sequence.row in in_flight.step.drafts:
                    step.starts[index] = sequence.computed
                    step.unsettled.append(sequence.row)
        room = self._capacity.max_drafted_tokens - batch.decodes
        for index, draft in self._drafts(batch, room) if may_draft and room > 0 else ():
            self._add(batch, index, draft[: room - batch.drafted])
        batch.blocks_next_step = self.needs_tokens and batch.drafted > 0

    def end_step(self, batch: ScheduledStep, seconds: float) -> None:
        """Learns from a committed step of any kind, and takes back its rejected tokens."""
        depth = None if batch.has_prefill else self._depth_of(batch)
        self._controller.observe(seconds, sum(batch.step.counts), batch.decodes, depth)
        self.drafts += len(batch.step.drafts)
        self.drafted_tokens += batch.drafted
        for index, accepted in batch.accepted.items():
            sequence, drafted = batch.sequences[index], batch.step.counts[index] - 1
            self.accepted_tokens += accepted
            if sequence.row >= 0:
                if accepted < drafted:
                    sequence.scheduled -= drafted - accepted
                    self._cache.drop_unreached_checkpoints(sequence)
                self._learn(sequence, drafted, accepted)

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """Drops what it knows of a sequence that has ended or been preempted."""

    @abstractmethod
    def _drafts(self, batch: ScheduledStep, room: int) -> Iterable[tuple[int, list[int]]]:
        """Yields indices and the drafts that the controller chooses, of `room` tokens at most."""

    def _depth_of(self, batch: ScheduledStep) -> float | None:
        """Returns the depth that a decode step's time stands for, if it stands for any."""
        return batch.drafted / batch.decodes

    def _learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:  # noqa: B027
        """Takes note of how much of a running sequence's draft was accepted."""

    def _add(self, batch: ScheduledStep, index: int, draft: list[int]) -> None:
        """Adds as much of a draft as the sequence has blocks for. It never causes a preemption."""
        step, sequence, cache = batch.step, batch.sequences[index], self._cache
        start = sequence.scheduled
        end = min(start + len(draft), sequence.limit)
        end = cache.grow(sequence, cache.draft_end(sequence, start, end))
        if end > start:
            sequence.mapped = cache.map(sequence, end)
            step.drafts[sequence.row] = draft[: end - start]
            step.counts[index] = step.logit_rows[index] = 1 + end - start
            batch.drafted += end - start
            sequence.scheduled = end
