"""Gathers a step's token masks for the sampler, and takes out the sequences that get none."""

from dataclasses import dataclass, field
from itertools import accumulate

from appliance.engine.requests import OpenRequests
from appliance.engine.scheduled_step import ScheduledStep
from appliance.engine.scheduler.admission import Admission
from appliance.engine.sequence import Sequence, Status
from appliance.engine.step import ConstraintError, Mask, Runner
from appliance.engine.structured_output.masks import MaskBuilder


@dataclass
class StepMasks:
    _builder: MaskBuilder
    _runner: Runner
    _admission: Admission
    _requests: OpenRequests
    # These are the step's sequences that may need masks: their indices, and their drafts.
    _indices: list[int] = field(default_factory=list)
    _drafts: dict[Sequence, list[int]] = field(default_factory=dict)

    def start(self, batch: ScheduledStep) -> None:
        """Begins to make a step's masks. All earlier steps must be committed."""
        self._indices = [
            index
            for index, sequence in enumerate(batch.sequences)
            if not sequence.is_plain
            and sequence.status is Status.DECODE
            and sequence.group.request.max_tokens
        ]
        drafts = batch.step.drafts
        if self._indices and drafts and self._runner.draft_model:
            drafts = self._runner.drafts()
        sequences = (batch.sequences[index] for index in self._indices)
        self._drafts = {sequence: drafts.get(sequence.row, []) for sequence in sequences}
        self._builder.start(self._drafts)

    def finish(self, batch: ScheduledStep) -> tuple[dict[int, Mask], list[int]]:
        """Waits for the masks, and returns the arguments of `Runner.sample`."""
        masks: dict[int, Mask] = {}
        last_draws: list[int] = []
        if not self._indices:
            return masks, last_draws
        drafts, self._drafts = self._drafts, {}
        ends, outcomes = list(accumulate(batch.step.logit_rows)), self._builder.finish(drafts)
        for index, (sequence, draft), found in zip(
            self._indices, drafts.items(), outcomes, strict=True
        ):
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
