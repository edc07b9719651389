"""The forward pass of every family's vision encoder, which can be paused between slices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.model.vision.stages import Patches, StageBuilder, Transform, WeightSource
from appliance.model.vision.tile_plan import Chunk, TilePlan, plan_tile
from appliance.ops.vision import VisionOps
from appliance.spec.blocks import count_weights
from appliance.spec.encoder import EncoderLayerSpec, EncoderSpec
from appliance.spec.vision.capacity import MAX_CHUNK_PATCHES

# On a CPU, a chunk is the largest of these sizes for which one layer stays below this many
# multiplications. Such a slice takes about a tenth of a second on two cores.
_CPU_CHUNK_PATCHES = (1024, 512, 256)
_CPU_SLICE_MULTIPLICATIONS = 10**10


class TileBuffers:
    """The activations of the tile that is being encoded. The caller fills the first three."""

    def __init__(self, spec: EncoderSpec, ops: VisionOps, max_tokens: int) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=ops.device)

        patches = max_tokens * spec.merge**2
        # The pixels are 8-bit RGB, row by row, in whole words.
        self.pixels = empty(-(-patches * 3 * spec.patch_size**2 // 4), dtype=torch.int32)
        self.places = empty(2 * patches, dtype=torch.int32)  # holds `TilePlan.places`
        self.targets = empty(max_tokens, dtype=torch.int32)  # each planned token's row of the pool
        self.residual = empty(patches, spec.width)
        self.qkv = empty(patches, 3, spec.heads, spec.head_size, dtype=ops.dtype)
        self.rotations = empty(2 * patches if spec.rope else 0, spec.head_size)


class _EncoderLayer(NamedTuple):
    spec: EncoderLayerSpec
    norm: Transform
    qkv: list[Transform]
    head_norms: list[Transform]
    output: Transform
    mlp: Transform
    deepstack: Transform


class _ChunkState(NamedTuple):
    """One chunk's views of the `TileBuffers`."""

    patches: Patches
    window: int
    targets: Tensor
    residual: Tensor
    qkv: Tensor
    rotations: Tensor


