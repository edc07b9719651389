"""Gives a step's batch what its images add: embeddings, M-RoPE positions and attention spans."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.engine.step import Step
from appliance.model.decoder import Decoder
from appliance.model.layers.base import ImageTokens
from appliance.ops.interface import Batch
from appliance.runner.tile_pool import TilePool
from appliance.runner.uploads import Uploader
from appliance.wire import ImageTile


class _SequenceTiles:
    """The tiles of one sequence, and the positions that M-RoPE gives to its tokens.

    A tile advances the position only by its longer side, so the text after it is shifted back.
    """

    def __init__(self, tiles: tuple[ImageTile, ...]) -> None:
        self.tiles, self._ends = tiles, [tile.end for tile in tiles]
        changes = (max(tile.rows, tile.columns) - tile.tokens for tile in tiles)
        self._shifts = list(accumulate(changes, initial=0))

    def text_position(self, index: int) -> int:
        return index + self._shifts[bisect_right(self._ends, index)]

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        """Returns each token's position on the three axes, as `[tokens, 3]`."""
        indices = np.arange(start, end)
        shifts = np.take(self._shifts, np.searchsorted(self._ends, indices, side="right"))
        positions: NDArray[np.int32] = (
            (indices + shifts).astype(np.int32)[:, None].repeat(3, axis=1)
        )
        for tile in self.tiles[bisect_right(self._ends, start) :]:
            if tile.start >= end:
                break
            inside = np.arange(max(tile.start, start), min(tile.end, end))
            rows, columns = np.divmod(inside - tile.start, tile.columns)
            within = np.stack([0 * rows, rows, columns], axis=1)
            positions[inside - start] = self.text_position(tile.start) + within
        return positions


class ImageInputs:
    """The kernels know nothing of M-RoPE: they only take each token's row of RoPE's table.

    Text takes the row of its shifted position. For a chunk with image tokens, each token's row is
    put together from those of its three positions, in the spare rows at the table's end.
    """

    def __init__(self, decoder: Decoder, pool: TilePool, uploader: Uploader, rows: int) -> None:
        assert decoder.spec.vision is not None
        self._pool, self._uploader, self._workspace = pool, uploader, decoder.workspace
        device, axes = pool.embeddings.device, decoder.spec.vision.rope_axes
        self.has_mrope, self._is_bidirectional = bool(axes), decoder.spec.is_bidirectional
        self._axes = torch.tensor(axes * 2).to(device)  # for the cosines, and then for the sines
        self._words = torch.empty(
            3 * decoder.workspace.max_tokens, dtype=torch.int32, device=device
        )
        self._sequences = [_SequenceTiles(())] * rows
        self._reading_rows: set[int] = set()

    def update(self, step: Step) -> None:
        for sequence in step.new_sequences:
            self._sequences[sequence.row] = _SequenceTiles(sequence.images)
        self._reading_rows = {row for row, _, _ in step.tile_reads}
        self._pool.update(step)

    def first_rope_row(self, row: int, start: int, offset: int) -> int:
        """Returns where a chunk's consecutive rows of RoPE's table begin.

        The chunk begins at position `start` of its sequence, and at token `offset` of the batch.
        """
        if row in self._reading_rows:
            return self._workspace.max_context + offset
        return self._sequences[row].text_position(start)

    def prepare(self, step: Step, offsets: list[int], batch: Batch) -> tuple[Batch, ImageTokens]:
        """Completes a batch with image tokens. `offsets` has the first token of each chunk."""
        chunks = dict(
            zip(step.rows, zip(step.starts, step.counts, offsets, strict=True), strict=True)
        )
        for row in self._reading_rows if self.has_mrope else ():
            self._write_rope_rows(row, *chunks[row])
        reads = [self._read(row, index, tile, *chunks[row]) for row, index, tile in step.tile_reads]
        tokens, pool_rows, tile_ends = self._send(np.concatenate(reads, axis=1))
        if self._is_bidirectional:
            visible_ends = batch.positions + 1
            visible_ends[tokens] = tile_ends
            batch = replace(batch, visible_ends=visible_ends)
        return batch, ImageTokens(tokens, pool_rows, self._pool.embeddings)

    def _read(
        self, row: int, index: int, tile_id: int, start: int, count: int, offset: int
    ) -> NDArray[np.int32]:
        """Returns the batch index, pool row and tile end of each of the chunk's tile tokens."""
        tile = self._sequences[row].tiles[index]
        if not self._pool.is_finished(tile_id):
            raise RuntimeError("a step reads a tile that has not been encoded")
        if self._is_bidirectional and start + count < tile.end:
            raise RuntimeError("a chunk ends inside a tile whose tokens all attend to each other")
        inside = np.arange(max(tile.start, start), min(tile.end, start + count), dtype=np.int32)
        pool_rows = self._pool.rows[tile_id][inside - tile.start]
        return np.stack([inside - start + offset, pool_rows, np.full_like(inside, tile.end)])

    def _write_rope_rows(self, row: int, start: int, count: int, offset: int) -> None:
        positions = self._send(self._sequences[row].positions(start, start + count))
        sources, first = positions[:, self._axes].long(), self.first_rope_row(row, start, offset)
        for table in self._workspace.rope_tables():
            table[first : first + count].copy_(table.gather(0, sources))

    def _send(self, values: NDArray[np.int32]) -> Tensor:
        words = self._words[: values.size]
        self._uploader.send(words, values.ravel())
        return words.view(values.shape)
