"""Reads config.json into a ModelSpec, by the family that its `model_type` names."""

import dataclasses
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.spec.checkpoint import tensor_names
from appliance.spec.families import gemma, glm, gpt_oss, granite, llama, muse, nemotron, phi, qwen
from appliance.spec.families.parts import Family
from appliance.spec.families.rope_keys import ROPE_KEYS, with_one_rope_table
from appliance.spec.model import ModelSpec
from appliance.spec.overrides import Table, merged, read_with_overrides
from appliance.spec.quantizers.declaration import read_formats
from appliance.spec.settings import Settings

FAMILIES: dict[str, Family] = {  # by `model_type`, without any "_text" suffix
    name: family
    for module in (llama, qwen, gemma, gpt_oss, nemotron, granite, glm, phi, muse)
    for name, family in module.FAMILIES.items()
}
# These keys would change the result, unless they have one of the values listed here.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
}
# Each of these multimodal models holds a language model as `text_config`, of this type by default.
_WRAPPERS = {"mistral3": "mistral", "idefics3": "llama"} | {
    name: name
    for name in FAMILIES
    if name.startswith(("gemma", "muse", "qwen3_5")) or "_vl" in name
}
_TIED = "tie_word_embeddings"


def load_spec(folder: Path, overrides: Table | None = None) -> ModelSpec:
    """Describes the model in a folder. `overrides` is `model.config_overrides`."""
    path = folder / "config.json"
    if not path.exists():
        hint = (
            "it is not a model in the Hugging Face layout" if folder.is_dir() else "no such folder"
        )
        raise ConfigError(f"{path} is missing: {hint}")
    return read_with_overrides(partial(_describe, Settings.read(path)), overrides or {})


def _describe(outer: Settings, overrides: Table) -> ModelSpec:
    name = outer.get("model_type", str)
    is_wrapped = name in _WRAPPERS and "text_config" in outer  # Qwen2.5-VL is published flat
    text = outer.section("text_config") if is_wrapped else outer
    others = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
    text = dataclasses.replace(text, values=merged(text.values, others))
    outer = outer if is_wrapped else text

    name = text.get("model_type", str, _WRAPPERS.get(name)).removesuffix("_text")
    if name not in FAMILIES:
        text.refuse("model_type", f"the supported ones are {', '.join(FAMILIES)}")
    for architecture in outer.get("architectures", list[str], []):
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            outer.refuse("architectures", "only models that generate text can be served")
    outer.require("quantization")  # MLX writes this key

    family = FAMILIES[name]
    config = with_one_rope_table(text, outer, overrides, family).over(family.defaults)
    for key, allowed in _NEUTRAL.items():
        if key not in family.reads:
            config.require(key, *allowed)
    formats = read_formats(outer.path.parent, outer, text)
    spec = family.describe(config)
    dtypes = [part.get(key, str, "") for part in (outer, text) for key in ("dtype", "torch_dtype")]
    half = next(filter(None, dtypes), None) == "float16"
    # transformers saves a tie in Qwen3-VL-MoE's `text_config`, but ignores it when it loads.
    tying = [outer] if name == "qwen3_vl_moe" else [outer, text]
    return replace(
        spec,
        family=name,
        dtype="float16" if half and spec.fits_float16 else "bfloat16",
        head=None if _is_tied(tying, family) else spec.head,
        formats=formats,
    )


def _is_tied(configs: list[Settings], family: Family) -> bool:
    """Returns whether the output head is the embedding table.

    transformers saves each config's default, so a wrapper may claim a tie that its `text_config`
    denies. Then the tensors decide. If there are none yet, the memory plan allows for a head.
    """
    stated = [config.flag(_TIED) for config in configs if _TIED in config]
    if stated != [True, False]:
        return any(stated) if stated else bool(family.defaults.get(_TIED))
    folder = configs[0].path.parent
    has_tensors = any(folder.glob("*.safetensors"))
    return has_tensors and not any(name.startswith("lm_head.") for name in tensor_names(folder))
