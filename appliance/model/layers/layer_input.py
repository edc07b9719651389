"""Gemma 4's per-layer embeddings, and the layer that feeds each one in."""

import math

import torch
from torch import Tensor

from appliance.model.layers.base import ForwardPass
from appliance.model.layers.linear import Matmul
from appliance.model.workspace import Workspace
from appliance.ops.interface import Batch, LayerCache
from appliance.spec import ModelSpec, blocks


class LayerEmbedding:
    """Computes the two terms of every layer's input, once before the first block."""

    def __init__(self, workspace: Workspace, model: ModelSpec) -> None:
        spec = model.layer_embedding
        assert spec is not None
        self._ops, self._scale = workspace.ops, spec.table_scale
        self._table = workspace.weights.matrices[spec.table].packed
        self._project = Matmul(workspace, spec.projection)
        self._embedded = workspace.buffer("layer embeddings", spec.table.inputs, torch.float32)
        self._projected = workspace.buffer("layer projections", spec.table.inputs)
        self._norm, self._width = workspace.weights.norm(spec.norm), spec.norm.width
        if model.vision is not None:
            self._image_embedding = self._embedding_of(model.vision.layer_input_token)

    def _embedding_of(self, token: int) -> Tensor:
        ops = self._ops
        zero, bounds = (torch.arange(n, dtype=torch.int32, device=ops.device) for n in (1, 2))
        embedding = torch.empty(1, self._table.inputs, device=ops.device)
        batch = Batch(zero, bounds, bounds[1:], zero, zero, zero)
        ops.embed(embedding, self._table, (zero + token).view(1, 1), batch, self._scale)
        return embedding

    def __call__(self, x: Tensor, forward: ForwardPass, history: Tensor) -> None:
        embedded = self._embedded(forward.tokens)
        self._ops.embed(embedded, self._table, history, forward.batch, self._scale)
        if forward.images is not None:
            embedded[forward.images.tokens] = self._image_embedding
        self._ops.add_norm(x, forward.residual, None, norm=None)
        self._project(self._projected(forward.tokens), x)

    def input_of(self, layer: int, tokens: int) -> Tensor:
        """Adds a layer's two terms in place, so call it only once for each layer and pass."""
        columns = slice(layer * self._width, (layer + 1) * self._width)
        total, projected = self._embedded(tokens)[:, columns], self._projected(tokens)[:, columns]
        self._ops.add_norm(projected, total, projected, self._norm, self._norm, math.sqrt(0.5))
        return total


class InputLayer:
    reader = None

    def __init__(
        self, workspace: Workspace, spec: blocks.LayerInputSpec, inputs: LayerEmbedding
    ) -> None:
        self._ops, self._spec, self._inputs = workspace.ops, spec, inputs
        self._gate, self._output = Matmul(workspace, spec.gate), Matmul(workspace, spec.output)
        self._inner = workspace.buffer("inner", spec.output.inputs)

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        inner = self._inner(forward.tokens)
        own = self._inputs.input_of(self._spec.index, forward.tokens)
        self._gate(inner, x)
        self._ops.gate(inner, own, inner, self._spec.activation)
        self._output(x, inner)
