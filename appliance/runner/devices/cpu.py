"""Implements `Device` for the CPU, where all work is finished when its call returns."""

from threading import Thread

from torch import Tensor

from appliance.capacity.devices import CPU
from appliance.ops.cpu import CpuOps
from appliance.ops.cpu.arena import huge_pages, populate
from appliance.ops.interface import Linear
from appliance.runner.devices.interface import Event
from appliance.system.resources import free_ram_bytes

MAX_POPULATE_SECONDS = 2  # a larger host tier is finished in the background


class _Synchronous:
    """Serves as a stream whose work is done at once, and as that stream's events."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def record(self) -> Event:
        return self

    def done(self) -> bool:
        return True

    def wait(self, event: Event | None = None) -> None:
        pass


class CpuDevice:
    name = "cpu"
    properties = CPU
    choices = None
    compute = to_host = from_host = _Synchronous()
    device_buffer, free_bytes = staticmethod(huge_pages), staticmethod(free_ram_bytes)

    def __init__(self, ops: CpuOps) -> None:
        self.ops, self.capture = ops, ops.capture

    def host_buffer(self, size_bytes: int) -> Tensor:
        memory = huge_pages(size_bytes)
        # A page fault costs several times as much as the copy that causes it, so the pages are
        # faulted in now. That takes a core from the first requests, unless the start waits for it.
        thread = Thread(target=populate, args=(memory,), name="populate", daemon=True)
        thread.start()
        thread.join(MAX_POPULATE_SECONDS)
        return memory

    host_tier = host_buffer

    def usable_bytes(self, tier: Tensor) -> tuple[int, bool]:
        return tier.nbytes, False

    def keep_on_host(self, table: Linear) -> Linear:
        return table
