"""Describes a checkpoint's multi-token prediction (MTP) head, which is one more decoder layer."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.spec.blocks import AttentionSpec, MatrixSpec, NormSpec, Source
from appliance.spec.checkpoint import tensor_names
from appliance.spec.drafts.head import (
    HeadSpec,
    as_head,
    first_block,
    renamed,
    target_embedding,
    target_head,
)
from appliance.spec.model import ModelSpec


class _Names(NamedTuple):
    """A family's names for the head's modules. Each follows `ModelSpec.mtp_prefix`."""

    layer: str
    embedding_norm: str
    state_norm: str
    join: str
    norm: str
    copies: tuple[str, ...] = ()  # these repeat the model's embedding and output head


_QWEN = _Names("layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_GLM = _Names(
    "", "enorm", "hnorm", "eh_proj", "shared_head.norm", ("embed_tokens.", "shared_head.head.")
)
_FAMILIES = {"qwen3_5": _QWEN, "qwen3_5_moe": _QWEN, "qwen3_next": _QWEN, "glm4_moe": _GLM}


def has_mtp_head(folder: Path, target: ModelSpec) -> bool:
    """Returns whether the checkpoint has an MTP head of a family that is supported."""
    return target.family in _FAMILIES and any(
        name.startswith(target.mtp_prefix) for name in tensor_names(folder)
    )


def mtp_head(target: ModelSpec) -> HeadSpec:
    if target.family not in _FAMILIES:
        raise ConfigError(
            f'engine.speculation = "mtp" needs a checkpoint with an MTP head, of the families '
            f'{", ".join(_FAMILIES)}; this one is {target.family}: use "ngram" or "draft"'
        )
    names, prefix, hidden = _FAMILIES[target.family], target.mtp_prefix, target.hidden_size
    layer = max(
        n
        for n in range(target.layers)
        if isinstance(target.blocks[first_block(target, n)].body, AttentionSpec)
    )
    blocks = target.blocks[first_block(target, layer) : first_block(target, layer + 1)]

    def norm(module: str) -> NormSpec:
        return replace(target.norm, name=f"{prefix}{module}.weight")

    return as_head(
        target,
        family=f"{target.family} MTP",
        layers=1,
        embedding=target_embedding(target),
        blocks=renamed(blocks, f"layers.{layer}.", prefix + names.layer),
        norm=norm(names.norm),
        head=target_head(target),
        state_size=hidden,
        embedding_norm=norm(names.embedding_norm),
        state_norm=norm(names.state_norm),
        join=MatrixSpec((Source(prefix + names.join, hidden),), 2 * hidden, role="qkv"),
        own_prefix=prefix,
        spare=tuple(prefix + copy for copy in names.copies),
    )
