"""Each operator appends a native call to a program, which runs at once or is kept for replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from appliance.ops.cpu.native import ABSENT, Table, describe, load_build
from appliance.ops.interface import Batch, LayerCache, Norm


class Recorder:
    """The program being built, and the native form of the operators' arguments."""

    def __init__(self, threads: int, build: str) -> None:
        self.build = build
        self.name = build.partition("_")[0]
        self._native = load_build(self.build)
        self._threads, self._pool = threads, self._native.Pool(threads)
        self._program = self._native.Program()
        self._held: list[object] = []  # all that the program points into
        self._capturing = False

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the calls of `work`. A replay runs them in one parallel region."""
        self._capturing = True
        try:
            work()
        finally:
            self._capturing = False
            replay = self._finish_program()
        return replay

    def _cache(self, cache: LayerCache) -> Any:
        return self._native.LayerCache(self._bytes(cache.blocks), self._ints(cache.table))

    def _batch(self, batch: Batch) -> Any:
        tensors = (batch.rows, batch.offsets, batch.lengths, batch.token_rows, batch.positions)
        require(
            batch.drafted is None or batch.drafted.shape == batch.rows.shape, "batch: shapes differ"
        )
        by_token = batch.rope_rows, batch.visible_ends
        require(
            all(x is None or x.shape == batch.positions.shape for x in by_token),
            "batch: shapes differ",
        )
        native = self._native.Batch(*map(self._ints, (*tensors, batch.drafted)))
        native.set_image_fields(*map(self._ints, by_token))
        return native

    def _norm(self, norm: Norm | None, width: int) -> Any:
        if norm is None:
            return self._native.Norm(ABSENT, 0.0)
        require(norm.weight.shape == (width,) and width % 16 == 0, "norm: unsupported width")
        return self._native.Norm(self._floats(norm.weight), norm.eps)

    def _floats(self, tensor: Tensor | None) -> Table:
        return self._hold(tensor, torch.float32)

    def _ints(self, tensor: Tensor | None) -> Table:
        return self._hold(tensor, torch.int32)

    def _bytes(self, tensor: Tensor | None) -> Table:
        return self._hold(tensor, torch.uint8)

    def _hold(self, tensor: Tensor | None, dtype: torch.dtype) -> Table:
        if tensor is None:
            return ABSENT
        self._held.append(tensor)
        return describe(tensor, dtype)

    def _run(self) -> None:
        if not self._capturing:
            self._finish_program()()

    def _finish_program(self) -> Callable[[], None]:
        replay = _Replay(self._pool, self._program, self._held)
        self._program, self._held = self._native.Program(), []
        return replay


@dataclass(frozen=True, slots=True)
class _Replay:
    pool: Any
    program: Any
    held: list[object]

    def __call__(self) -> None:
        self.pool.run(self.program)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