class VisionEncoder:
    def __init__(self, spec: EncoderSpec, ops: VisionOps, source: WeightSource) -> None:
        self.spec, self.ops = spec, ops
        build = StageBuilder(ops, source, spec.merge**2).build
        self._stem, self._head = build(*spec.stem), build(*spec.head)
        self._layers = [
            _EncoderLayer(
                layer,
                build(layer.norm),
                [*map(build, layer.qkv)],
                [*map(build, layer.head_norms)],
                build(*layer.output),
                build(*layer.mlp),
                build(*layer.deepstack),
            )
            for layer in spec.layers
        ]
        self._pixel_scales, self._pixel_shifts = (
            torch.tensor(channels * spec.patch_size**2).to(ops.device)
            for channels in (spec.pixel_scales, spec.pixel_shifts)
        )
        exponents = torch.arange(spec.head_size // 4) / (spec.head_size // 4)
        self._frequencies = (1 / spec.rope.theta**exponents if spec.rope else exponents).to(
            ops.device
        )
        self._head_cost = count_weights(spec.head) // spec.merge**2
        # These count each layer's multiplications for one patch, before attention and after it.
        self._costs = [
            (count_weights(layer.qkv), count_weights((layer.output, layer.mlp)))
            for layer in spec.layers
        ]

    def plan(self, rows: int, columns: int) -> TilePlan:
        """The chunks depend on the tile alone, so that its embeddings always have the same bits."""
        size = MAX_CHUNK_PATCHES
        if self.ops.device.type == "cpu":
            patches = rows * columns * self.spec.merge**2
            cost = max(map(sum, self._costs), default=0) + self._attention_cost(patches)
            fitting = (n for n in _CPU_CHUNK_PATCHES if n * cost <= _CPU_SLICE_MULTIPLICATIONS)
            size = next(fitting, _CPU_CHUNK_PATCHES[-1])
        return plan_tile(self.spec, rows, columns, size)

    def encode(self, plan: TilePlan, buffers: TileBuffers, pool: Tensor) -> Iterator[float]:
        """Writes each token's embeddings into its row of `pool`: `[rows, embeddings, hidden]`.

        After each slice it yields the share of the work that is done, which is 1 after the last.
        """
        patches = plan.places.shape[1]
        passes = list(self._passes(plan, buffers, pool))
        chunks = [self._state(chunk, plan, buffers) for chunk in plan.chunks]
        done, total = 0, patches * sum(cost for _, cost in passes)
        for apply, cost in passes:
            for chunk in chunks:
                apply(chunk)
                done += cost * len(chunk.residual)
                yield done / total

    def _passes(
        self, plan: TilePlan, buffers: TileBuffers, pool: Tensor
    ) -> Iterator[tuple[Callable[[_ChunkState], None], int]]:
        """Yields the passes over the chunks, each with its multiplications for one patch.

        A layer takes two, because attention needs the keys of all chunks.
        """
        spec, patches = self.spec, plan.places.shape[1]
        shape = plan.rows * spec.merge, spec.patch_size, -1, 3 * spec.patch_size
        pixels = buffers.pixels.view(torch.uint8)[: patches * 3 * spec.patch_size**2].view(shape)
        embeddings, *deepstack = pool.unbind(1)
        yield partial(self._embed, pixels), 3 * spec.patch_size**2 * spec.width
        for layer, (before, after) in zip(self._layers, self._costs, strict=True):
            yield partial(self._project, layer), before
            attention = 0 if layer.spec.windowed else self._attention_cost(patches)
            yield partial(self._attend_and_mix, layer, buffers.qkv[:patches]), attention + after
            if layer.spec.deepstack:
                yield partial(self._store, layer.deepstack, deepstack.pop(0)), self._head_cost
        yield partial(self._store, self._head, embeddings), self._head_cost

    def _state(self, chunk: Chunk, plan: TilePlan, buffers: TileBuffers) -> _ChunkState:
        merge, part = self.spec.merge, slice(chunk.first, chunk.end)
        rows, columns = buffers.places[: plan.places.size].view(2, -1)[:, part]
        return _ChunkState(
            Patches(rows, columns, plan.rows * merge, plan.columns * merge),
            chunk.window,
            buffers.targets[chunk.first // merge**2 : chunk.end // merge**2],
            buffers.residual[part],
            buffers.qkv[part],
            buffers.rotations[2 * chunk.first : 2 * chunk.end],
        )

    def _attention_cost(self, patches: int) -> int:
        return 2 * patches * self.spec.heads * self.spec.head_size

    def _embed(self, pixels: Tensor, chunk: _ChunkState) -> None:
        patches = chunk.patches
        values = pixels[patches.rows, :, patches.columns].flatten(1).float()
        normalized = torch.addcmul(self._pixel_shifts, values, self._pixel_scales)
        chunk.residual.copy_(self._stem(normalized, patches))
        if self.spec.rope is not None:
            axes = patches.rows, patches.columns
            places = torch.stack(axes[::-1] if self.spec.rope.split else axes, dim=1)
            cosines, sines = self._rotations(chunk)
            angles = (places.unsqueeze(2) * self._frequencies).view(cosines[..., :1, :].shape)
            cosines.copy_(angles.cos())
            sines.copy_(torch.cat([-angles.sin(), angles.sin()], dim=-2))

    def _rotations(self, chunk: _ChunkState) -> tuple[Tensor, ...]:
        """Returns the cosines and the signed sines, as `[patches, 1, 1, groups, 2, pairs]`."""
        assert self.spec.rope is not None
        groups = 2 if self.spec.rope.split else 1
        return chunk.rotations.view(2, len(chunk.residual), 1, 1, groups, 2, -1).unbind()

    def _project(self, layer: _EncoderLayer, chunk: _ChunkState) -> None:
        patches, qkv = chunk.patches, chunk.qkv
        x = layer.norm(chunk.residual, patches).to(self.ops.dtype)
        for target, project in zip(qkv.chunk(len(layer.qkv), 1), layer.qkv, strict=True):
            target.copy_(project(x, patches).view(target.shape))
        for heads, norm in zip(qkv.unbind(1), layer.head_norms, strict=False):
            heads.copy_(norm(heads, patches))
        if self.spec.rope is not None:
            cosines, sines = self._rotations(chunk)
            pairs = torch.unflatten(qkv[:, :2], 3, cosines.shape[3:])
            pairs.copy_((pairs * cosines).addcmul_(pairs.flip(-2), sines))

    def _attend_and_mix(self, layer: _EncoderLayer, tile_qkv: Tensor, chunk: _ChunkState) -> None:
        if layer.spec.windowed:
            queries, keys, values = torch.unflatten(chunk.qkv, 0, (-1, chunk.window)).unbind(2)
        else:
            queries, keys, values = (
                chunk.qkv[None, :, 0],
                tile_qkv[None, :, 1],
                tile_qkv[None, :, 2],
            )
        attended = self.ops.attend(queries, keys, values, self.spec.attention_scale)
        residual = chunk.residual
        residual.add_(_finite(layer.output(attended.reshape(len(residual), -1), chunk.patches)))
        residual.add_(_finite(layer.mlp(residual, chunk.patches)))

    def _store(self, head: Transform, target: Tensor, chunk: _ChunkState) -> None:
        target[chunk.targets] = head(chunk.residual, chunk.patches).to(target.dtype)


def _finite(x: Tensor) -> Tensor:
    """A few activations of trained encoders overflow float16. They are clamped, as in vLLM."""
    limit = torch.finfo(torch.float16).max
    return x.clamp_(-limit, limit) if x.dtype == torch.float16 else x
