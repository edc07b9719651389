"""Adds to `packed/` tiny checkpoints that llmcompressor, ModelOpt and AutoRound wrote.

Beside each is expected.json, the logprobs that transformers gives with the weights that the same
tool dequantizes from it. The tools are not dependencies of the project. To run this:

    pip install llmcompressor==0.15.0 nvidia-modelopt==0.49.0 auto-round==0.16.1
    python -m tests.model.loader.make_exported [NAME ...]
"""

import copy
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.model.loader.make_packed import FOLDER, TOKENS
from tests.support.checkpoints import load_model, make_model, reference_logprobs, save_model

KEPT_WIDE = ["lm_head", "re:.*[.](gate|router|shared_expert_gate)$", "re:.*visual.*"]


def llmcompressor(source, folder, *, schemes, ignore=KEPT_WIDE):
    """`schemes` has the targets of each preset. Returns the model with dequantized weights."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {name: preset_name_to_scheme(name, targets) for name, targets in schemes.items()}
    for scheme in groups.values():
        if scheme.weights.group_size == 128:  # which does not divide the inputs of these models
            scheme.weights = scheme.weights.model_copy(update={"group_size": 64})
    model = load_model(source).bfloat16()
    calibration = {}
    if any(
        s.input_activations and s.input_activations.dynamic is not True for s in groups.values()
    ):
        calibration["dataset"] = torch.utils.data.DataLoader([{"input_ids": torch.tensor(TOKENS)}])
        calibration["pipeline"] = "basic"
    recipe = QuantizationModifier(config_groups=groups, ignore=ignore)
    oneshot(model=model, recipe=recipe, processor=str(source), **calibration)
    model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return model.apply(disable_quantization).float()


def modelopt(source, folder, *, preset, others=None):
    """`others` gives the modules that match a wildcard the quantizers of another preset."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(quantization, preset))
    for modules, other in (others or {}).items():
        for entry in getattr(quantization, other)["quant_cfg"]:
            if "cfg" in entry:
                name = modules + entry["quantizer_name"]
                config["quant_cfg"].append(entry | {"quantizer_name": name, "enable": True})
    config["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    model = load_model(source).bfloat16()
    quantization.quantize(model, config, lambda model: model(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=folder)

    stored = load_file(folder / "model.safetensors")
    names = [name for name in stored if not re.search(r"(weight|input|\.[kv])_scale", name)]
    plain = _stacked({name: _dequantized(name, stored).contiguous() for name in names})
    with tempfile.TemporaryDirectory() as twin:
        shutil.copy(source / "config.json", twin)
        save_file(plain, Path(twin, "model.safetensors"))
        return load_model(Path(twin))


def autoround(source, folder, *, form="auto_round", **scheme):
    """Rounds to the nearest code, since tuning would change the values and not their format."""
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

    with tempfile.TemporaryDirectory() as work:
        model, tokenizer = load_model(source).bfloat16(), AutoTokenizer.from_pretrained(source)
        calibration = {"dataset": [torch.tensor([TOKENS])], "nsamples": 1, "seqlen": len(TOKENS)}
        tool = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **calibration, **scheme)
        tool.quantize_and_save(work, format=form)
        shutil.copytree(next(Path(work).rglob("config.json")).parent, folder)
    backend = AutoRoundConfig(backend="torch" if "scheme" not in scheme else "auto")
    packed = AutoModelForCausalLM.from_pretrained(folder, quantization_config=backend)
    return with_weights_of(packed, load_model(source))


@torch.no_grad()
def with_weights_of(packed, plain):
    """Gives `plain` the weights of a quantized model, as that model's own modules apply them."""
    stored = packed.state_dict()
    for name, module in plain.named_modules():
        theirs = packed.get_submodule(name) if hasattr(module, "weight") else None
        if theirs is None:
            continue
        if f"{name}.weight" in stored and stored[f"{name}.weight"].itemsize > 1:
            module.weight.copy_(stored[f"{name}.weight"])
        elif hasattr(theirs, "dequant_weight_online"):  # its forward pass would round the input
            module.weight.copy_(theirs.dequant_weight_online())
        else:
            module.weight.copy_(theirs(torch.eye(module.in_features, dtype=packed.dtype)).T)
    return plain


def _stacked(tensors):
    """In several families transformers loads experts only as stacks."""
    for name in [name for name in tensors if name.endswith(".experts.0.gate_proj.weight")]:
        stack = name.removesuffix(".0.gate_proj.weight")
        gates, ups, downs = (
            torch.stack([tensors.pop(key) for key in sorted(tensors) if re.match(pattern, key)])
            for pattern in (rf"{stack}\.\d\.{kind}_proj" for kind in ("gate", "up", "down"))
        )
        tensors[f"{stack}.gate_up_proj"] = torch.cat([gates, ups], dim=1)
        tensors[f"{stack}.down_proj"] = downs
    return tensors


def _dequantized(name, stored):
    from modelopt.torch.quantization import qtensor

    codes, prefix = stored[name], name if name.endswith("weight") else f"{name}_weight"
    if f"{prefix}_scale" not in stored:
        return codes.float()
    scale, overall = stored[f"{prefix}_scale"], stored.get(f"{prefix}_scale_2")
    if codes.dtype != torch.uint8:
        if scale.ndim == 4:
            blocks = qtensor.FP8QTensor(codes.shape, torch.float32, codes)
            return blocks.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
        return codes.float() * (scale.unsqueeze(1) if scale.ndim == 1 else scale)
    is_transposed = codes.ndim == 3  # gpt-oss's experts
    if is_transposed:
        codes, scale = codes.mT.contiguous(), scale.mT.contiguous()
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if overall is None:
        weight = qtensor.MXFP4QTensor(shape, torch.float32, codes)
        return weight.dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32}).view(shape)
    weight = qtensor.NVFP4QTensor(shape, torch.float32, codes)
    values = weight.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
    return values.mT if is_transposed else values


