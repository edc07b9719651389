"""The CPU as a device: everything is done by the time its call returns."""

from collections.abc import Callable
from threading import Thread

from torch import Tensor

from appliance.capacity.devices import CPU
from appliance.ops.cpu import CpuOps
from appliance.ops.cpu.arena import huge_pages, populate
from appliance.ops.interface import Linear
from appliance.runner.devices.interface import Event
from appliance.system.resources import free_ram_bytes


class _Past:
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class _Immediate:
    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def record(self) -> Event:
        return _Past()

    def wait(self, event: Event) -> None:
        pass


class CpuDevice:
    name = "cpu"
    properties = CPU
    choices = None
    compute = to_host = from_host = _Immediate()

    def __init__(self, ops: CpuOps) -> None:
        self.ops = ops

    def device_buffer(self, size_bytes: int) -> Tensor:
        return huge_pages(size_bytes)

    def host_buffer(self, size_bytes: int) -> Tensor:
        memory = huge_pages(size_bytes)
        # A page fault costs several times the copy that causes it. As with pinning for a GPU, the
        # start does not wait for this.
        Thread(target=populate, args=(memory,), name="populate", daemon=True).start()
        return memory

    host_tier = host_buffer

    def usable_bytes(self, tier: Tensor) -> tuple[int, bool]:
        return tier.nbytes, False

    def keep_on_host(self, table: Linear) -> Linear:
        return table

    def free_bytes(self) -> int:
        return free_ram_bytes()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return self.ops.capture(work)
