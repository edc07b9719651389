"""A step for the runner, with the sequence behind each of its entries."""

from dataclasses import dataclass, field

from appliance.engine.sequence import Sequence
from appliance.engine.step import Step


@dataclass(slots=True)
class ScheduledStep:
    """An index is a position in `sequences`, and in the step's first four lists."""

    step: Step
    sequences: list[Sequence]
    decodes: int  # The first so many sequences decode, and the others prefill a chunk.
    prefill_work: float = 0.0  # of the chunks, in the unit of `PrefillBudget`
    encoder_work: float = 0.0  # of the image encoder's slices, as `ImageCapacity` counts it
    drafted: int = 0  # the number of drafted tokens
    blocks_next_step: bool = False  # It must be committed before another step is scheduled.
    # By index, how many logit rows count where a mask has ruled out the rest of a draft.
    usable_rows: dict[int, int] = field(default_factory=dict)
    accepted: dict[int, int] = field(default_factory=dict)  # by index, the accepted draft tokens
    withdrawn: list[Sequence] = field(default_factory=list)

    @property
    def has_prefill(self) -> bool:
        return bool(self.prefill_work or self.encoder_work)
