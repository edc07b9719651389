"""A format is found wherever its tool declares it, and each module gets its own."""

import json
import shutil
from pathlib import Path

import pytest

from appliance.errors import ConfigError
from appliance.hub.source import is_downloaded
from appliance.spec import check_checkpoint, load_spec
from tests.spec.published import write_config
from tests.support.checkpoints import edit_config

PACKED = Path(__file__).parents[1] / "model/loader/packed"


def without_declaration(name, tmp_path):
    folder = shutil.copytree(PACKED / name, tmp_path / name)
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=...)
    return folder, declared


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("llmcompressor-w8a8", "compression_config"),
        ("modelopt-mixture", "quantization_config"),
        ("modelopt-mixture", "hf_quant_config.json"),
        ("modelopt-fp8", "quantization_config"),
        ("gptq", "quantize_config.json"),
        ("awq", "quant_config.json"),
    ],
)
def test_one_declaration_is_enough(name, place, tmp_path):
    folder, declared = without_declaration(name, tmp_path)
    if place != "hf_quant_config.json":
        (folder / "hf_quant_config.json").unlink(missing_ok=True)
        with pytest.raises(ConfigError, match="no file declares a format"):
            check_checkpoint(folder, load_spec(folder))
    if place == "quantize_config.json":  # as AutoGPTQ wrote it
        (folder / place).write_text(json.dumps({"bits": 4, "group_size": 64, "sym": True}))
    elif place == "quant_config.json":  # as AutoAWQ did
        (folder / place).write_text(json.dumps({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}))
    elif not place.endswith(".json"):
        edit_config(folder, **{place: declared})
    assert not place.endswith(".json") or is_downloaded(place)
    assert load_spec(folder) == load_spec(PACKED / name)


def kinds(folder, name, declared, *modules):
    formats = load_spec(write_config(folder, name, quantization_config=declared)).formats
    return [(form := formats.of(module)) and form.kind for module in modules]


def test_names_outrank_expressions_and_those_classes(tmp_path):
    def group(number, bits, *targets, **more):
        return {"targets": targets, "weights": {"type": number, "num_bits": bits, **more}}

    groups = {
        "a": group("float", 4, "Linear", group_size=16),
        "b": group("float", 8, "re:.*self_attn", strategy="channel"),
        "c": group("int", 8, "model.language_model.layers.3.self_attn.o_proj", strategy="channel"),
        "kv": {"targets": ["Attention"], "weights": None},
    }
    # Naming a module does not name what is inside it.
    ignore = ["re:.*down_proj", "model.language_model.layers.3.mlp"]
    declared = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}
    expected = {
        "layers.3.self_attn.o_proj": "int8",
        "layers.7.self_attn.o_proj": "fp8",
        "layers.3.mlp.up_proj": "nvfp4",
        "layers.3.mlp.down_proj": None,
        "lm_head": "nvfp4",
        "embed_tokens": None,
    }
    assert kinds(tmp_path, "Qwen3.5-27B", declared, *expected) == list(expected.values())


def test_modelopt_leaves_out_by_wildcard_and_names_experts_by_their_stack(tmp_path):
    ignore = ["lm_head", "model.layers.1.self_attn*", "model.layers.2.mlp.experts"]
    expected = {
        "layers.1.self_attn.q_proj": None,
        "layers.11.self_attn.q_proj": "nvfp4",
        "layers.2.mlp.experts.7.up_proj": None,
        "layers.3.mlp.experts.7.up_proj": "nvfp4",
        "lm_head": None,
    }
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignore}
    assert kinds(tmp_path, "Qwen3-30B-A3B", declared, *expected) == list(expected.values())

    layers = {"model.layers.3.mlp.experts": {"quant_algo": "NVFP4"}}
    declared = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert kinds(tmp_path, "Qwen3-30B-A3B", declared, *expected) == [*[None] * 3, "nvfp4", None]


@pytest.mark.parametrize("algorithm", ["FP8_PB_WO", "fp8_pb_wo", "W8A16_FP8"])
def test_modelopts_weight_only_fp8_formats_in_either_case(algorithm, tmp_path):
    declared = {"quant_method": "modelopt", "quant_algo": algorithm}
    assert kinds(tmp_path, "Llama-2-7B", declared, "layers.0.mlp.up_proj") == ["fp8"]


def test_scales_for_kv_alone_are_no_format(tmp_path):
    declared = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    assert load_spec(write_config(tmp_path, "Llama-2-7B")).formats is None


def test_tensors_show_their_format_where_a_config_names_modules_otherwise(tmp_path):
    folder, declared = without_declaration("llmcompressor-mixture", tmp_path)
    for group in declared["config_groups"].values():
        group["targets"] = ["SomeOtherLinear"]
    edit_config(folder, quantization_config=declared)
    check_checkpoint(folder, load_spec(folder))
    groups = declared["config_groups"].items()
    declared["config_groups"] = {key: g for key, g in groups if g["weights"]["group_size"] != 32}
    edit_config(folder, quantization_config=declared)
    with pytest.raises(ConfigError, match="gate_proj"):
        check_checkpoint(folder, load_spec(folder))


GPTQ = {"quant_method": "GPTQ", "bits": 4, "group_size": 128, "sym": True}
AUTOROUND = GPTQ | {"quant_method": "auto-round", "block_name_to_quantize": "model.layers"}


@pytest.mark.parametrize(
    "declared",
    [
        GPTQ | {"dynamic": {r"+:.*\.1\..*q_proj": {"bits": 8}, "-:.*attn": {}}},
        GPTQ
        | {
            "dynamic": {r".*\.1\..*q_proj": {"bits": 8}},
            "modules_in_block_to_quantize": [["mlp.up_proj"], ["layers.1.self_attn.q_proj"]],
        },
        AUTOROUND
        | {
            "extra_config": {
                ".*self_attn.*": {"bits": 16, "data_type": "float"},
                "model.layers.1.self_attn.q_proj": {"bits": 8},
            }
        },
    ],
)
def test_each_way_of_making_exceptions_to_an_integer_format(tmp_path, declared):
    expected = {
        "layers.1.self_attn.q_proj": "int8",
        "layers.11.self_attn.q_proj": None,
        "layers.1.mlp.up_proj": "int4",
        "lm_head": None,
    }
    assert kinds(tmp_path, "Llama-2-7B", declared, *expected) == list(expected.values())


def test_autoround_leaves_out_the_blocks_that_it_does_not_list(tmp_path):
    modules = "layers.0.mlp.up_proj", "mtp.layers.0.mlp.up_proj"
    declared = AUTOROUND | {"block_name_to_quantize": "model.language_model.layers"}
    assert kinds(tmp_path, "Qwen3.5-27B", declared, *modules) == ["int4", None]
    declared["block_name_to_quantize"] = ["model.language_model.layers", "mtp.layers"]
    assert kinds(tmp_path, "Qwen3.5-27B", declared, *modules) == ["int4", "int4"]
