"""What a residual block does between its norms. Each body replaces `x` with its result."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from appliance.model.workshop import Matmul, Workshop
from appliance.ops.interface import Attention, Batch, DeltaNet, Experts, LayerCache
from appliance.spec import blocks


class Pass(NamedTuple):
    """What one forward pass gives to all of its blocks."""

    batch: Batch
    tokens: int
    residual: Tensor


class Body(Protocol):
    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None: ...


class AttentionBody:
    def __init__(self, shop: Workshop, spec: blocks.AttentionSpec) -> None:
        self._ops, self._gated = shop.ops, spec.gated
        self._into, self._output = Matmul(shop, spec.qkv), Matmul(shop, spec.output)
        self._projected = shop.buffer("wide", spec.qkv.outputs)
        self._attended = shop.buffer("inner", spec.output.inputs)
        self._qkv_width = spec.qkv.outputs - (spec.output.inputs if spec.gated else 0)
        self._layer = Attention(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=spec.scale,
            window=spec.window,
            rope=shop.rope(spec.rope) if spec.rope else None,
            q_norm=shop.norm(spec.q_norm),
            k_norm=shop.norm(spec.k_norm),
            v_norm=shop.norm(spec.v_norm),
            stores=spec.borrows is None,
        )

    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None:
        assert cache is not None
        projected, attended = self._projected(now.tokens), self._attended(now.tokens)
        qkv = projected[:, : self._qkv_width] if self._gated else projected
        self._into(projected, x)
        self._ops.rope_store(qkv, self._layer, cache, now.batch)
        self._ops.attend(attended, qkv, self._layer, cache, now.batch)
        if self._gated:
            self._ops.gate(attended, attended, projected[:, self._qkv_width :], "sigmoid")
        self._output(x, attended)


class DeltaNetBody:
    def __init__(self, shop: Workshop, spec: blocks.DeltaNetSpec) -> None:
        self._ops, vectors = shop.ops, shop.weights.vectors
        self._into, self._into_gates = Matmul(shop, spec.qkvz), Matmul(shop, spec.gates)
        self._output = Matmul(shop, spec.output)
        self._projected = shop.buffer("wide", spec.qkvz.outputs)
        self._gates = shop.buffer("scores", spec.gates.outputs, torch.float32)
        self._recalled = shop.buffer("inner", spec.output.inputs)
        self._layer = DeltaNet(
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            taps=vectors[spec.taps].squeeze(1).T.contiguous(),
            decay=-vectors[spec.log_decay].exp(),
            decay_bias=vectors[spec.decay_bias],
            norm=shop.weights.norm(spec.norm),
        )
        self._scratch = shop.scratch(self._layer)

    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None:
        assert cache is not None
        qkvz, gates = self._projected(now.tokens), self._gates(now.tokens)
        recalled = self._recalled(now.tokens)
        self._into(qkvz, x)
        self._into_gates(gates, x)
        self._ops.delta_net(recalled, qkvz, gates, self._layer, cache, now.batch, self._scratch())
        self._output(x, recalled)


class MlpBody:
    def __init__(self, shop: Workshop, spec: blocks.MlpSpec) -> None:
        self._gate_up, self._down = Matmul(shop, spec.gate_up), Matmul(shop, spec.down)
        self._activation = spec.activation
        self._wide = shop.buffer("wide", spec.gate_up.outputs)
        self._inner = shop.buffer("inner", spec.down.inputs)

    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None:
        self.apply(x, x, now.tokens)

    def apply(self, out: Tensor, x: Tensor, tokens: int) -> None:
        inner = self._inner(tokens)
        self._gate_up.gated(inner, x, self._activation, self._wide(tokens))
        self._down(out, inner)


class ExpertsBody:
    def __init__(self, shop: Workshop, spec: blocks.ExpertsSpec) -> None:
        self._ops, self._router = shop.ops, Matmul(shop, spec.router)
        self._scores = shop.buffer("scores", spec.router.outputs, torch.float32)
        self._shared_mlp = MlpBody(shop, spec.shared) if spec.shared else None
        self._shared = shop.buffer("shared", spec.router.inputs if spec.shared else 0)
        self._layer = Experts(
            *shop.weights.stacks[spec],
            count=spec.count,
            chosen=spec.chosen,
            activation=spec.activation,
            normalize=spec.normalize,
            scales=shop.weights.vectors[spec.scales] if spec.scales else None,
        )
        self._scratch = shop.scratch(self._layer)

    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None:
        self.mix(x, self.route(x, now), now)

    def route(self, x: Tensor, now: Pass) -> Tensor:
        scores = self._scores(now.tokens)
        self._router(scores, x)
        return scores

    def mix(self, x: Tensor, scores: Tensor, now: Pass) -> None:
        shared = None
        if self._shared_mlp is not None:
            shared = self._shared(now.tokens)
            self._shared_mlp.apply(shared, x, now.tokens)
        self._ops.mix_experts(x, x, scores, self._layer, shared, now.batch, self._scratch())


class ParallelBody:
    def __init__(self, shop: Workshop, spec: blocks.ParallelSpec) -> None:
        self._ops, norm, hidden = shop.ops, shop.weights.norm, spec.router_norm.width
        self._mlp, self._experts = MlpBody(shop, spec.mlp), ExpertsBody(shop, spec.experts)
        self._router_norm, self._experts_norm = norm(spec.router_norm), norm(spec.experts_norm)
        self._mlp_post_norm = norm(spec.mlp_post_norm)
        self._experts_post_norm = norm(spec.experts_post_norm)
        self._identity = norm(identity_norm(hidden))
        self._sum = shop.buffer("sum", hidden, torch.float32)

    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None:
        ops, total = self._ops, self._sum(now.tokens)
        ops.clear(total)
        self._mlp(x, now, None)
        ops.add_norm(x, total, x, self._identity, self._mlp_post_norm)
        ops.add_norm(x, now.residual, None, self._router_norm)
        scores = self._experts.route(x, now)
        ops.add_norm(x, now.residual, None, self._experts_norm)
        self._experts.mix(x, scores, now)
        ops.add_norm(x, total, x, self._identity, self._experts_post_norm)


class LayerEmbedding:
    """Makes the two terms of each layer's own input, before the first block."""

    def __init__(self, shop: Workshop, spec: blocks.LayerEmbeddingSpec) -> None:
        self._ops, self._scale = shop.ops, spec.table_scale
        self._table = shop.weights.matrices[spec.table].packed
        self._project = Matmul(shop, spec.projection)
        self._identity = shop.weights.norm(identity_norm(spec.projection.inputs))
        self._embedded = shop.buffer("layer embeddings", spec.table.inputs, torch.float32)
        self._projected = shop.buffer("layer projections", spec.table.inputs)
        self._norm, self._width = shop.weights.norm(spec.norm), spec.norm.width

    def __call__(self, x: Tensor, now: Pass, history: Tensor) -> None:
        self._ops.embed(self._embedded(now.tokens), self._table, history, now.batch, self._scale)
        self._ops.add_norm(x, now.residual, None, self._identity)
        self._project(self._projected(now.tokens), x)

    def input_of(self, layer: int, tokens: int) -> Tensor:
        """Adds the terms up, in place: once for each layer and pass."""
        columns = slice(layer * self._width, (layer + 1) * self._width)
        total, projected = self._embedded(tokens)[:, columns], self._projected(tokens)[:, columns]
        self._ops.add_norm(projected, total, projected, self._norm, self._norm, math.sqrt(0.5))
        return total


