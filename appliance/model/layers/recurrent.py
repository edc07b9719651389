"""A recurrent layer, either a gated delta net or Mamba-2, whose state each token updates."""

import torch
from torch import Tensor

from appliance.model.layers.base import ForwardPass
from appliance.model.layers.linear import Matmul
from appliance.model.loader.weights import Weights
from appliance.model.workspace import Workspace
from appliance.ops.interface import Batch, DeltaNet, LayerCache, Mamba, Recurrence
from appliance.spec.blocks import DeltaNetSpec, MambaSpec


class RecurrentLayer:
    """In a batch with drafts, the inputs are saved so that `keep` can apply the accepted ones."""

    reader = None

    def __init__(self, workspace: Workspace, spec: DeltaNetSpec | MambaSpec) -> None:
        into, gates = (
            (spec.xbcz, spec.steps) if isinstance(spec, MambaSpec) else (spec.qkvz, spec.gates)
        )
        self._ops, self._layer = workspace.ops, _recurrence(workspace.weights, spec)
        self._into, self._into_gates = Matmul(workspace, into), Matmul(workspace, gates)
        self._output = Matmul(workspace, spec.output)
        self._shared = (
            workspace.buffer("wide", into.outputs),
            workspace.buffer("scores", gates.outputs, torch.float32),
        )
        self._saved = (
            workspace.draft_buffer(into.outputs),
            workspace.draft_buffer(gates.outputs, torch.float32),
        )
        self._outputs = workspace.buffer("inner", spec.output.inputs)
        self._scratch = workspace.scratch(self._layer)

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        assert cache is not None
        batch, outputs = forward.batch, self._outputs(forward.tokens)
        projected, gates = self._inputs(batch)
        self._into(projected, x)
        self._into_gates(gates, x)
        self._ops.recur(outputs, projected, gates, self._layer, cache, batch, self._scratch())
        self._output(x, outputs)

    def keep(self, batch: Batch, cache: LayerCache, kept: Tensor) -> None:
        self._ops.keep(*self._inputs(batch), self._layer, cache, batch, kept, self._scratch())

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        projected, gates = self._shared if batch.drafted is None else self._saved
        return projected(len(batch.positions)), gates(len(batch.positions))


def _recurrence(weights: Weights, spec: DeltaNetSpec | MambaSpec) -> Recurrence:
    vectors, norm = weights.vectors, weights.norm(spec.norm)
    taps, decay = vectors[spec.taps].squeeze(1).T.contiguous(), -vectors[spec.log_decay].exp()
    if isinstance(spec, DeltaNetSpec):
        sizes = spec.key_heads, spec.value_heads, spec.key_size, spec.value_size
        return DeltaNet(*sizes, taps, decay, vectors[spec.decay_bias], norm)
    sizes = spec.heads, spec.groups, spec.head_size, spec.state_size
    taps_bias = vectors[spec.taps_bias] if spec.taps_bias else torch.zeros_like(taps[0])
    return Mamba(*sizes, taps, taps_bias, decay, vectors[spec.step_bias], vectors[spec.skip], norm)
