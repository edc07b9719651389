"""A linear projection, plain or gated."""

from torch import Tensor

from appliance.model.workspace import Workspace
from appliance.ops.interface import Linear
from appliance.spec.blocks import Activation, MatrixSpec


class Matmul:
    """A matrix whose sources differ in format runs in pieces, each with its own output columns."""

    def __init__(self, workspace: Workspace, spec: MatrixSpec) -> None:
        self._ops, weights = workspace.ops, workspace.weights
        self._pieces = [weights.matrices[piece] for piece in weights.pieces.get(spec, (spec,))]
        reorders = any(piece.order is not None for piece in self._pieces)
        self._ordered = workspace.buffer("ordered", spec.inputs if reorders else 0)
        is_plain = len(self._pieces) == 1 and not reorders
        self.reader = self._pieces[0].packed if is_plain else None  # see `Ops.add_norm`

    def __call__(self, out: Tensor, x: Tensor) -> None:
        first = 0
        for packed, order in self._pieces:
            columns = out if len(self._pieces) == 1 else out.narrow(1, first, packed.outputs)
            self._ops.linear(columns, self._input(x, order), packed)
            first += packed.outputs

    def gated(
        self, out: Tensor, x: Tensor, activation: Activation, scratch: Tensor, reader: Linear | None
    ) -> None:
        if len(self._pieces) == 1:
            packed, order = self._pieces[0]
            self._ops.gated_linear(out, self._input(x, order), packed, activation, scratch, reader)
        else:
            self(scratch, x)
            gate, up = scratch.chunk(2, dim=1)
            self._ops.gate(out, up, gate, activation)

    def _input(self, x: Tensor, order: Tensor | None) -> Tensor:
        """Reorders the input for a matrix that was quantized in activation order (GPTQ's g_idx)."""
        if order is None:
            return x
        ordered = self._ordered(x.shape[0])
        self._ops.take_columns(ordered, x, order)
        return ordered
