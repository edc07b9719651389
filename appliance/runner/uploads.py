"""Sends int32 values to the device through a ring of pinned pages."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.runner.devices.interface import Device, Event

Values = Sequence[int] | NDArray[np.int32]

PAGES = 8
PAGE_WORDS = 1 << 20  # the ring holds two steps of 256 grammar masks several times over
EDIT_WORDS = 1 << 13


class Uploader:
    """A page is rewritten only once the copies out of it have run.

    The wait for that returns at once unless the steps in flight upload more than the whole ring.
    """

    def __init__(self, device: Device) -> None:
        self._stream, self._ops = device.compute, device.ops
        # A device that does not overlap has no pending copies, so a small ring is enough.
        self._page_words = PAGE_WORDS if device.properties.overlaps else EDIT_WORDS
        self._pinned = device.host_buffer(4 * PAGES * self._page_words).view(torch.int32)
        self._array = self._pinned.numpy()
        self._last_copies: list[Event | None] = [None] * PAGES
        self._page = 0
        self._next = 0
        self._edits = torch.zeros(2 * EDIT_WORDS, dtype=torch.int32, device=device.ops.device)

    def send(self, target: Tensor, values: Values) -> None:
        """Fills a flat, contiguous `target`."""
        count = len(values)
        if count > self._page_words:
            for first in range(0, count, self._page_words):
                page = slice(first, first + self._page_words)
                self.send(target[page], values[page])
            return
        if self._next + count > (self._page + 1) * self._page_words:
            self._turn_page()
        start, self._next = self._next, self._next + count
        self._array[start : self._next] = values
        self._stream.copy(target, self._pinned[start : self._next])

    def scatter(self, target: Tensor, index: list[int], values: list[int]) -> None:
        """`target[index[i]] = values[i]`, with one copy and one kernel."""
        for first in range(0, len(index), EDIT_WORDS):
            part = slice(first, first + EDIT_WORDS)
            words = index[part] + values[part]
            edits = self._edits[: len(words)]
            self.send(edits, words)
            self._ops.put(target, *edits.chunk(2))

    def _turn_page(self) -> None:
        self._last_copies[self._page] = self._stream.record()
        self._page = (self._page + 1) % PAGES
        self._next = self._page * self._page_words
        if (last_copy := self._last_copies[self._page]) is not None:
            last_copy.wait()
