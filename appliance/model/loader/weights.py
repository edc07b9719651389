"""Loads what a spec names onto the device, one matrix at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from appliance.config import Quantization
from appliance.errors import ConfigError
from appliance.model.loader.matrices import HostMatrix, read_matrix, split_by_format
from appliance.model.loader.quantize import quantize
from appliance.model.loader.reader import are_equal, read
from appliance.model.vision.encoder import VisionEncoder
from appliance.model.vision.stages import WeightSource
from appliance.ops.interface import Linear, Norm, Ops
from appliance.ops.vision import VisionOps
from appliance.spec import ModelSpec
from appliance.spec.blocks import (
    AttentionSpec,
    ExpertsSpec,
    MatrixSpec,
    MlpSpec,
    NormSpec,
    VectorSpec,
    parts,
)
from appliance.spec.checkpoint import Checkpoint
from appliance.spec.formats import Format
from appliance.spec.safetensors import Stored
from appliance.system.resources import release_freed_ram

PlaceTable = Callable[[Linear], Linear]


class Projection(NamedTuple):
    packed: Linear
    order: Tensor | None  # column i takes input order[i]


@dataclass(frozen=True)
class Weights:
    """The tensors of a model on its device, by their specs."""

    device: torch.device
    matrices: Mapping[MatrixSpec, Projection]
    vectors: Mapping[VectorSpec, Tensor]  # float32
    stacks: Mapping[ExpertsSpec, tuple[Linear, Linear]]  # the gate and up stack, and the down one
    head: MatrixSpec
    kv_scales: Mapping[AttentionSpec, tuple[float, float]] = field(default_factory=dict)
    # A matrix whose sources differ in format is split into pieces, and `matrices` has the pieces.
    pieces: Mapping[MatrixSpec, tuple[MatrixSpec, ...]] = field(default_factory=dict)
    encoder: VisionEncoder | None = None

    def norm(self, spec: NormSpec) -> Norm:
        stored = self.vectors[spec.stored].cpu() if spec.stored else torch.ones(spec.width)
        if spec.order:
            stored = stored[list(spec.order)]
        return Norm(((stored + spec.offset) * spec.factor).to(self.device), spec.eps)


class Origin(WeightSource, Protocol):
    """Weights come from a checkpoint's files, or in a benchmark from a random generator."""

    @property
    def dtype(self) -> torch.dtype: ...

    def formats(self, wanted: MatrixSpec) -> Sequence[Format | None]: ...

    def matrix(self, wanted: MatrixSpec) -> HostMatrix: ...

    def experts(self, wanted: ExpertsSpec) -> Sequence[MlpSpec]: ...


@dataclass(frozen=True)
class _Files:
    checkpoint: Checkpoint
    spec: ModelSpec
    dtype: torch.dtype
    quantization: Quantization
    progress: Callable[[int], None]

    def formats(self, wanted: MatrixSpec) -> Sequence[Format | None]:
        return [module.format for module in self.checkpoint.modules(wanted)]

    def experts(self, wanted: ExpertsSpec) -> Sequence[MlpSpec]:
        return self.checkpoint.experts(wanted)

    def matrix(self, wanted: MatrixSpec) -> HostMatrix:
        precision = self.spec.precision(wanted, self.quantization)
        host = read_matrix(wanted, self.checkpoint.modules(wanted), self.dtype)
        if precision != "none" and isinstance(host.weight, Tensor):
            rounded = replace(quantize(host.weight, precision), rounds_inputs=precision == "fp8")
            host = host._replace(weight=rounded)
        self.progress(wanted.outputs * wanted.inputs)
        return host

    def vector(self, wanted: VectorSpec) -> Tensor:
        return read(self.checkpoint.vector(wanted), torch.float32)


