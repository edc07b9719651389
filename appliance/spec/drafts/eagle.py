"""Describes EAGLE-3 heads, in the layouts of the `speculators` package and of their authors."""

from pathlib import Path

from msgspec.structs import replace

from appliance.spec.blocks import AttentionSpec, MatrixSpec, NormSpec, Source
from appliance.spec.checkpoint import tensor_names
from appliance.spec.drafts.head import (
    HeadSpec,
    TapsSpec,
    as_head,
    check_fit,
    first_block,
    misfit,
    renamed,
    target_embedding,
    target_head,
)
from appliance.spec.families.registry import FAMILIES
from appliance.spec.families.rope_keys import with_one_rope_table
from appliance.spec.model import ModelSpec
from appliance.spec.settings import Settings

# A head's config is often a copy of its model's, with that `model_type`. Its layers are Llama's
# even so, and only their tensors tell whether they have Qwen's biases or norms.
_LAYER_TYPES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_TAPPED = "eagle_aux_hidden_state_layer_ids"


def is_eagle3(config: Settings) -> bool:
    architectures = "".join(config.get("architectures", list[str], [])).lower()
    return (
        config.get("speculators_model_type", str, "") == "eagle3"
        or "eagle3" in architectures
        or ("draft_vocab_size" in config and "speculators_model_type" not in config)
    )


def eagle3_head(folder: Path, config: Settings, target: ModelSpec) -> HeadSpec:
    if target.family.startswith("granite"):  # we keep its residual divided by a multiplier
        raise misfit("an EAGLE-3 head cannot read the residual of a Granite model")
    nested = "transformer_layer_config" in config
    tensors = tensor_names(folder) if any(folder.glob("*.safetensors")) else None
    layers = _layers(config.section("transformer_layer_config") if nested else config, tensors)
    hidden, vocabulary = layers.hidden_size, layers.vocab_size
    check_fit("its vocabulary's size", vocabulary, target.vocab_size)
    trained_on = config.count("target_hidden_size", hidden)
    check_fit("the hidden size that it reads", trained_on, target.hidden_size)

    # Only its tensors tell which modules it has. A plan from its config alone allows for them all.
    modules = {name.partition(".")[0] for name in tensors or ("embed_tokens", "lm_head")}
    first_layer = "midlayer." if "midlayer" in modules else "layers.0."
    first, *others = renamed(layers.blocks, "layers.0.", first_layer)
    assert isinstance(first.body, AttentionSpec)
    attention = replace(first.body, qkv=replace(first.body.qkv, inputs=2 * hidden))
    if not {"embed_tokens", "lm_head"} <= modules:
        check_fit("its hidden size", hidden, target.hidden_size)
    logits = config.count("draft_vocab_size", vocabulary, most=vocabulary)
    head = replace(layers.embedding, sources=(Source("lm_head", logits),))
    options = config.section("eagle_config").over(config.values)
    return as_head(
        layers,
        family="EAGLE-3",
        embedding=layers.embedding if "embed_tokens" in modules else target_embedding(target),
        blocks=(replace(first, norm=None, body=attention), *others),
        head=head if "lm_head" in modules or logits < vocabulary else target_head(target),
        state_size=hidden,
        taps=_taps(config, options, layers, target),
        embedding_norm=first.norm,
        state_norm=replace(layers.norm, name=f"{first_layer}hidden_norm.weight"),
        normed_residual=options.flag("norm_before_residual"),
        next_state="normed" if options.flag("norm_output") else "residual",
        token_offsets="d2t" if logits < vocabulary else None,
        spare=("d2t", "t2d", "verifier_"),
    )


def _layers(config: Settings, tensors: set[str] | None) -> ModelSpec:
    config.require("model_type", *_LAYER_TYPES)
    stated = config.get("model_type", str, "llama")

    def has(part: str) -> bool:
        return any(name.endswith(part) for name in tensors or ())

    name = "llama"
    if has("q_norm.weight") or (stated == "qwen3" and tensors is None):
        name = "qwen3"
    elif has("q_proj.bias") and not has("o_proj.bias"):
        name = "qwen2"
    family = FAMILIES[name]
    config = with_one_rope_table(config, config, {}, family)
    return family.describe(config.over(FAMILIES[stated].defaults).over(family.defaults))


def _tapped_layers(config: Settings, options: Settings, layers: int) -> list[int]:
    """Returns the layers whose inputs the head reads. `layers` stands for the last one's output.

    A list inside `eagle_config` is for SGLang, which takes it to name the layers whose outputs are
    read. The exception is a list that ends at `layers`, which can only name inputs.
    """
    named = options.get(_TAPPED, list[int], []) or [2, layers // 2, layers - 3]
    names_outputs = bool(config.section("eagle_config").values.get(_TAPPED)) and max(named) < layers
    tapped = [layer + 1 for layer in named] if names_outputs else named
    if not all(0 <= layer <= layers for layer in tapped):
        options.refuse(_TAPPED, f"the model has {layers} layers", named)
    return tapped


def _taps(config: Settings, options: Settings, layers: ModelSpec, target: ModelSpec) -> TapsSpec:
    options.require("use_aux_hidden_state", True)
    options.require("use_input_layernorm_in_first_layer", True)
    options.require("use_last_layernorm", True)
    options.require("use_mtp_layernorm", False)
    tapped = _tapped_layers(config, options, target.layers)
    if options.flag("norm_before_fc") and options.flag("fc_norm"):
        options.refuse("fc_norm", "it cannot go with norm_before_fc")

    def norm(module: str, width: int) -> NormSpec:
        return replace(layers.norm, name=f"{module}.weight", width=width)

    each, width = target.hidden_size, len(tapped) * target.hidden_size
    own_norms = (norm(f"fc_norm.{at}", each) for at in range(len(tapped)))
    return TapsSpec(
        blocks=tuple(first_block(target, layer) for layer in tapped),
        projection=MatrixSpec((Source("fc", layers.hidden_size),), width, role="qkv"),
        norm=norm("input_norm", width) if options.flag("norm_before_fc") else None,
        own_norms=tuple(own_norms) if options.flag("fc_norm") else (),
    )
