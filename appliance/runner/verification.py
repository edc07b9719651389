"""Verifies a step's drafts on the device, by comparing them with the sampled tokens."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from appliance.engine.step import Step
from appliance.runner.acceptance import Acceptance, unsettled_rows
from appliance.runner.devices.interface import Device, Event
from appliance.runner.sampler import STEPS_IN_FLIGHT, Sampler
from appliance.runner.uploads import Uploader


@dataclass(frozen=True, slots=True)
class _PendingDrafts:
    step: Step
    buffer: int = 0  # which of the pinned host buffers receives them
    arrived: Event | None = None  # None if the host has the drafts already


class Verifier:
    def __init__(
        self,
        device: Device,
        uploader: Uploader,
        acceptance: Acceptance,
        sampler: Sampler,
        history: Tensor,
        most_draws: int,
    ) -> None:
        self._device, self._uploader, self._history = device, uploader, history
        self._acceptance, self._sampler = acceptance, sampler
        self._drafts = history.new_empty(most_draws)  # by logit row, as `Ops.accept` takes them
        self._places = history.new_empty(most_draws)
        pinned = device.host_buffer(4 * STEPS_IN_FLIGHT * max(most_draws, 1)).view(torch.int32)
        self._buffers = pinned.view(STEPS_IN_FLIGHT, -1)
        self._on_host = self._buffers.numpy()
        self._next_buffer = 0
        self._pending: deque[_PendingDrafts] = deque()

    def note(self, step: Step, *, drawn: bool) -> None:
        """Saves the drafts before sampling overwrites them, and sends a model's to the host."""
        if not step.drafts:
            self._pending.append(_PendingDrafts(step))
            return
        width = self._history.shape[1]
        rows: list[int] = []
        places: list[int] = []
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            rows += [*[row] * (count - 1), -1]
            places += [*range(row * width + start + 1, row * width + start + count), -1]
        drafts, index = self._drafts[: len(rows)], self._places[: len(rows)]
        self._acceptance.send(index, places, unsettled_rows(rows, step.unsettled))
        self._uploader.send(drafts, [min(row, 0) for row in rows])
        self._device.ops.add_at(drafts, self._history.view(-1), index)
        if not drawn:
            self._pending.append(_PendingDrafts(step))
            return
        buffer, self._next_buffer = self._next_buffer, (self._next_buffer + 1) % STEPS_IN_FLIGHT
        self._device.compute.copy(self._buffers[buffer, : len(rows)], drafts)
        self._pending.append(_PendingDrafts(step, buffer, self._device.compute.record()))

    def accept(self, step: Step, last_draws: Collection[int]) -> None:
        """Counts each row's accepted tokens. Call it once the step has been sampled."""
        if step.drafts:
            draws = sum(step.logit_rows)
            self._uploader.scatter(self._drafts, list(last_draws), [-1] * len(last_draws))
            self._device.ops.accept(
                self._acceptance.kept, self._sampler.draws(draws), self._drafts[:draws]
            )

    def newest(self) -> dict[int, list[int]]:
        return self._read(self._pending[-1])

    def collect(self) -> dict[int, list[int]]:
        return self._read(self._pending.popleft())

    def _read(self, pending: _PendingDrafts) -> dict[int, list[int]]:
        step = pending.step
        if pending.arrived is None:
            return step.drafts
        pending.arrived.wait()
        tokens = self._on_host[pending.buffer, : sum(step.counts)].tolist()
        return {
            row: tokens[end - count : end - 1]
            for row, count, end in zip(step.rows, step.counts, accumulate(step.counts), strict=True)
            if count > 1
        }
