"""Streams, events, graphs and memory: all that the runner knows of where it runs.

The runner reaches device memory only through `Ops` and `Stream.copy`, so a test double can
observe and delay everything that it does.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from appliance.capacity.devices import DeviceProperties
from appliance.ops.choices import KernelChoices
from appliance.ops.interface import Linear, Ops


class Event(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> None:
        """Blocks the host until the event is done."""


class Stream(Protocol):
    """A queue of work. Only events order the work of two streams."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Enqueues a copy between contiguous tensors of one shape and type.

        A side in host memory must be part of a `Device.host_buffer` or `host_tier`.
        """

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Holds back what is enqueued from now on until the event is done."""


class Device(Protocol):
    @property
    def name(self) -> str:
        """Returns the device's name as the config has it, such as "cpu" or "cuda:0"."""

    @property
    def ops(self) -> Ops:
        """Returns the operators, which run on the stream `compute`."""

    @property
    def choices(self) -> KernelChoices | None:
        """Returns the choice of kernels, or None if each operation has only one, as on a CPU."""

    @property
    def compute(self) -> Stream: ...

    @property
    def to_host(self) -> Stream: ...

    @property
    def from_host(self) -> Stream: ...

    @property
    def properties(self) -> DeviceProperties: ...

    def device_buffer(self, size_bytes: int) -> Tensor:
        """Allocates flat uint8 device memory, with unspecified contents."""

    def host_buffer(self, size_bytes: int) -> Tensor:
        """Allocates flat uint8 host memory, which on a GPU is pinned."""

    def host_tier(self, size_bytes: int) -> Tensor:
        """Allocates host memory that is pinned in the background. See `usable_bytes`."""

    def usable_bytes(self, tier: Tensor) -> tuple[int, bool]:
        """Returns how many of a tier's first bytes are pinned, and whether more may follow."""

    def keep_on_host(self, table: Linear) -> Linear:
        """Moves a matrix that only `Ops.embed` will read into host memory."""

    def free_bytes(self) -> int:
        """Returns the memory that can still be allocated, less what the operators may need."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the operator calls of `work` without running them, and returns their replay."""