def load_weights(
    folder: Path,
    spec: ModelSpec,
    ops: Ops,
    dtype: torch.dtype,
    quantization: Quantization,
    progress: Callable[[int], None] = lambda _: None,
    place_table: PlaceTable | None = None,
) -> Weights:
    """Loads a checkpoint. `dtype` is the 16-bit type of the matrices.

    `progress` is called with each loaded matrix's number of weights. `place_table` may move a table
    that is only looked up, such as an embedding that is not also the output head.
    """
    checkpoint = Checkpoint(folder, spec)
    kv_scales = {
        body: (_kv_scale(checkpoint.kv_scale(body, "k")), _kv_scale(checkpoint.kv_scale(body, "v")))
        for body in (block.body for block in spec.blocks)
        if isinstance(body, AttentionSpec) and body.fp8_cache
    }
    files = _Files(checkpoint, spec, dtype, quantization, progress)
    weights = assemble_weights(spec, _head(spec, checkpoint), ops, files, place_table)
    release_freed_ram()  # unpacking a layer's experts can leave gigabytes free in the heap
    return replace(weights, kv_scales=kv_scales)


def _kv_scale(stored: Stored | None) -> float:
    """The scale serves as a lower bound, so this returns the smallest if each head has one."""
    if stored is None:
        return 0.0
    scale = float(read(stored, torch.float32).min())
    if not 0 < scale < math.inf:
        raise ConfigError(f"{stored.path}: {stored.name} is {scale}, which is no scale")
    return scale


def _head(spec: ModelSpec, checkpoint: Checkpoint) -> MatrixSpec:
    """As in transformers, a tied model uses a stored head if it differs from the embedding."""
    if checkpoint.spare_head is None:
        return spec.head or spec.embedding
    table, spare = (
        checkpoint.modules(matrix)[0].tensors for matrix in (spec.embedding, checkpoint.spare_head)
    )
    same = table.keys() == spare.keys() and all(
        are_equal(table[part], spare[part]) for part in table if part != "weight_shape"
    )
    return spec.embedding if same else checkpoint.spare_head


def assemble_weights(
    spec: ModelSpec,
    head: MatrixSpec,
    ops: Ops,
    origin: Origin,
    place_table: PlaceTable | None = None,
) -> Weights:
    def unordered(wanted: MatrixSpec) -> HostMatrix:
        host = origin.matrix(wanted)
        if host.order is not None:
            raise ConfigError(
                f"{wanted.sources[0].module} has an activation order (desc_act, g_idx), which is "
                "not supported in experts and embeddings; use a checkpoint without it"
            )
        return host

    def project(wanted: MatrixSpec) -> Projection:
        is_table = wanted.role == "vocabulary" and (wanted != head or wanted == spec.embedding)
        weight, bias, order = unordered(wanted) if is_table else origin.matrix(wanted)
        packed = ops.pack(weight, bias, gated=wanted.gated)
        if place_table and wanted.role == "vocabulary" and wanted != head:
            packed = place_table(packed)
        return Projection(packed, None if order is None else order.to(ops.device))

    def stack(matrices: list[MatrixSpec]) -> Linear:
        hosts = [unordered(matrix) for matrix in matrices]
        biases = [host.bias for host in hosts if host.bias is not None]
        weights = [host.weight for host in hosts]
        return ops.pack_stack(weights, biases or None, gated=matrices[0].gated)

    def stacks(wanted: ExpertsSpec) -> tuple[Linear, Linear]:
        mlps = origin.experts(wanted)
        return stack([mlp.gate_up for mlp in mlps]), stack([mlp.down for mlp in mlps])

    wanted = list(dict.fromkeys([*parts(head), *parts(spec)]))
    pieces = {
        part: split_by_format(part, origin.formats(part))
        for part in wanted
        if isinstance(part, MatrixSpec)
    }
    # A matrix is in memory twice while it is packed, so the largest are loaded first.
    by_size = sorted(chain(*pieces.values()), key=lambda part: -part.outputs * part.inputs)
    encoder = None
    if spec.vision is not None:
        encoder = VisionEncoder(spec.vision.encoder, VisionOps(ops.device, origin.dtype), origin)
    return Weights(
        device=ops.device,
        matrices={part: project(part) for part in by_size},
        vectors={
            part: origin.vector(part).to(ops.device)
            for part in wanted
            if isinstance(part, VectorSpec)
        },
        stacks={part: stacks(part) for part in wanted if isinstance(part, ExpertsSpec)},
        head=head,
        pieces={whole: split for whole, split in pieces.items() if len(split) > 1},
        encoder=encoder,
    )
