"""Writes packed/: one tiny Llama, as each format's own library packs it.

Beside each checkpoint is expected.json, the logprobs that transformers gives with the weights that
the same library unpacks from it. The libraries are not dependencies of the project. To run this:

    pip install compressed-tensors==0.21.0 gptqmodel==7.7.0 autoawq==0.2.9
    python -m tests.model.loader.make_packed
"""

import copy
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import make_model, reference_logprobs

FOLDER = Path(__file__).with_name("packed")
TOKENS = [3, 14, 15, 9, 2, 6]


def linears(model):
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            yield name, module


def grids(weight, group_of, symmetric):
    """Returns min-max scales and zeros by group. Some zeros are 0, which is GPTQ's hard case."""
    groups = [weight[:, group_of == group].float() for group in range(int(group_of.max()) + 1)]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1)
    if symmetric:
        return (torch.maximum(-low, high) / 7).half().float(), torch.full_like(low, 8)
    low[::5] = 0
    scales = ((high - low) / 15).half().float()
    return scales, (-low / scales).round()


def on_grid(module, scales, zeros, group_of):
    """The packers expect weights that are already rounded."""
    scales, zeros = scales[:, group_of], zeros[:, group_of]
    module.weight.data = (((module.weight / scales).round() + zeros).clamp(0, 15) - zeros) * scales


def gptq(model, *, group, symmetric, act_order=False, form="gptq"):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(
        bits=4, group_size=group, sym=symmetric, desc_act=act_order, format=form
    )
    tensors = {}
    for name, module in linears(model):
        outputs, inputs = module.weight.shape
        group_of = torch.arange(inputs, dtype=torch.int32) // group
        if act_order:
            group_of = group_of[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        scales, zeros = grids(module.weight, group_of, symmetric)
        on_grid(module, scales, zeros, group_of)
        packed = TorchLinear(4, group, symmetric, act_order, inputs, outputs)
        packed.pack_original(module, scales, zeros, group_of)
        packed.post_init()
        module.weight.data = packed.dequantize_weight().T.float()
        if form == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        parts = ("qweight", "qzeros", "scales", "g_idx")
        tensors |= {f"{name}.{part}": getattr(packed, part) for part in parts}
    return tensors, {key: value for key, value in config.to_dict().items() if key != "meta"}


def awq(model):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = {}
    for name, module in linears(model):
        group_of = torch.arange(module.in_features) // 32
        scales, zeros = grids(module.weight, group_of, symmetric=False)
        on_grid(module, scales, zeros, group_of)
        packed = WQLinear_GEMM.from_linear(module, 4, 32, scales=scales.T, zeros=zeros.T)
        unpacked = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
        module.weight.data = unpacked.T
        tensors |= {f"{name}.{part}": value for part, value in packed.state_dict().items()}
    config = {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return tensors, config | {"quant_method": "awq", "modules_to_not_convert": None}


def fp8(model, *, block, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer, tensors = SimpleNamespace(quantization_config=config), {}
    for name, module in linears(model):
        packed = Fp8Quantize(quantizer).convert({f"{name}.weight": module.weight})
        module.weight.data = Fp8Dequantize(quantizer)._dequantize_one(
            *packed.values(), output_dtype=torch.float32
        )
        tensors |= packed
    return tensors, config.to_dict()


def compressed(model, *, preset, **changes):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    packed = copy.deepcopy(model)
    quantization.apply_quantization_config(packed, config)
    for _, module in linears(packed):
        outputs, inputs = module.weight.shape
        tile = arguments.block_structure or (
            outputs if arguments.strategy == "tensor" else 1,
            arguments.group_size or inputs,
        )
        high, low = (
            sign
            * torch.nn.functional.max_pool2d(sign * module.weight[None], tile, ceil_mode=True)[0]
            for sign in (1, -1)
        )
        scales, zeros = calculate_qparams(low, high, arguments)
        module.weight_scale.copy_(scales.view_as(module.weight_scale))
        module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    names = tuple(name for name, _ in linears(model))
    tensors = {
        key: value.clone() for key, value in packed.state_dict().items() if key.startswith(names)
    }
    config = {"quant_method": "compressed-tensors"} | compressor.quantization_config.model_dump(
        mode="json"
    )
    compressor.decompress_model(packed)
    for name, module in linears(model):
        module.weight.data = packed.get_submodule(name).weight.float()
    return tensors, config


PACKERS = {
    "gptq": partial(gptq, group=64, symmetric=True),
    "gptq-zeros-act-order": partial(gptq, group=32, symmetric=False, act_order=True),
    "gptq-v2": partial(gptq, group=32, symmetric=False, form="gptq_v2"),
    "awq": awq,
    "fp8-block": partial(fp8, block=(16, 32)),
    "compressed-int4": partial(compressed, preset="W4A16", group_size=32),
    "compressed-int4-zeros": partial(compressed, preset="W4A16_ASYM", group_size=32),
    "compressed-fp8-tensor": partial(compressed, preset="FP8"),
    "compressed-fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "compressed-fp8-block": partial(compressed, preset="FP8_BLOCK", block_structure=[24, 64]),
}


@torch.no_grad()
def main():
    sizes = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    for name, pack in PACKERS.items():
        model = make_model("llama", **sizes, **heads, **ends)
        packed, quantization_config = pack(model)
        replaced = {f"{module}.weight" for module, _ in linears(model)}
        rest = {
            key: value.half() for key, value in model.state_dict().items() if key not in replaced
        }
        config = model.config.to_diff_dict() | {
            "dtype": "float16",
            "quantization_config": quantization_config,
        }
        expected = reference_logprobs(model, TOKENS).double().round(decimals=4).tolist()

        folder = FOLDER / name
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {key: value.contiguous() for key, value in (rest | packed).items()}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config) + "\n")
        (folder / "expected.json").write_text(
            json.dumps({"tokens": TOKENS, "logprobs": expected}) + "\n"
        )


if __name__ == "__main__":
    main()
