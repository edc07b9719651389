"""Builds the stages of a vision encoder from their specs and their weights."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from appliance.ops.activations import activate
from appliance.ops.vision import VisionOps
from appliance.spec.blocks import MatrixSpec, VectorSpec
from appliance.spec.encoder import (
    DenseSpec,
    GatedSpec,
    MergeSpec,
    PositionsSpec,
    Stage,
    StandardizeSpec,
    VisionNormSpec,
)


class Patches(NamedTuple):
    """The positions of a chunk's patches within their tile."""

    rows: Tensor  # [patches]
    columns: Tensor
    height: int  # of the tile, in patches
    width: int


# Maps a chunk's activations to new ones, in float32 or in `VisionOps.dtype`. It keeps its input.
Transform = Callable[[Tensor, Patches], Tensor]


class WeightSource(Protocol):
    def matrix(self, wanted: MatrixSpec) -> tuple[object, Tensor | None, object]:
        """Returns the weight, the bias, and a column order that no encoder's matrix has."""

    def vector(self, wanted: VectorSpec) -> Tensor: ...


class StageBuilder:
    """Loads the weights of each stage onto the device, and returns the stage as a function."""

    def __init__(self, ops: VisionOps, source: WeightSource, patches_per_token: int) -> None:
        self._ops, self._source, self._patches_per_token = ops, source, patches_per_token

    def build(self, *specs: Stage) -> Transform:
        stages = [self._stage(spec) for spec in specs]

        def apply(x: Tensor, patches: Patches) -> Tensor:
            for stage in stages:
                x = stage(x, patches)
            return x

        return apply

    def _stage(self, spec: Stage) -> Transform:
        match spec:
            case VisionNormSpec():
                return self._norm(spec)
            case DenseSpec():
                return self._dense(spec)
            case GatedSpec():
                gate, up = self._dense(spec.gate), self._dense(spec.up)
                return lambda x, patches: gate(x, patches).mul_(up(x, patches))
            case PositionsSpec():
                return self._positions(spec)
            case MergeSpec(method="concatenate"):
                return lambda x, _: x.reshape(len(x) // self._patches_per_token, -1)
            case MergeSpec():
                shape, factor = (-1, self._patches_per_token), spec.scale
                return lambda x, _: torch.unflatten(x.float(), 0, shape).mean(1).mul_(factor)
            case StandardizeSpec():
                bias, scale = self._vector(spec.bias), self._vector(spec.scale)
                return lambda x, _: (x - bias).mul_(scale)

    def _norm(self, spec: VisionNormSpec) -> Transform:
        shape, eps = [spec.width], spec.eps
        weight = self._vector(spec.weight) + spec.offset if spec.weight else None
        if spec.bias is None:
            return lambda x, _: functional.rms_norm(x.float(), shape, weight, eps)
        bias = self._vector(spec.bias)
        return lambda x, _: functional.layer_norm(x.float(), shape, weight, bias, eps)

    def _dense(self, spec: DenseSpec) -> Transform:
        ops, activation = self._ops, spec.activation
        weight = ops.pack(*self._read_dense(spec))
        if not spec.limits:
            return lambda x, _: ops.linear(x, weight, activation)
        limits = [float(self._source.vector(limit)) for limit in spec.limits]

        def clamped(x: Tensor, _: Patches) -> Tensor:
            y = ops.linear(x.clamp(limits[0], limits[1]), weight)
            return activate(y.clamp_(limits[2], limits[3]), activation)

        return clamped

    def _read_dense(self, spec: DenseSpec) -> tuple[Tensor, Tensor | None]:
        if isinstance(spec.weight, MatrixSpec):
            matrix, bias, _ = self._source.matrix(spec.weight)
            assert isinstance(matrix, Tensor)
            return matrix, bias
        stored = self._source.vector(spec.weight)
        if stored.ndim == 2:
            return stored.T, None
        # Qwen shows its kernel the same image as each frame of a video, so the frames add up.
        kernel = stored.sum(2) if stored.ndim == 5 else stored
        bias = self._source.vector(spec.bias) if spec.bias else None
        return kernel.permute(0, 2, 3, 1).flatten(1), bias  # a pixel's channels are adjacent

    def _positions(self, spec: PositionsSpec) -> Transform:
        table = self._source.vector(spec.table).to(self._ops.device, self._ops.dtype)
        if spec.layout == "grid":
            side = math.isqrt(len(table))
            grid = table.view(side, side, -1)
            return lambda x, patches: _interpolate(grid, patches).add_(x)
        by_column, by_row = table.unbind(0 if spec.layout == "axis_first" else 1)
        return lambda x, patches: by_column[patches.columns].float().add_(by_row[patches.rows]) + x

    def _vector(self, spec: VectorSpec) -> Tensor:
        return self._source.vector(spec).to(self._ops.device)


def _interpolate(grid: Tensor, patches: Patches) -> Tensor:
    """Samples a square grid bilinearly, with its corners on the tile's corner patches."""
    last = len(grid) - 1
    if patches.height == patches.width == len(grid):
        return grid[patches.rows, patches.columns].float()

    def neighbours(index: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        place = index * last / max(size - 1, 1)
        before = place.int()
        return before, (before + 1).clamp(max=last), (place - before).unsqueeze(1)

    above, below, down = neighbours(patches.rows, patches.height)
    left, right, across = neighbours(patches.columns, patches.width)
    upper, lower = (
        grid[row, left].float().lerp(grid[row, right].float(), across) for row in (above, below)
    )
    return upper.lerp(lower, down)
