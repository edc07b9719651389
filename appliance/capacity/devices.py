"""What the rest of the program may assume of each kind of device. It needs no torch to read."""

from msgspec import Struct


class PrefillCosts(Struct, frozen=True):
    """Work is counted in prompt tokens at position 0.

    These need only be roughly right, since the engine measures its pace and makes up for the rest.
    """

    first_token_seconds: float  # until it has; slow, so that the first step is short
    decode_work: float  # of one more decoding sequence in a step
    doubling_position: int  # where attention costs as much as the rest of the model


class DeviceProperties(Struct, frozen=True, kw_only=True):
    kernels: str  # as an error names them
    overlaps: bool  # it computes while the host goes on
    has_own_memory: bool  # a GPU allocates its own; the CPU uses the process's
    product_name: str = ""  # an open GPU's name, as its driver gives it
    memory_bytes: int | None = None  # all of a GPU's, where the card is known
    shares_host_memory: bool = False  # a GPU whose memory is the machine's RAM, as in a DGX Spark
    # Decode steps are padded to a few sizes, all captured at start. Else any shape is captured when
    # it comes up.
    captures_at_start: bool
    checked_at_start: bool  # against the reference operators
    step_tokens: int  # the default of `engine.max_batch_tokens`, where there is memory to spare
    report_seconds: float  # shorter steps share a report to the front
    prefill_costs: PrefillCosts
    head_sizes: tuple[int, ...] | None = None  # None: all that a spec may have
    max_hidden_size: int | None = None
    has_16_bit_activations: bool


CPU = DeviceProperties(
    kernels="CPU",
    overlaps=False,
    has_own_memory=False,
    captures_at_start=False,
    checked_at_start=False,
    step_tokens=1024,
    # Each report wakes the front for a third of a millisecond, on a core that the step's other
    # threads then wait for. One report a screen's frame looks the same to a reader.
    report_seconds=0.016,
    prefill_costs=PrefillCosts(0.008, decode_work=1.5, doubling_position=6144),
    has_16_bit_activations=False,
)
CUDA = DeviceProperties(
    kernels="CUDA",
    overlaps=True,
    has_own_memory=True,
    captures_at_start=True,
    checked_at_start=True,
    step_tokens=8192,
    report_seconds=0,
    # Worked out for an 8B model, not tuned: its attention equals its matrices in arithmetic at
    # about this position.
    prefill_costs=PrefillCosts(0.001, decode_work=1.5, doubling_position=24_576),
    head_sizes=(64, 96, 128, 256, 512),
    max_hidden_size=16_384,
    has_16_bit_activations=True,
)
