"""Streams, events, graphs and memory: all that the runner knows of where it runs.

The runner reaches device memory only through `Ops` and `Stream.copy`, so a double of this interface
sees, and may delay, everything that it does.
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
    """A queue of work. Two streams run in any order but for the events that they wait on."""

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
        """As in the config: "cpu", "cuda:0"."""

    @property
    def ops(self) -> Ops:
        """Its operators run on `compute`."""

    @property
    def choices(self) -> KernelChoices | None:
        """None where each piece of work has one kernel, and so the same bits at every start."""

    @property
    def compute(self) -> Stream: ...

    @property
    def to_host(self) -> Stream: ...

    @property
    def from_host(self) -> Stream: ...

    @property
    def properties(self) -> DeviceProperties: ...

    def device_buffer(self, size_bytes: int) -> Tensor:
        """Flat uint8 device memory for a pool, with unspecified contents."""

    def host_buffer(self, size_bytes: int) -> Tensor:
        """Flat uint8 host memory, pinned where that matters, with unspecified contents."""

    def host_tier(self, size_bytes: int) -> Tensor:
        """The same for a pool, of which only the first `usable_bytes` may be copied to."""

    def usable_bytes(self, tier: Tensor) -> tuple[int, bool]:
        """With whether they may still become more."""

    def keep_on_host(self, table: Linear) -> Linear:
        """Moves a matrix that only `Ops.embed` will read into host memory."""

    def free_bytes(self) -> int:
        """Device memory that can still be allocated, less what the operators may yet need."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the operator calls of `work` without running them, and returns their replay."""
