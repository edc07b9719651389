"""Describes Gemma 4's assistant models, whose few layers attend to the target's KV cache."""

import dataclasses

from msgspec.structs import replace

from appliance.spec.blocks import AttentionSpec, BlockSpec, MatrixSpec, Source
from appliance.spec.drafts.head import HeadSpec, as_head, check_fit, misfit, target_embedding
from appliance.spec.families.registry import FAMILIES
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings

ASSISTANT_TYPES = {"gemma4_assistant": "gemma4", "gemma4_unified_assistant": "gemma4_unified"}


def assistant_head(config: Settings, target: ModelSpec) -> HeadSpec:
    check_fit("its family", "gemma4", target.family.removesuffix("_unified"))
    family = FAMILIES[ASSISTANT_TYPES[config.get("model_type", str)]]
    text = config.section("text_config")
    text.require("hidden_size_per_layer_input", 0)
    text.require("num_kv_shared_layers", 0, text.count("num_hidden_layers"))
    alone = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    layers = family.describe(
        dataclasses.replace(text, values={**family.defaults, **text.values, **alone})
    )
    hidden, state = layers.hidden_size, config.count("backbone_hidden_size")
    check_fit("its backbone_hidden_size", state, target.hidden_size)
    check_fit("its vocabulary's size", layers.vocab_size, target.vocab_size)
    tied = config.flag("tie_word_embeddings", True)
    return as_head(
        layers,
        family="Gemma 4 assistant",
        embedding=target_embedding(target),
        embedding_scale=target.embedding_scale,
        blocks=tuple(_borrowing(block, target) for block in layers.blocks),
        head=layers.embedding if tied else layers.head,
        logit_cap=0.0,
        state_size=state,
        join=MatrixSpec((Source("pre_projection", hidden),), 2 * state, role="qkv"),
        next_state=MatrixSpec((Source("post_projection", state),), hidden, role="qkv"),
        # The centroids only choose which of the logits to compute, and we compute them all.
        spare=("masked_embedding.", "lm_head." if tied else "embed_tokens."),
    )


def _borrowing(block: BlockSpec, target: ModelSpec) -> BlockSpec:
    """Makes an attention layer read the KV of the target's last layer that has the same RoPE.

    That KV lacks the newest token. So the layer runs at the position before that token, and makes
    up for it with a RoPE that starts at 1 and a window that is one token shorter.
    """
    own = block.body
    if not isinstance(own, AttentionSpec):
        return block
    assert own.rope is not None
    lenders = {
        body.rope: (index, body)
        for index, body in enumerate(block.body for block in target.blocks)
        if isinstance(body, AttentionSpec) and body.borrows is None
    }
    if own.rope not in lenders:
        raise misfit(f"no layer of the model has the RoPE of its {own.module}")
    index, lender = lenders[own.rope]
    check_fit("a layer's head size", own.head_size, lender.head_size)
    check_fit("a layer's count of KV heads", own.kv_heads, lender.kv_heads)
    borrowing = replace(
        own,
        window=max(lender.window - 1, 0),
        rope=replace(own.rope, first_position=1),
        qkv=replace(own.qkv, sources=own.qkv.sources[:1]),
        k_norm=None,
        v_norm=None,
        borrows=index,
    )
    return replace(block, body=borrowing)
