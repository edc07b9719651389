"""Records kernel calls in a native program, which is the CPU's equivalent of a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from appliance.ops.cpu.native import load_build
from appliance.ops.interface import Batch, LayerCache, Linear, Norm

Table = tuple[int, int, int, int]  # a tensor's address, rows, width and stride
ABSENT: Table = (0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Packed:
    """One packed matrix, or a stack of `count` matrices."""

    outputs: int
    inputs: int
    gated: bool
    native: Any
    memory: tuple[Any, ...]  # holds what `native` points into
    count: int | None = None


class Recorder:
    """Holds the program that is being built, and converts arguments to their native form."""

    def __init__(self, threads: int, build: str) -> None:
        self.build = build
        self.name = build.partition("_")[0]
        self._native = load_build(self.build)
        self._threads, self._pool = threads, self._native.Pool(threads)
        self._program = self._native.Program()
        self._held: list[object] = []  # keeps alive whatever the program points into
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

    def _matrix(self, weight: Linear, gated: bool, count: int | None = None) -> Any:
        if not isinstance(weight, Packed) or (weight.gated, weight.count) != (gated, count):
            raise ValueError("the matrix was not packed for this operator")
        self._held.append(weight)
        return weight.native

    def _cache(self, cache: LayerCache) -> Any:
        return self._native.LayerCache(self._bytes(cache.blocks), self._ints(cache.table))

    def _batch(self, batch: Batch) -> Any:
        tensors = (batch.rows, batch.offsets, batch.lengths, batch.token_rows, batch.positions)
        by_token = batch.rope_rows, batch.visible_ends
        require(
            (batch.drafted is None or batch.drafted.shape == batch.rows.shape)
            and all(x is None or x.shape == batch.positions.shape for x in by_token),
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
        """Describes a vector or a matrix to the kernels. A vector becomes a table of one row."""
        if tensor is None:
            return ABSENT
        shape, strides = tensor.shape, tensor.stride()
        if tensor.dtype is not dtype or not tensor.is_cpu or not 1 <= len(shape) <= 2:
            raise ValueError(f"expected a {dtype} vector or matrix on the CPU, not {tensor.type()}")
        if strides[-1] != 1 and shape[-1] > 1 and tensor.numel():
            raise ValueError(f"expected unit stride along the width, not {strides}")
        self._held.append(tensor)
        if len(shape) == 1:
            return tensor.data_ptr(), 1, shape[0], shape[0]
        return tensor.data_ptr(), shape[0], shape[1], strides[0]

    def _run(self, kernel: str, *arguments: object) -> None:
        """Appends a kernel to the program, and runs that unless it is being captured."""
        getattr(self._program, kernel)(*arguments)
        if not self._capturing:
            self._finish_program()()

    def _finish_program(self) -> Callable[[], None]:
        replay = partial(_replay, self._pool, self._program, self._held)
        self._program, self._held = self._native.Program(), []
        return replay


def _replay(pool: Any, program: Any, _held: list[object]) -> None:
    pool.run(program)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
