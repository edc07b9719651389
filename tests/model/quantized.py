"""Quantizes a saved checkpoint of any family, as the published ones are.

The layouts themselves are held against their own libraries in tests/model/loader/packed.
"""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import edit_config

GROUP = 32
CONFIGS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [GROUP, GROUP]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
    "mxfp4": {"quant_method": "mxfp4"},
}
# Publishers leave these tensors at 16 bits.
EXEMPT = r".*(embed|lm_head|\.gate\.|router|shared_expert|in_proj_[ab]\.|conv1d|per_layer|visual)"


def quantize_checkpoint(folder, method, *, exempt=EXEMPT, act_order=False):
    """Quantizes the folder in place, and returns a float32 checkpoint with the same values."""
    tensors = load_file(folder / "model.safetensors")
    packed, plain = {}, {name: tensor.float() for name, tensor in tensors.items()}
    for name, weight in tensors.items():
        if weight.ndim < (3 if method == "mxfp4" else 2) or re.match(exempt, name):
            packed[name] = weight
        elif method == "mxfp4":
            blocks, scales = packed[f"{name}_blocks"], packed[f"{name}_scales"] = _mxfp4(weight)
            plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        elif method == "fp8":
            packed[name], packed[f"{name}_scale_inv"], plain[name] = _fp8(weight.float())
        else:
            unpacked = []
            for module, matrix in _modules(name, weight.float()):
                parts, values = _gptq(matrix, act_order)
                packed |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
                unpacked.append(values)
            plain[name] = torch.cat(unpacked).view_as(weight)

    twin = folder.with_name(f"{folder.name}-unpacked")
    twin.mkdir()
    (twin / "config.json").write_text((folder / "config.json").read_text())
    save_file(plain, twin / "model.safetensors")
    save_file({name: t.contiguous() for name, t in packed.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=CONFIGS[method])
    return twin


def _modules(name, weight):
    """GPTQ has a module for each expert, even where the model stacks them."""
    if weight.ndim == 2:
        return [(name.removesuffix(".weight"), weight)]
    stack, _, kind = name.rpartition(".")
    halves = kind.removesuffix("_proj").split("_")
    return [
        (f"{stack}.{index}.{half}_proj", matrix)
        for index, expert in enumerate(weight)
        for half, matrix in zip(halves, expert.chunk(len(halves)), strict=True)
    ]


def _fp8(weight):
    blocks = weight.unflatten(-1, (-1, GROUP)).unflatten(-3, (-1, GROUP))
    scales = (blocks.abs().amax((-3, -1), keepdim=True) / 440).bfloat16()
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    return (
        codes.view(weight.shape),
        scales.squeeze((-3, -1)),
        (codes.float() * scales).view_as(weight),
    )


def _mxfp4(stack):
    """Packs experts as gpt-oss does. The codes are random, except in outputs that are all zero."""
    count, inputs, outputs = stack.shape
    shape, generator = (count, outputs, inputs // GROUP), torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (*shape, GROUP // 2), generator=generator, dtype=torch.uint8)
    blocks[~stack.any(1)] = 0
    return blocks, torch.randint(120, 123, shape, generator=generator, dtype=torch.uint8)


def _gptq(weight, act_order):
    outputs, inputs = weight.shape
    group_of = torch.arange(inputs) // GROUP
    if act_order:
        group_of = group_of[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    grouped = weight[:, group_of.argsort(stable=True)].unflatten(1, (-1, GROUP))
    scales = (grouped.abs().amax(2) / 7).clamp(min=1e-3).half()
    levels = (weight / scales[:, group_of]).round()
    words = ((levels.long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2)
    parts = {
        "qweight": words.int().T,
        "qzeros": torch.full((inputs // GROUP, -(-outputs // 8)), 0x7777_7777, dtype=torch.int32),
        "scales": scales.T,
        "g_idx": group_of.int(),
    }
    return parts, levels * scales[:, group_of]
