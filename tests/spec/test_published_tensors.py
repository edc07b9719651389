"""Checkpoints with the tensor names, types and shapes of published ones, and a few of their layers.

transformers may save a model otherwise than its publisher did. These are the publishers' layouts,
from their index files and from public listings of their headers. The files are all holes.
"""

import itertools
import json
import math
import re

import pytest

from appliance.spec import check_checkpoint, load_spec
from appliance.spec.safetensors import ITEM_BYTES
from tests.spec.published import write_config

# Each model has changes to its config, and its tensors. `{a,b}` expands to both, `{8}` to 0 to 7.
LAYOUTS = {
    "gpt-oss-20b": (
        {"num_hidden_layers": 1, "quantization_config": {"quant_method": "mxfp4"}},
        """
        {model.embed_tokens,lm_head}.weight BF16 201088 2880
        model.{norm,layers.0.input_layernorm,layers.0.post_attention_layernorm}.weight BF16 2880
        model.layers.0.self_attn.q_proj.weight BF16 4096 2880
        model.layers.0.self_attn.q_proj.bias BF16 4096
        model.layers.0.self_attn.{k,v}_proj.weight BF16 512 2880
        model.layers.0.self_attn.{k,v}_proj.bias BF16 512
        model.layers.0.self_attn.o_proj.weight BF16 2880 4096
        model.layers.0.self_attn.o_proj.bias BF16 2880
        model.layers.0.self_attn.sinks BF16 64
        model.layers.0.mlp.router.weight BF16 32 2880
        model.layers.0.mlp.router.bias BF16 32
        model.layers.0.mlp.experts.gate_up_proj_blocks U8 32 5760 90 16
        model.layers.0.mlp.experts.gate_up_proj_scales U8 32 5760 90
        model.layers.0.mlp.experts.gate_up_proj_bias BF16 32 5760
        model.layers.0.mlp.experts.down_proj_blocks U8 32 2880 90 16
        model.layers.0.mlp.experts.down_proj_scales U8 32 2880 90
        model.layers.0.mlp.experts.down_proj_bias BF16 32 2880
        """,
    ),
    "Nemotron-3-Super": (
        {
            "hybrid_override_pattern": "ME",
            "num_hidden_layers": 2,
            "quantization_config": {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    **{
                        f"backbone.layers.0.mixer.{name}_proj": {"quant_algo": "FP8"}
                        for name in ("in", "out")
                    },
                    **{
                        f"backbone.layers.1.mixer.{mlp}.{name}_proj": {"quant_algo": "NVFP4"}
                        for mlp in ("shared_experts", *(f"experts.{n}" for n in range(512)))
                        for name in ("up", "down")
                    },
                },
            },
        },
        """
        {backbone.embeddings,lm_head}.weight BF16 131072 4096
        backbone.{norm_f,layers.0.norm,layers.1.norm}.weight BF16 4096
        backbone.layers.0.mixer.{A_log,D,dt_bias} BF16 128
        backbone.layers.0.mixer.conv1d.weight BF16 10240 1 4
        backbone.layers.0.mixer.conv1d.bias BF16 10240
        backbone.layers.0.mixer.norm.weight BF16 8192
        backbone.layers.0.mixer.in_proj.weight F8_E4M3 18560 4096
        backbone.layers.0.mixer.out_proj.weight F8_E4M3 4096 8192
        backbone.layers.0.mixer.{in,out}_proj.{input,weight}_scale F32
        backbone.layers.1.mixer.gate.weight BF16 512 4096
        backbone.layers.1.mixer.gate.e_score_correction_bias F32 512
        backbone.layers.1.mixer.fc1_latent_proj.weight BF16 1024 4096
        backbone.layers.1.mixer.fc2_latent_proj.weight BF16 4096 1024
        backbone.layers.1.mixer.experts.{512}.up_proj.weight U8 2688 512
        backbone.layers.1.mixer.experts.{512}.up_proj.weight_scale F8_E4M3 2688 64
        backbone.layers.1.mixer.experts.{512}.down_proj.weight U8 1024 1344
        backbone.layers.1.mixer.experts.{512}.down_proj.weight_scale F8_E4M3 1024 168
        backbone.layers.1.mixer.experts.{512}.{up,down}_proj.{input_scale,weight_scale_2} F32
        backbone.layers.1.mixer.shared_experts.up_proj.weight U8 5376 2048
        backbone.layers.1.mixer.shared_experts.up_proj.weight_scale F8_E4M3 5376 256
        backbone.layers.1.mixer.shared_experts.down_proj.weight U8 4096 2688
        backbone.layers.1.mixer.shared_experts.down_proj.weight_scale F8_E4M3 4096 336
        backbone.layers.1.mixer.shared_experts.{up,down}_proj.{input_scale,weight_scale_2} F32
        mtp.layers.1.final_layernorm.weight BF16 4096
        """,
    ),
    "granite-4.0-h-small": (
        {"num_hidden_layers": 1, "layer_types": ["mamba"]},
        """
        model.embed_tokens.weight BF16 100352 4096
        model.{norm,layers.0.input_layernorm,layers.0.post_attention_layernorm}.weight BF16 4096
        model.layers.0.mamba.{A_log,D,dt_bias} BF16 128
        model.layers.0.mamba.conv1d.weight BF16 8448 1 4
        model.layers.0.mamba.conv1d.bias BF16 8448
        model.layers.0.mamba.norm.weight BF16 8192
        model.layers.0.mamba.in_proj.weight BF16 16768 4096
        model.layers.0.mamba.out_proj.weight BF16 4096 8192
        model.layers.0.block_sparse_moe.router.layer.weight BF16 72 4096
        model.layers.0.block_sparse_moe.input_linear.weight BF16 72 1536 4096
        model.layers.0.block_sparse_moe.output_linear.weight BF16 72 4096 768
        model.layers.0.shared_mlp.input_linear.weight BF16 3072 4096
        model.layers.0.shared_mlp.output_linear.weight BF16 4096 1536
        """,
    ),
    "Qwen3-VL-30B-A3B": (
        {"num_hidden_layers": 1},
        """
        {model.language_model.embed_tokens,lm_head}.weight BF16 151936 2048
        model.language_model.norm.weight BF16 2048
        model.language_model.layers.0.{input,post_attention}_layernorm.weight BF16 2048
        model.language_model.layers.0.self_attn.q_proj.weight BF16 4096 2048
        model.language_model.layers.0.self_attn.{k,v}_proj.weight BF16 512 2048
        model.language_model.layers.0.self_attn.o_proj.weight BF16 2048 4096
        model.language_model.layers.0.self_attn.{q,k}_norm.weight BF16 128
        model.language_model.layers.0.mlp.gate.weight BF16 128 2048
        model.language_model.layers.0.mlp.experts.gate_up_proj BF16 128 2048 1536
        model.language_model.layers.0.mlp.experts.down_proj BF16 128 768 2048
        model.visual.pos_embed.weight BF16 2304 1152
        """,
    ),
    "Qwen3-Next-80B": (
        {"num_hidden_layers": 1},
        """
        {model.embed_tokens,lm_head}.weight BF16 151936 2048
        model.{norm,layers.0.input_layernorm,layers.0.post_attention_layernorm}.weight BF16 2048
        model.layers.0.linear_attn.{A_log,dt_bias} BF16 32
        model.layers.0.linear_attn.conv1d.weight BF16 8192 1 4
        model.layers.0.linear_attn.in_proj_ba.weight BF16 64 2048
        model.layers.0.linear_attn.in_proj_qkvz.weight BF16 12288 2048
        model.layers.0.linear_attn.norm.weight BF16 128
        model.layers.0.linear_attn.out_proj.weight BF16 2048 4096
        model.layers.0.mlp.gate.weight BF16 512 2048
        model.layers.0.mlp.experts.{512}.{gate,up}_proj.weight BF16 512 2048
        model.layers.0.mlp.experts.{512}.down_proj.weight BF16 2048 512
        model.layers.0.mlp.shared_expert.{gate,up}_proj.weight BF16 512 2048
        model.layers.0.mlp.shared_expert.down_proj.weight BF16 2048 512
        model.layers.0.mlp.shared_expert_gate.weight BF16 1 2048
        mtp.fc.weight BF16 2048 4096
        """,
    ),
}


def expanded(pattern):
    def choices(index, piece):
        if index % 2 == 0:
            return [piece]
        return map(str, range(int(piece))) if piece.isdecimal() else piece.split(",")

    pieces = itertools.starmap(choices, enumerate(re.split("[{}]", pattern)))
    return map("".join, itertools.product(*pieces))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_tensor_has_its_place_and_the_plan_their_size(name, tmp_path):
    (changes, listing), header, size = LAYOUTS[name], {}, 0
    for pattern, dtype, *shape in map(str.split, listing.strip().splitlines()):
        shape = [int(length) for length in shape]
        for tensor in expanded(pattern):
            first, size = size, size + math.prod(shape) * ITEM_BYTES[dtype]
            header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [first, size]}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)

    spec = load_spec(write_config(tmp_path, name, **changes))
    check_checkpoint(tmp_path, spec)
    assert spec.weight_bytes("none") == pytest.approx(size, rel=0.005)
