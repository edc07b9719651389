"""Decides in which order a tile's patches are laid out, and cuts them into chunks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from appliance.spec.encoder import EncoderSpec


class Chunk(NamedTuple):
    """A run of patches that the encoder's operators handle at once. It holds whole tokens."""

    first: int
    end: int
    window: int  # if the encoder has windows, the chunk holds whole ones of this many patches


class TilePlan(NamedTuple):
    """The patches of a token are adjacent, and so are the tokens of a window."""

    rows: int  # of the tile, in tokens
    columns: int
    tokens: NDArray[np.int32]  # the index of each token within the tile's run in the prompt
    places: NDArray[np.int32]  # [2, patches]: the row of each patch, and then its column
    chunks: list[Chunk]


def plan_tile(spec: EncoderSpec, rows: int, columns: int, chunk_patches: int) -> TilePlan:
    """Windows are cut short at the tile's edges. Sorting them by size lets them run as batches."""
    token_rows, token_columns = np.divmod(np.arange(rows * columns), columns)
    side = spec.window or 1
    windows = token_rows // side * columns + token_columns // side
    window_tokens = np.bincount(windows)[windows]
    tokens = np.lexsort((windows, window_tokens))

    inner_rows, inner_columns = np.divmod(np.arange(spec.merge**2), spec.merge)
    places = [
        token_rows[tokens, None] * spec.merge + inner_rows,
        token_columns[tokens, None] * spec.merge + inner_columns,
    ]

    chunks: list[Chunk] = []
    for size, count in zip(*np.unique(window_tokens, return_counts=True), strict=True):
        first, window = chunks[-1].end if chunks else 0, int(size) * spec.merge**2
        group = int(count // size)
        parts = -(-group // max(1, chunk_patches // window))
        bounds = [first + group * part // parts * window for part in range(parts + 1)]
        chunks += [Chunk(bounds[part], bounds[part + 1], window) for part in range(parts)]
    flat_places = np.stack(places).reshape(2, -1).astype(np.int32)
    return TilePlan(rows, columns, tokens.astype(np.int32), flat_places, chunks)
