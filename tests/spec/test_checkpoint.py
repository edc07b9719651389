"""A checkpoint that is absent, damaged or not the config's gives one line that names the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from appliance.errors import ConfigError
from appliance.spec import check_checkpoint, load_spec
from appliance.spec.checkpoint import tensor_names
from appliance.spec.safetensors import read_headers
from tests.support.checkpoints import edit_config, make_model, save_checkpoint, save_model

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return save_model(tmp_path, make_model(), max_shard_size="500KB")


def problem(folder):
    with pytest.raises(ConfigError) as caught:
        check_checkpoint(folder, load_spec(folder))
    (line,) = str(caught.value).splitlines()
    assert str(folder) in line
    return line


def change_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("instead", "named"),
    [
        ("notes.txt", "has no weights: model.safetensors is missing"),
        ("pytorch_model.bin", "pytorch_model.bin, but pickled weights"),
        ("consolidated.00.pth", "pickled weights"),
        ("model.gguf", "GGUF"),
        ("consolidated.safetensors", "must be named model.safetensors"),
        ("model-00001-of-00002.safetensors", f"{INDEX} is missing"),
    ],
)
def test_no_safetensors(folder, instead, named):
    (folder / WEIGHTS).rename(folder / instead)
    assert named in problem(folder)


@pytest.mark.parametrize("size", [0, 5, 8, 100, 50_000, -1])
def test_a_cut_file(folder, size):
    os.truncate(folder / WEIGHTS, size % (folder / WEIGHTS).stat().st_size)
    assert f"{WEIGHTS} is truncated" in problem(folder)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="F16", shape=(2,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (with_header(b"\xff\xfe"), "damaged"),
        (with_header(b'{"\xff": 1}'), "damaged"),
        (with_header([]), "damaged"),
        (with_header({"a": {"dtype": "F16"}}), "damaged"),
        (with_header({"a": entry(shape=(-2,))}, bytes(4)), "damaged"),
        (with_header({"a": entry(shape=(3,))}, bytes(4)), "damaged"),
        (with_header({"a": entry(), "b": entry()}, bytes(4)), "damaged"),
        (with_header({"a\nb": entry()}, bytes(4)), "damaged"),
        (with_header({"a": entry()}, bytes(9)), "5 bytes after its last tensor"),
        (with_header({"a": entry("F4")}, bytes(4)), "unsupported type 'F4'"),
    ],
)
def test_a_damaged_file(folder, content, named):
    (folder / WEIGHTS).write_bytes(content)
    assert named in problem(folder)


def test_a_missing_shard(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert f"{shard} is missing" in problem(sharded)


def test_a_shard_outside_the_folder(sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    assert "must be a file in the same folder" in problem(sharded)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{UP}.weight": None}, "lacks the tensor layers.1.mlp.up_proj.weight"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        (
            {f"{UP}.weight": torch.zeros(128, 192)},
            "shape [128, 192], but config.json calls for [192, 128]",
        ),
        ({f"{UP}.weight": torch.zeros(192, 128, dtype=torch.int8)}, "has the type I8"),
        ({f"{UP}.bias": torch.zeros(192)}, f"{UP}.bias has no place in the llama model"),
        ({f"{UP}.weight_scale": torch.zeros(1)}, "weight_scale has no place"),
        ({f"{UP}.lora_A.weight": torch.zeros(1)}, "lora_A.weight has no place"),
        ({"norm.weight": torch.zeros(128)}, "norm.weight is in the checkpoint twice"),
    ],
)
def test_tensors_that_are_not_the_configs(folder, changes, named):
    change_tensors(folder, changes)
    assert named in problem(folder)


def test_more_layers_than_the_config_has(folder):
    edit_config(folder, num_hidden_layers=1)
    assert "model.layers.1.input_layernorm.weight has no place" in problem(folder)


def test_stacked_experts_of_the_wrong_width(tmp_path):
    edit_config(save_checkpoint(tmp_path, "gemma4_moe"), moe_intermediate_size=32)
    assert "experts.gate_up_proj[0] has the shape [128, 128]" in problem(tmp_path)


def test_what_text_generation_has_no_use_for_is_skipped(tmp_path):
    folder = save_checkpoint(tmp_path, "gemma4_edge")
    names = (
        "mtp.layers.0.mlp.up_proj.weight",
        "model.visual.blocks.0.attn.qkv.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.9.self_attn.k_proj.weight",  # of a layer that borrows its keys
    )
    change_tensors(folder, {name: torch.zeros(1) for name in names})
    check_checkpoint(folder, load_spec(folder))
    change_tensors(folder, {"model.layers.4.self_attn.k_proj.weight": None})
    assert "lacks the tensor layers.4.self_attn.k_proj.weight" in problem(folder)


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def test_an_index_may_name_the_single_file_and_others(folder):
    tensors = load_file(folder / WEIGHTS)
    extra = {"model.norm.weight": tensors["model.norm.weight"].clone()}
    save_file(extra, folder / "model_extra.safetensors")
    places = dict.fromkeys(tensors, WEIGHTS) | dict.fromkeys(extra, "model_extra.safetensors")
    write_index(folder, places | {"mtp.fc.weight": "model_mtp.safetensors"})  # which is absent
    # The norm is in both files, and the index decides.
    (norm,) = (stored for stored in read_headers(folder) if stored.name in extra)
    assert norm.path.name == "model_extra.safetensors"
    change_tensors(folder, dict.fromkeys(extra))
    check_checkpoint(folder, load_spec(folder))


def test_an_index_of_shards_that_are_gone_is_passed_over(folder):
    write_index(folder, {"model.norm.weight": "model-00001-of-00002.safetensors"})
    check_checkpoint(folder, load_spec(folder))


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("qwen3_5", "model.", "model.language_model.language_model.language_model."),
        ("nemotron_h", ".embeddings.", ".embedding."),
        ("gemma4_moe", ".experts.", ".moe.experts."),
    ],
)
def test_names_that_other_versions_of_the_tools_wrote(tmp_path, family, old, new):
    folder = save_checkpoint(tmp_path, family)
    names = tensor_names(folder)
    tensors = load_file(folder / WEIGHTS)
    renamed = {n.replace("language_model.", "").replace(old, new): t for n, t in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file({name: tensor.clone() for name, tensor in renamed.items()}, folder / WEIGHTS)
    assert tensor_names(folder) == names
    check_checkpoint(folder, load_spec(folder))


def test_the_tensors_settle_a_tie_that_the_text_config_denies(folder):
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "mistral"}
    config = {"model_type": "mistral3", "tie_word_embeddings": True, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    assert text["tie_word_embeddings"] is False
    assert load_spec(folder).head is not None
    change_tensors(folder, {"lm_head.weight": None})
    assert load_spec(folder).head is None
    (folder / WEIGHTS).unlink()
    assert load_spec(folder).head is not None, "a plan allows for it"
