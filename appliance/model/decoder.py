"""The forward pass of every family's decoder, written once in terms of `Ops`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.model.layers.base import ForwardPass, ImageTokens, Layer
from appliance.model.layers.build import build_layer
from appliance.model.layers.layer_input import LayerEmbedding
from appliance.model.layers.linear import Matmul
from appliance.model.layers.recurrent import RecurrentLayer
from appliance.model.loader.weights import Weights
from appliance.model.workspace import Workspace
from appliance.ops.interface import Batch, LayerCache, Linear, Norm, Ops
from appliance.spec import ModelSpec
from appliance.spec.model import CachePlace, own_state


class _Block(NamedTuple):
    body: Layer
    post_norm: Norm | None
    scale: float
    next_norm: Norm | None  # the next block's or the head's norm, which is fused with the addition
    next_reader: Linear | None


class Decoder:
    """All buffers are allocated up front, and `forward` uses only `Ops`, so it can be captured."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        ops: Ops,
        *,
        max_tokens: int,
        max_logit_rows: int,
        max_context: int,
        max_drafted_tokens: int = 0,
        taps: Sequence[int] | None = None,
    ) -> None:
        """A draft head reads the inputs of the blocks in `taps`, or the output if that is empty."""
        tokens = max(max_tokens, max_logit_rows)
        mrope_rows = tokens if spec.vision and spec.vision.rope_axes else 0
        workspace = Workspace(weights, ops, tokens, max_context, max_drafted_tokens, mrope_rows)
        self._build(spec, workspace, taps)
        # Only recurrent layers need `Batch.drafted`, in batches of up to this many tokens.
        self.max_drafted_tokens = max_drafted_tokens if self._recurrent else 0

    def _build(
        self, spec: ModelSpec, workspace: Workspace, taps: Sequence[int] | None, x_name: str = "x"
    ) -> None:
        self.spec, self._ops, self.workspace = spec, workspace.ops, workspace
        weights, hidden = workspace.weights, spec.hidden_size
        self._taps = taps
        self._tapped = workspace.buffer("tapped", len(taps or ()) * hidden)
        self._residual = workspace.buffer("residual", hidden, torch.float32)
        self._x, self._chosen = workspace.buffer(x_name, hidden), workspace.buffer("inner", hidden)
        self._embedding = weights.matrices[spec.embedding].packed
        self._input_norm = workspace.norm(spec.input_norm)
        self._inputs = LayerEmbedding(workspace, spec) if spec.layer_embedding else None
        # Deepstack adds an image token's n-th further embedding after the two blocks of layer n.
        embeddings = spec.vision.encoder.embeddings if spec.vision else 1
        self._deepstack = {2 * which - 1: which for which in range(1, embeddings)}
        self._head = Matmul(workspace, weights.head)
        norms = [block.norm for block in spec.blocks]
        self._first_norm, *next_norms = (workspace.norm(norm) for norm in (*norms, spec.norm))
        bodies = [build_layer(workspace, block.body, self._inputs) for block in spec.blocks]
        self._first_reader, *next_readers = (*(body.reader for body in bodies), None)
        self._blocks = [
            _Block(
                body,
                workspace.norm(block.post_norm),
                float(weights.vectors[block.scale]) if block.scale else 1.0,
                next_norm,
                reader,
            )
            for block, body, next_norm, reader in zip(
                spec.blocks, bodies, next_norms, next_readers, strict=True
            )
        ]
        writers = (i for i, block in enumerate(spec.blocks) if own_state(block.body))
        self._last_writer = max(writers, default=None)
        self._recurrent = {i: b for i, b in enumerate(bodies) if isinstance(b, RecurrentLayer)}
        self._caches: dict[int, LayerCache] = {}
        self._history: Tensor | None = None
        workspace.allocate()

    def bind(self, pools: Sequence[Tensor], tables: Sequence[Tensor], history: Tensor) -> None:
        """Takes a pool and a table for each of the spec's cache kinds, and every row's tokens."""
        self._history = history
        self._caches = {
            index: LayerCache(pools[at.kind].narrow(1, at.offset, at.size), tables[at.kind])
            for index, at in self._places().items()
        }

    def _places(self) -> Mapping[int, CachePlace]:
        return self.spec.cache_layout()[1]

    def unbind(self) -> None:
        """Drops the bound tensors, so that they are freed before new ones are allocated."""
        self._history, self._caches = None, {}

    def forward(self, batch: Batch, logits: Tensor) -> None:
        """Writes the batch's state to the cache, and the float32 `logits` of its `logit_tokens`."""
        self.run_blocks(batch, for_logits=logits.shape[0] > 0)
        self.run_head(batch, logits)

    def forward_images(self, batch: Batch, images: ImageTokens, logits: Tensor) -> None:
        """Does what `forward` does, for a batch with image tokens. It cannot be captured."""
        self._embed_and_run(batch, images, for_logits=logits.shape[0] > 0)
        self.run_head(batch, logits)

    def run_blocks(self, batch: Batch, *, for_logits: bool = True) -> None:
        """Runs the first part of `forward`, which does not depend on which tokens get logits."""
        self._embed_and_run(batch, None, for_logits=for_logits)

    def _embed_and_run(self, batch: Batch, images: ImageTokens | None, *, for_logits: bool) -> None:
        assert self._history is not None, "bind comes first"
        ops, tokens = self._ops, batch.positions.shape[0]
        x, residual = self._x(tokens), self._residual(tokens)
        forward = ForwardPass(batch, tokens, residual, images=images)

        ops.embed(residual, self._embedding, self._history, batch, self.spec.embedding_scale)
        for image_tokens, embeddings in images.embeddings(0) if images else ():
            residual[image_tokens] = embeddings
        if self._inputs is not None:
            self._inputs(x, forward, self._history)
        normed = None
        if self._input_norm is not None:  # the residual starts as the normalized embedding
            ops.add_norm(normed := x, residual, None, self._input_norm)
            ops.clear(residual)
        ops.add_norm(x, residual, normed, self._first_norm, reader=self._first_reader)
        self._run_layers(forward, for_logits=for_logits or self._taps is not None)

    def _run_layers(self, forward: ForwardPass, *, for_logits: bool) -> None:
        x, residual = self._x(forward.tokens), forward.residual
        for index, (body, post_norm, scale, next_norm, reader) in enumerate(self._blocks):
            if index == self._last_writer and not for_logits:  # later blocks cache nothing
                body(x, forward._replace(caches_only=True), self._caches[index])
                return
            body(x, forward, self._caches.get(index))
            self._tap(index, forward)
            if forward.images and index in self._deepstack:
                for tokens, embeddings in forward.images.embeddings(self._deepstack[index]):
                    residual.index_add_(0, tokens, embeddings)
            self._ops.add_norm(x, residual, x, next_norm, post_norm, scale, reader)
        self._tap(len(self._blocks), forward)

    def _tap(self, block: int, forward: ForwardPass) -> None:
        """Saves the residual for a draft head. It must still be the input of `block`."""
        hidden = self.spec.hidden_size
        for part, tapped in enumerate(self._taps or ()):
            if tapped == block:
                out = self._tapped(forward.tokens).narrow(1, part * hidden, hidden)
                self._ops.add_norm(out, forward.residual, None, None)

    def hidden(self, tokens: int) -> Tensor:
        """Returns the hidden states of the last pass that a draft head reads."""
        return self._tapped(tokens) if self._taps else self._x(tokens)

    def keep(self, batch: Batch, kept: Tensor) -> None:
        """After a pass with drafts, advances the recurrent states over the accepted ones."""
        for index, layer in self._recurrent.items():
            layer.keep(batch, self._caches[index], kept)

    def run_head(self, batch: Batch, logits: Tensor) -> None:
        if logits.shape[0] == 0:
            return
        chosen = self._chosen(logits.shape[0])
        self._ops.take(chosen, self._x(batch.positions.shape[0]), batch.logit_tokens)
        self._head(logits, chosen)
        if self.spec.logit_cap:
            self._ops.soft_cap(logits, self.spec.logit_cap)
