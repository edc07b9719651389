"""Samples a step's tokens on the device, and brings them to the host without stalling it."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from appliance.engine.step import Mask, Step, StepResult
from appliance.engine.structured_output.masks import all_but
from appliance.ops.sampling import Draws, Result
from appliance.runner.acceptance import Acceptance, unsettled_rows
from appliance.runner.batch import PersistentBatch
from appliance.runner.devices.interface import Device, Event
from appliance.runner.uploads import Uploader
from appliance.wire import Score

STEPS_IN_FLIGHT = 2


@dataclass(frozen=True, slots=True)
class _Draw:
    """Tensor views for one number of logit rows. They are cached, since slicing is slow."""

    indices: Tensor
    draws: Draws
    run: Callable[[], None]
    buffers: tuple[Tensor, ...]  # the pinned host buffers for the results, used in turn


@dataclass(frozen=True, slots=True)
class _Pending:
    buffer: int
    alternatives: list[int | None]  # by logit row, how many logprobs its request asked for
    arrived: Event


class Sampler:
    def __init__(
        self,
        device: Device,
        uploader: Uploader,
        acceptance: Acceptance,
        rows: PersistentBatch,
        logits: Tensor,
    ) -> None:
        self._acceptance = acceptance
        self._device, self._uploader, self._batch, self._logits = device, uploader, rows, logits
        draws, vocabulary = logits.shape
        empty = partial(torch.empty, dtype=torch.int32, device=logits.device)
        self._indices = empty(3 * draws)
        self.positions = self._indices[:draws]  # by logit row, as set by `aim`
        self._masks = empty(draws + 1, -(-vocabulary // 32))  # The last is for `suppress`.
        self._unsuppressed: Mask | None = None
        self._results = empty(draws, Result.WORDS)
        self._scratch = torch.empty_like(logits)
        pinned = device.host_buffer(4 * STEPS_IN_FLIGHT * draws * Result.WORDS)
        self._buffers = pinned.view(torch.int32).view(STEPS_IN_FLIGHT, draws, Result.WORDS)
        self._on_host = self._buffers.numpy()
        self._next_buffer = 0
        self._pending: deque[_Pending] = deque()
        self._prepared = lru_cache(None)(self._prepare)

    def suppress(self, tokens: Collection[int]) -> None:
        """Masks these tokens in all later sampling. Their mask stays on the device."""
        if tokens:
            self._unsuppressed = all_but(tokens, self._logits.shape[1])
            self._uploader.send(self._masks[-1], self._unsuppressed)

    def sample(self, step: Step, masks: Mapping[int, Mask]) -> None:
        if len(self._pending) == STEPS_IN_FLIGHT:
            raise RuntimeError("a step was sampled while two others had not been collected")
        rows: list[int] = []
        positions: list[int] = []
        for row, start, count, draws in zip(
            step.rows, step.starts, step.counts, step.logit_rows, strict=True
        ):
            rows += [row] * draws
            positions += range(start + count - draws, start + count)
        buffer, self._next_buffer = self._next_buffer, (self._next_buffer + 1) % STEPS_IN_FLIGHT
        if rows:
            self.aim(rows, positions, step.unsettled, masks)
            draw = self._prepared(len(rows))
            draw.run()
            self._device.compute.copy(draw.buffers[buffer], draw.draws.results)
        alternatives = [self._batch.logprobs[row] for row in rows]
        self._pending.append(_Pending(buffer, alternatives, self._device.compute.record()))

    def aim(
        self, rows: list[int], positions: list[int], unsettled: list[int], masks: Mapping[int, Mask]
    ) -> None:
        """Sets the batch row, the position and the mask for each of the first logit rows."""
        words = positions + rows + self._send_masks(masks, len(rows))
        indices = self._prepared(len(rows)).indices
        self._acceptance.send(indices, words, unsettled_rows(rows, unsettled))

    def draw(self, count: int) -> None:
        """Samples a draft model's tokens into their rows, and copies nothing to the host."""
        self._prepared(count).run()

    def draws(self, count: int) -> Draws:
        return self._prepared(count).draws

    def collect(self) -> StepResult:
        pending = self._pending.popleft()
        pending.arrived.wait()
        words = self._on_host[pending.buffer, : len(pending.alternatives)]
        scores = {}
        for index, count in enumerate(pending.alternatives):
            if count is not None:
                count = min(count, self._logits.shape[1])
                floats = words[index].view(np.float32)
                tokens = words[index, Result.TOP_TOKENS :][:count].tolist()
                top = zip(tokens, floats[Result.TOP_LOGPROBS :][:count].tolist(), strict=True)
                scores[index] = Score(float(floats[Result.LOGPROB]), list(top))
        return StepResult(words[:, Result.TOKEN].tolist(), scores)

    def _send_masks(self, masks: Mapping[int, Mask], draws: int) -> list[int]:
        """Uploads the masks, and returns each logit row's index into them, or -1."""
        mask_rows = [-1 if self._unsuppressed is None else len(self._masks) - 1] * draws
        if masks:
            for mask_row, draw in enumerate(masks):
                mask_rows[draw] = mask_row
            stacked = np.stack(list(masks.values()))
            if self._unsuppressed is not None:
                stacked &= self._unsuppressed
            self._uploader.send(self._masks[: len(masks)].view(-1), stacked.ravel())
        return mask_rows

    def _prepare(self, count: int) -> _Draw:
        indices, results = self._indices[: 3 * count], self._results[:count]
        positions, rows, mask_rows = indices.chunk(3)
        draws = Draws(rows, positions, mask_rows, self._masks, results, self._scratch[:count])
        run: Callable[[], None] = partial(
            self._device.ops.sample,
            self._logits[:count],
            self._batch.history,
            self._batch.settings,
            draws,
        )
        if not self._device.properties.captures_at_start:
            run = self._device.capture(run)
        return _Draw(indices, draws, run, self._buffers[:, :count].unbind())
