"""Gathers a step's token masks for the sampler, and takes out the sequences that get none."""

from dataclasses import dataclass
from itertools import accumulate

from appliance.engine.requests import OpenRequests
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.scheduler.admission import Admission
from appliance.engine.sequence import Status
from appliance.engine.step import ConstraintError, Mask, Runner
from appliance.engine.structured_output.masks import MaskBuilder


@dataclass
class StepMasks:
    _builder: MaskBuilder
    _runner: Runner
    _admission: Admission
    _requests: OpenRequests

    def make(self, batch: ScheduledStep) -> tuple[dict[int, Mask], list[int]]:
        """Returns the arguments of `Runner.sample`. All earlier steps must be committed."""
        masked = {
            index: sequence
            for index, sequence in enumerate(batch.sequences)
            if not sequence.is_plain
            and sequence.status is Status.DECODE
            and sequence.group.request.max_tokens
        }
        masks: dict[int, Mask] = {}
        last_draws: list[int] = []
        if not masked:
            return masks, last_draws
        drafts = self._runner.drafts() if batch.drafted else {}
        jobs = {at: (sequence, drafts.get(sequence.row, [])) for at, sequence in masked.items()}
        ends = list(accumulate(batch.step.logit_rows))
        for index, found in zip(jobs, self._builder.make(list(jobs.values())), strict=True):
            sequence, draft = jobs[index]
            if found is None:  # Its tenant has run out of time for masks in this step.
                self._admission.withdraw(sequence)  # This step's result for it is discarded.
                batch.withdrawn.append(sequence)
            elif isinstance(found, ConstraintError):
                self._requests.fail(sequence, "rejected", str(found))
            else:
                first = ends[index] - len(draft) - 1
                masks |= {row: mask for row, mask in enumerate(found, first) if mask is not None}
                if len(found) <= len(draft):
                    batch.usable_rows[index] = len(found)
                    last_draws.append(first + len(found) - 1)
        return masks, last_draws
