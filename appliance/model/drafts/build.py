"""Builds the decoders of a model and of its draft."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.capacity.pools import Capacity
from appliance.config import Quantization
from appliance.errors import ConfigError
from appliance.model.decoder import Decoder
from appliance.model.drafts.coarse_head import load_coarse_head
from appliance.model.drafts.decoder import DraftDecoder
from appliance.model.drafts.head import HeadDecoder
from appliance.model.loader.reader import read
from appliance.model.loader.weights import Weights, load_weights
from appliance.ops.interface import Linear, Ops
from appliance.spec import ModelSpec
from appliance.spec.drafts.head import HeadSpec, target_embedding, target_head
from appliance.spec.drafts.models import Models, token_offsets


class Draft(NamedTuple):
    spec: ModelSpec
    weights: Weights
    tokens: Tensor | None = None  # each logit's token, if the draft has a reduced vocabulary
    coarse_head: Linear | None = None  # see `Models.coarse_head`


def load_draft(
    folder: Path,
    models: Models,
    ops: Ops,
    dtype: torch.dtype,
    quantization: Quantization,
    progress: Callable[..., None] = lambda *_: None,
    target_folder: Path | None = None,
) -> Draft:
    """Loads the draft in `folder`, which is also the target's unless `target_folder` is given."""
    assert models.draft is not None
    quantization = models.draft_quantization(quantization)
    weights = load_weights(folder, models.draft, ops, dtype, quantization, progress)
    coarse_head = None
    if head := models.coarse_head():
        stored = (
            (target_folder or folder, models.target) if head.borrowed else (folder, models.draft)
        )
        coarse_head = load_coarse_head(*stored, ops, dtype)
    tokens = None
    if offsets := token_offsets(folder, models):
        tokens = torch.arange(offsets.shape[0]) + read(offsets).long()
        if tokens.min() < 0 or tokens.max() >= models.target.vocab_size:
            raise ConfigError(
                f"{offsets.path}: {offsets.name} names tokens that the model does not have"
            )
    return Draft(models.draft, weights, tokens, coarse_head)


def build_decoders(
    target_spec: ModelSpec, weights: Weights, draft: Draft | None, ops: Ops, limits: Capacity
) -> tuple[Decoder, DraftDecoder | None]:
    spec = draft and draft.spec
    models = Models(target_spec, spec)
    target = Decoder(
        models.target,
        weights,
        ops,
        max_tokens=limits.max_step_tokens,
        max_logit_rows=limits.max_logit_rows,
        max_context=limits.max_context,
        max_drafted_tokens=limits.max_drafted_tokens,
        taps=(spec.taps.blocks if spec.taps else ()) if isinstance(spec, HeadSpec) else None,
    )
    if draft is None:
        return target, None
    borrowed = {
        target_embedding(models.target): weights.matrices[models.target.embedding],
        target_head(models.target): weights.matrices[weights.head],
    }
    own = replace(draft.weights, matrices={**draft.weights.matrices, **borrowed})
    workspace = target.workspace.beside(own)
    decoder = (
        HeadDecoder(models, workspace, target, limits.max_rows)
        if isinstance(spec, HeadSpec)
        else DraftDecoder(models, workspace)
    )
    decoder.adapt_head(draft.tokens, draft.coarse_head, limits.max_drafting_rows)
    return target, decoder