class LayerInputBody:
    def __init__(self, shop: Workshop, spec: blocks.LayerInputSpec, inputs: LayerEmbedding) -> None:
        self._ops, self._spec, self._inputs = shop.ops, spec, inputs
        self._gate, self._output = Matmul(shop, spec.gate), Matmul(shop, spec.output)
        self._inner = shop.buffer("inner", spec.output.inputs)

    def __call__(self, x: Tensor, now: Pass, cache: LayerCache | None) -> None:
        inner, own = self._inner(now.tokens), self._inputs.input_of(self._spec.index, now.tokens)
        self._gate(inner, x)
        self._ops.gate(inner, own, inner, self._spec.activation)
        self._output(x, inner)


def build_body(shop: Workshop, spec: blocks.Body, inputs: LayerEmbedding | None) -> Body:
    match spec:
        case blocks.AttentionSpec():
            return AttentionBody(shop, spec)
        case blocks.DeltaNetSpec():
            return DeltaNetBody(shop, spec)
        case blocks.MlpSpec():
            return MlpBody(shop, spec)
        case blocks.ExpertsSpec():
            return ExpertsBody(shop, spec)
        case blocks.ParallelSpec():
            return ParallelBody(shop, spec)
        case blocks.LayerInputSpec():
            assert inputs is not None
            return LayerInputBody(shop, spec, inputs)


def identity_norm(width: int) -> blocks.NormSpec:
    """A norm that changes nothing: in float32 its epsilon absorbs any mean square below 2**76."""
    return blocks.NormSpec(None, width, eps=2.0**100, factor=2.0**50)
