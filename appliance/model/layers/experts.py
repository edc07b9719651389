"""A mixture of experts, alone or beside a dense MLP."""

import torch
from torch import Tensor

from appliance.model.layers.base import ForwardPass
from appliance.model.layers.linear import Matmul
from appliance.model.layers.mlp import MlpLayer
from appliance.model.workspace import Workspace
from appliance.ops.interface import Experts, LayerCache
from appliance.spec import blocks


class ExpertsLayer:
    reader = None

    def __init__(self, workspace: Workspace, spec: blocks.ExpertsSpec) -> None:
        self._ops, self._router = workspace.ops, Matmul(workspace, spec.router)
        self._scores = workspace.buffer("scores", spec.router.outputs, torch.float32)
        shared = None if spec.latent else spec.shared  # `LatentExpertsLayer` adds its own
        self._shared_mlp = MlpLayer(workspace, shared) if shared else None
        self._shared = workspace.buffer("shared", spec.router.inputs if shared else 0)
        vectors = workspace.weights.vectors
        scales = vectors[spec.scales] if spec.scales else None
        if spec.factor != 1:
            factors = torch.full((spec.count,), spec.factor, device=workspace.ops.device)
            scales = factors if scales is None else scales * factors
        self._layer = Experts(
            *workspace.weights.stacks[spec],
            count=spec.count,
            chosen=spec.chosen,
            activation=spec.activation,
            normalize=spec.normalize,
            scales=scales,
            choice_bias=vectors[spec.choice_bias] if spec.choice_bias else None,
        )
        self._scratch = workspace.scratch(self._layer)

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        self.mix(x, self.route(x, forward), forward)

    def route(self, x: Tensor, forward: ForwardPass) -> Tensor:
        scores = self._scores(forward.tokens)
        self._router(scores, x)
        return scores

    def mix(self, x: Tensor, scores: Tensor, forward: ForwardPass) -> None:
        shared = None
        if self._shared_mlp is not None:
            shared = self._shared(forward.tokens)
            self._shared_mlp.apply(shared, x, forward.tokens)
        self._ops.mix_experts(x, x, scores, self._layer, shared, forward.batch, self._scratch())


class LatentExpertsLayer:
    """The routed experts work in a narrower space. The router and the shared expert read `x`."""

    reader = None

    def __init__(self, workspace: Workspace, spec: blocks.ExpertsSpec) -> None:
        assert spec.latent is not None
        assert spec.shared is not None
        self._ops, hidden = workspace.ops, spec.router.inputs
        self._experts = ExpertsLayer(workspace, spec)
        self._shared_mlp = MlpLayer(workspace, spec.shared)
        self._into = Matmul(workspace, spec.latent.into)
        self._output = Matmul(workspace, spec.latent.output)
        self._latent = workspace.buffer("latent", spec.latent.into.outputs)
        self._sum = workspace.buffer("sum", hidden, torch.float32)

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        ops, total, latent = self._ops, self._sum(forward.tokens), self._latent(forward.tokens)
        self._into(latent, x)
        self._experts.mix(latent, self._experts.route(x, forward), forward)
        ops.clear(total)
        self._shared_mlp(x, forward, None)
        ops.add_norm(x, total, x, None)
        self._output(x, latent)
        ops.add_norm(x, total, x, None)


class ParallelLayer:
    reader = None

    def __init__(self, workspace: Workspace, spec: blocks.ParallelSpec) -> None:
        self._ops, norm, hidden = workspace.ops, workspace.weights.norm, spec.router_norm.width
        self._mlp = MlpLayer(workspace, spec.mlp)
        self._experts = ExpertsLayer(workspace, spec.experts)
        self._router_norm, self._experts_norm = norm(spec.router_norm), norm(spec.experts_norm)
        self._mlp_post_norm = norm(spec.mlp_post_norm)
        self._experts_post_norm = norm(spec.experts_post_norm)
        self._sum = workspace.buffer("sum", hidden, torch.float32)

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        ops, total = self._ops, self._sum(forward.tokens)
        ops.clear(total)
        self._mlp(x, forward, None)
        ops.add_norm(x, total, x, None, self._mlp_post_norm)
        ops.add_norm(x, forward.residual, None, self._router_norm)
        scores = self._experts.route(x, forward)
        ops.add_norm(x, forward.residual, None, self._experts_norm)
        self._experts.mix(x, scores, forward)
        ops.add_norm(x, total, x, None, self._experts_post_norm)
