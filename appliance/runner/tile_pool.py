"""Runs the vision encoder as the steps direct, and keeps the embeddings of the encoded tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from appliance.engine.step import Step, TileEncoding
from appliance.model.vision.encoder import TileBuffers, VisionEncoder
from appliance.runner.uploads import Uploader
from appliance.spec.vision.capacity import ImageCapacity


@dataclass
class _Progress:
    tile: int
    slices: Iterator[float]
    share: float = 0.0


class TilePool:
    """A tile takes any free rows of the pool, so the scheduler only has to count tokens."""

    def __init__(
        self,
        encoder: VisionEncoder,
        uploader: Uploader,
        capacity: ImageCapacity,
        hidden_size: int,
        threads: int,
    ) -> None:
        self._encoder, self._uploader, self._threads = encoder, uploader, threads
        shape, ops = (capacity.pool_tokens, encoder.spec.embeddings, hidden_size), encoder.ops
        self.embeddings = torch.empty(shape, dtype=ops.dtype, device=ops.device)
        self.rows: dict[int, NDArray[np.int32]] = {}  # by tile, the row of each of its tokens
        self._free_rows = np.arange(capacity.pool_tokens, dtype=np.int32)
        self._buffers = TileBuffers(encoder.spec, ops, capacity.max_tile_tokens)
        self._progress: _Progress | None = None

    def update(self, step: Step) -> None:
        for tile in step.released_tiles:
            self._free_rows = np.concatenate([self.rows.pop(tile), self._free_rows])
            if self._progress and self._progress.tile == tile:
                self._progress = None
        if step.encodings:
            # Otherwise torch has one thread, since idle ones would spin against those of `Ops`.
            usual_threads = torch.get_num_threads()
            _set_threads(self._threads)
            for encoding in step.encodings:
                self._advance(encoding)
            _set_threads(usual_threads)

    def is_finished(self, tile: int) -> bool:
        return self._progress is None or self._progress.tile != tile

    def _advance(self, encoding: TileEncoding) -> None:
        if encoding.pixels is not None:
            if self._progress is not None:
                raise RuntimeError("a tile was begun while another was still being encoded")
            self._progress = _Progress(encoding.id, self._begin(encoding, encoding.pixels))
        progress = self._progress
        if progress is None or progress.tile != encoding.id:
            raise RuntimeError("a step continues a tile that is not being encoded")
        while progress.share < encoding.until:
            progress.share = next(progress.slices)
        if encoding.until >= 1:
            self._progress = None

    def _begin(self, encoding: TileEncoding, pixels: bytes) -> Iterator[float]:
        tokens, buffers = encoding.rows * encoding.columns, self._buffers
        if tokens > len(self._free_rows):
            raise RuntimeError("the pool of image embeddings has no room for a tile")
        rows, self._free_rows = self._free_rows[:tokens].copy(), self._free_rows[tokens:]
        self.rows[encoding.id] = rows
        plan = self._encoder.plan(encoding.rows, encoding.columns)
        # Over about 9 megapixels the upload wraps the ring, so the host waits for the last step.
        words = np.frombuffer(pixels + bytes(-len(pixels) % 4), np.int32)
        for target, values in (
            (buffers.pixels, words),
            (buffers.places, plan.places.ravel()),
            (buffers.targets, rows[plan.tokens]),
        ):
            self._uploader.send(target[: len(values)], values)
        return self._encoder.encode(plan, buffers, self.embeddings)


def _set_threads(threads: int) -> None:
    if threads != torch.get_num_threads():  # setting them also empties some of torch's caches
        torch.set_num_threads(threads)