def everywhere(preset):
    return partial(llmcompressor, schemes={preset: ["Linear"]})


# Queries differ from keys and values, and a gate from its up projection.
MIXTURE = {
    "NVFP4A16": ["Linear"],
    "FP8_DYNAMIC": ["re:.*[qo]_proj$"],
    "W8A16": ["re:.*[kv]_proj$"],
    "MXFP4A16": ["re:.*gate_proj$"],
    "W8A8": ["re:.*up_proj$"],
}
LAYER_CONFIG = {
    "q_proj": {"bits": 8},
    "model.layers.0.mlp.up_proj": {"bits": 16},
    "down_proj": {"group_size": 64},
}
EXPORTS = {
    "llmcompressor-nvfp4": ("llama", everywhere("NVFP4")),
    "llmcompressor-mxfp4": ("llama", everywhere("MXFP4")),
    "llmcompressor-w8a8": ("llama", everywhere("W8A8")),
    "llmcompressor-w8a16": ("llama", everywhere("W8A16")),
    "llmcompressor-mixture": ("llama", partial(llmcompressor, schemes=MIXTURE, ignore=[])),
    "llmcompressor-nvfp4-experts": ("qwen3_moe", everywhere("NVFP4A16")),
    "modelopt-fp8": ("llama", partial(modelopt, preset="FP8_DEFAULT_CFG")),
    "modelopt-fp8-channel": ("llama", partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG")),
    "modelopt-fp8-block": ("llama", partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG")),
    "modelopt-w8a16": ("llama", partial(modelopt, preset="INT8_WEIGHT_ONLY_CFG")),
    "modelopt-mxfp4": ("llama", partial(modelopt, preset="MXFP4_MLP_WEIGHT_ONLY_CFG")),
    "modelopt-mixture": (
        "llama",
        partial(
            modelopt,
            preset="W4A16_NVFP4_CFG",
            others={"*self_attn": "FP8_DEFAULT_CFG", "lm_head": "W4A16_NVFP4_CFG"},
        ),
    ),
    "autoround-gptq": ("llama", partial(autoround, group_size=32)),
    "autoround-zeros": (
        "llama",
        partial(autoround, group_size=32, sym=False, form="auto_round:gptqmodel"),
    ),
    "autoround-as-awq": ("llama", partial(autoround, group_size=32, form="auto_awq")),
    "autoround-awq": ("llama", partial(autoround, group_size=32, form="auto_round:auto_awq")),
    "autoround-mixture": ("llama", partial(autoround, group_size=32, layer_config=LAYER_CONFIG)),
    "autoround-nvfp4": ("llama", partial(autoround, scheme="NVFP4")),
    "autoround-mxfp4": ("llama", partial(autoround, scheme="MXFP4")),
    "modelopt-nvfp4-gpt-oss": ("gpt_oss", partial(modelopt, preset="W4A16_NVFP4_CFG")),
    "modelopt-nvfp4-nemotron": ("nemotron_h_moe", partial(modelopt, preset="W4A16_NVFP4_CFG")),
}
TINY = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "hybrid_override_pattern": "M*E",
    "mamba_num_heads": 2,
    "mamba_head_dim": 32,
    "ssm_state_size": 32,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128}


@torch.no_grad()
def export(folder, model, tool):
    """Keeps the files that hold or describe the weights, each JSON file on one line."""
    with tempfile.TemporaryDirectory() as work:
        source, written = save_model(Path(work, "source"), model.bfloat16()), Path(work, "written")
        expected = reference_logprobs(tool(source, written), TOKENS).double().round(decimals=4)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(written / "model.safetensors", folder / "model.safetensors")
        texts = {"expected.json": {"tokens": TOKENS, "logprobs": expected.tolist()}}
        for name in ("config.json", "hf_quant_config.json"):
            if (written / name).exists():
                texts[name] = json.loads((written / name).read_text())
    for name, value in texts.items():
        (folder / name).write_text(json.dumps(value) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or EXPORTS:
        family, tool = EXPORTS[name]
        sizes = TINY | (WHOLE_BLOCKS if name.endswith("block") else {})
        export(FOLDER / name, make_model(family, **sizes), tool)
