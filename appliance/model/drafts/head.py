"""The forward pass of every kind of draft head."""

from dataclasses import replace

import torch
from torch import Tensor

from appliance.model.decoder import Decoder
from appliance.model.drafts.decoder import DraftDecoder
from appliance.model.layers.attention import AttentionLayer
from appliance.model.layers.base import ForwardPass
from appliance.model.layers.linear import Matmul
from appliance.model.workspace import Buffer, Workspace
from appliance.ops.interface import Batch, LayerCache
from appliance.spec.blocks import MatrixSpec
from appliance.spec.drafts.head import HeadSpec, TapsSpec
from appliance.spec.drafts.models import Models


class HeadDecoder(DraftDecoder):
    """At position p, a head reads p's hidden state and token p + 1, and predicts token p + 2.

    Call `follow` after each pass of the target. Each `forward` then drafts one token per sequence.
    It reads the sequence's hidden state from `carried`, and leaves the next one there.
    """

    def __init__(self, models: Models, workspace: Workspace, target: Decoder, rows: int) -> None:
        spec, ops = models.draft, workspace.ops
        assert isinstance(spec, HeadSpec)
        self._normed_residual, self._next_state = spec.normed_residual, spec.next_state
        self._embedding_width = width = spec.embedding.inputs
        self._embedding_norm = workspace.norm(spec.embedding_norm)
        self._state_norm = workspace.norm(spec.state_norm)
        self._join = Matmul(workspace, spec.join) if spec.join else None
        self._state_out = None
        if isinstance(spec.next_state, MatrixSpec):
            self._state_out = Matmul(workspace, spec.next_state)
        self._target = target
        self._reduce = _Taps(workspace, spec.taps, target) if spec.taps else None
        self._floats = workspace.buffer("floats", max(width, spec.state_size), torch.float32)
        self._joined = workspace.buffer("joined", width + spec.state_size)
        self._state = workspace.buffer("state", spec.state_size)
        self._token_positions: Tensor | None = None
        self.carried = torch.zeros(rows, spec.state_size, dtype=ops.dtype, device=ops.device)
        # The target's hidden states are still in its buffer `x`, so the head needs its own.
        super().__init__(models, workspace, x_name="head x")
        self.has_own_cache = self._last_writer is not None
        if self._join is None:
            first = self._blocks[0]
            assert isinstance(first.body, AttentionLayer)
            self._blocks[0] = first._replace(body=_JoinedAttention(first.body, self._joined))

    def read_tokens_at(self, positions: Tensor) -> None:
        """Takes the tensor that tells `forward` the position of each sequence's input token."""
        self._token_positions = positions

    def target_states(self, tokens: int) -> Tensor:
        """Returns the hidden states of the target's last pass. Call `follow` first."""
        return self._state(tokens) if self._reduce else self._target.hidden(tokens)

    def follow(self, batch: Batch) -> None:
        """Caches the head's KV for the target's last batch, whose next tokens must be known."""
        assert self._history is not None, "bind comes first"
        tokens = len(batch.positions)
        if self._reduce:
            self._reduce(self._state(tokens))
        if self.has_own_cache:
            forward = ForwardPass(batch, tokens, self._residual(tokens))
            self._read(forward, self.target_states(tokens), self._history[:, 1:], batch)
            self._run_layers(forward, for_logits=False)

    def run_blocks(self, batch: Batch, *, for_logits: bool = True) -> None:
        assert self._history is not None, "bind comes first"
        assert self._token_positions is not None
        ops, tokens = self._ops, len(batch.positions)
        forward, state = ForwardPass(batch, tokens, self._residual(tokens)), self._state(tokens)
        ops.take(state, self.carried, batch.rows)
        token_batch = replace(batch, positions=self._token_positions[:tokens])
        self._read(forward, state, self._history, token_batch)
        self._run_layers(forward, for_logits=True)
        if self._state_out:
            self._state_out(state, self._x(tokens))
        elif self._next_state == "residual":
            ops.add_norm(state, forward.residual, None, None)
        else:
            state = self._x(tokens)
        ops.put_rows(self.carried, batch.token_rows, state)

    def _read(self, forward: ForwardPass, state: Tensor, history: Tensor, at: Batch) -> None:
        """Makes the input of the first block, from `state` and the tokens at `at`'s positions."""
        ops, tokens, residual = self._ops, forward.tokens, forward.residual
        joined, floats, width = self._joined(tokens), self._floats(tokens), self._embedding_width
        ops.embed(floats[:, :width], self._embedding, history, at, self.spec.embedding_scale)
        ops.add_norm(joined[:, :width], floats[:, :width], None, self._embedding_norm)
        ops.clear(residual)
        if self._join:
            x = self._x(tokens)
            ops.clear(floats)
            ops.add_norm(joined[:, width:], floats[:, : state.shape[1]], state, self._state_norm)
            self._join(x, joined)
            ops.add_norm(x, residual, x, self._first_norm, reader=self._first_reader)
        elif self._normed_residual:
            ops.add_norm(joined[:, width:], residual, state, None, self._state_norm)
        else:
            ops.add_norm(joined[:, width:], residual, state, self._state_norm)


class _Taps:
    """Projects the hidden states of several target layers to the one that EAGLE-3 reads."""

    def __init__(self, workspace: Workspace, spec: TapsSpec, target: Decoder) -> None:
        self._ops, self._target = workspace.ops, target
        self._project = Matmul(workspace, spec.projection)
        self._norms = [*map(workspace.weights.norm, [spec.norm] if spec.norm else spec.own_norms)]
        width = spec.projection.inputs if self._norms else 0
        self._floats = workspace.buffer("floats", width, torch.float32)

    def __call__(self, out: Tensor) -> None:
        tapped = self._target.hidden(len(out))
        if self._norms:
            floats, parts = self._floats(len(out)), len(self._norms)
            self._ops.clear(floats)
            for part, sums, norm in zip(
                tapped.chunk(parts, 1), floats.chunk(parts, 1), self._norms, strict=True
            ):
                self._ops.add_norm(part, sums, part, norm)
        self._project(out, tapped)


class _JoinedAttention:
    """EAGLE-3's first attention layer reads the embedding and the hidden state, not `x`."""

    reader = None

    def __init__(self, attention: AttentionLayer, joined: Buffer) -> None:
        self._attention, self._joined = attention, joined

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None:
        self._attention.apply(x, self._joined(forward.tokens), forward, cache)
