"""Gathers copies of blocks between the tiers into transfers for the runner."""

from itertools import count
from typing import NamedTuple

from appliance.engine.kv_cache.block import Block
from appliance.engine.step import Runner, Transfer

# Transfers are kept short, so that a long prompt can start on the first pages that it waits for.
MAX_TRANSFER_PAGES = 256


class Copies(NamedTuple):
    transfer: Transfer
    blocks: list[tuple[Block, Block]]  # each on the device and on the host


class CopyQueue:
    def __init__(self, runner: Runner) -> None:
        self.unfinished: dict[int, Copies] = {}
        self._runner = runner
        self._ids = count(1)
        self._open: dict[bool, Copies] = {}  # by direction, the transfer that takes further copies
        self._unsent: list[Transfer] = []

    def add(
        self, on_device: Block, on_host: Block, host_pages: list[int], *, to_host: bool
    ) -> None:
        copies = self._open.get(to_host)
        if copies is None or len(copies.transfer.pages) >= MAX_TRANSFER_PAGES:
            copies = Copies(Transfer(next(self._ids), to_host, []), [])
            self._open[to_host] = self.unfinished[copies.transfer.id] = copies
            self._unsent.append(copies.transfer)
        copies.transfer.pages.extend(enumerate(host_pages, on_device.page))
        copies.blocks.append((on_device, on_host))

    def send(self) -> None:
        for transfer in self._unsent:
            self._runner.transfer(transfer)
        self._unsent.clear()
        self._open.clear()

    def finished(self) -> list[Copies]:
        return [self.unfinished.pop(id_) for id_ in sorted(self._runner.finished_transfers())]
