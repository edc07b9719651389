"""Self-attention over the paged KV cache."""

from torch import Tensor

from appliance.model.layers.base import ForwardPass
from appliance.model.layers.linear import Matmul
from appliance.model.workspace import Workspace
from appliance.ops.interface import Attention, LayerCache
from appliance.spec import blocks


class AttentionLayer:
    def __init__(self, workspace: Workspace, spec: blocks.AttentionSpec) -> None:
        self._ops, self._gated = workspace.ops, spec.gated
        self._into, self._output = Matmul(workspace, spec.qkv), Matmul(workspace, spec.output)
        self.reader = self._into.reader
        self._projected = workspace.buffer("wide", spec.qkv.outputs)
        self._attended = workspace.buffer("inner", spec.output.inputs)
        self._qkv_width = spec.qkv.outputs - (spec.output.inputs if spec.gated else 0)
        self._layer = Attention(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=spec.scale,
            window=spec.window,
            rope=workspace.rope(spec.rope) if spec.rope else None,
            q_norm=workspace.norm(spec.q_norm),
            k_norm=workspace.norm(spec.k_norm),
            v_norm=workspace.norm(spec.v_norm),
            stores=spec.borrows is None,
            fp8_scales=workspace.weights.kv_scales.get(spec, (0, 0)) if spec.fp8_cache else None,
            sinks=workspace.weights.vectors[spec.sinks] if spec.sinks else None,
            query_scales=workspace.query_scales(spec.query_growth) if spec.query_growth else None,
            bidirectional=spec.bidirectional,
        )

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        self.apply(x, x, forward, cache)

    def apply(self, out: Tensor, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        assert cache is not None
        projected, attended = self._projected(forward.tokens), self._attended(forward.tokens)
        qkv = projected[:, : self._qkv_width] if self._gated else projected
        self._into(projected, x)
        self._ops.rope_store(qkv, self._layer, cache, forward.batch)
        if forward.caches_only:
            return
        self._ops.attend(attended, qkv, self._layer, cache, forward.batch)
        if self._gated:
            self._ops.gate(attended, attended, projected[:, self._qkv_width :], "sigmoid")
        self._output(out, attended)
