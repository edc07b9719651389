"""`appliance check` sizes a model from its config.json alone."""

import os
import re
import subprocess

import pytest

from tests.spec.published import write_config
from tests.support.serving import COMMAND, toml

pytestmark = pytest.mark.slow

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"-:.*attn.*": {}}}


def check(folder, model=(), engine=()):
    tables = {
        "model": {"source": str(folder)} | dict(model),
        "auth": {"keys_file": "keys"},
        "engine": {"device": "cuda:99"} | dict(engine),  # common GPUs, whatever this machine has
    }
    (folder / "config.toml").write_text(toml(tables))
    command = [*COMMAND, "check", "--config", folder / "config.toml"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("name", "outer", "lines"),
    [
        (
            "Qwen3-30B-A3B",
            None,
            ["weights 56.9 GiB", "token 96.0 KiB\n", "40,960 of 40,960 tokens on a GPU of 80"],
        ),
        (
            "gemma-4-31B",
            None,
            ["60 layers", "80.0 KiB, plus 800.0 KiB for the last 1,024", "fits 0 of 262,144"],
        ),
        (
            "Qwen3.5-35B-A3B",
            {"quantization_config": GPTQ},
            ["weights 20.3 GiB", "token 20.0 KiB\n", "recurrent state 62.8 MiB"],
        ),
    ],
)
def test_it_prints_the_plan(name, outer, lines, tmp_path):
    printed = re.sub(" +", " ", check(write_config(tmp_path, name, outer=outer)).stdout)
    assert [line for line in lines if line not in printed] == [], printed


@pytest.mark.parametrize(
    ("name", "total", "lines"),
    [
        ("Qwen3.5-27B", 24_564, ["2.4 GiB of the weights stay in host", "64 sequences and 2,048"]),
        ("gemma-4-E2B", "[N/A]", ["a GPU that shares the", "host cache off"]),
    ],
)
def test_it_plans_for_the_gpu_that_the_driver_reports(name, total, lines, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{total}'\n")
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gptq = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
    printed = re.sub(" +", " ", check(write_config(tmp_path, name, outer=gptq)).stdout)
    assert [line for line in lines if line not in printed] == [], printed


def test_it_refuses_a_variant_by_name(tmp_path):
    done = check(write_config(tmp_path, "Qwen3.5-27B", output_gate_type="sigmoid"))
    assert done.returncode == 78
    (line,) = done.stderr.splitlines()
    assert 'text_config.output_gate_type = "sigmoid" is not supported' in line


@pytest.mark.parametrize(
    ("name", "changes", "settings", "cause"),
    [
        ("Qwen3.5-27B", {}, {"engine": {"speculation": "draft"}}, "needs model.draft_source"),
        ("Qwen3-30B-A3B", {"head_dim": 160}, {}, "heads have size 160"),
        ("gemma-4-31B", {}, {"model": {"dtype": "float16"}}, "overflow float16"),
        ("Qwen3-30B-A3B", {}, {"model": {"max_context": 50_000}}, "own limit is 40960"),
    ],
)
def test_it_refuses_what_a_start_would(tmp_path, name, changes, settings, cause):
    done = check(write_config(tmp_path, name, **changes), **settings)
    assert done.returncode == 78
    assert cause in done.stderr
