"""Describes each kind of device to the rest of the program, without importing torch."""

from msgspec import Struct


class PrefillCosts(Struct, frozen=True):
    """Rough costs, in units of the prefill of one prompt token at position 0.

    They need not be exact, since the scheduler also measures how long its steps take.
    """

    first_token_seconds: float  # a high guess for one unit, used until a step has been timed
    decode_work: float  # the cost of one more decoding sequence in a step
    doubling_position: int  # here attention costs as much as the rest of the model


class DeviceProperties(Struct, frozen=True, kw_only=True):
    kernels: str  # their name in error messages
    overlaps: bool  # the device computes while the host prepares the next step
    has_own_memory: bool  # a GPU allocates its own; the CPU uses the process's
    product_name: str = ""  # an open GPU's name, as its driver gives it
    memory_bytes: int | None = None  # a GPU's total memory, if the card is known
    shares_host_memory: bool = False  # a GPU whose memory is the machine's RAM, as in a DGX Spark
    # If set, decode steps are padded to a few sizes, whose graphs are all captured at the start.
    # Otherwise each shape is captured when it first occurs.
    captures_at_start: bool
    checked_at_start: bool  # a start compares the kernels with the reference operators
    step_tokens: int  # the default of `engine.max_batch_tokens`, where there is memory to spare
    report_seconds: float  # steps that are shorter than this share one report to the front
    prefill_costs: PrefillCosts
    head_sizes: tuple[int, ...] | None = None  # None allows every size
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
    # threads then wait for. A reader cannot tell 60 reports a second from more.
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
    # This position is calculated for an 8B model, and has not been tuned on a GPU.
    prefill_costs=PrefillCosts(0.001, decode_work=1.5, doubling_position=24_576),
    head_sizes=(64, 96, 128, 256, 512),
    max_hidden_size=16_384,
    has_16_bit_activations=True,
)
