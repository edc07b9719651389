"""Tests how `appliance check` sizes a GPU from a model's config.json alone."""

import os
import re

import pytest

from appliance.capacity.cards import CARD_MIB, find_card
from appliance.cli import main
from tests.spec.published import write_config

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MIXED_GPTQ = GPTQ | {"dynamic": {"-:.*attn.*": {}}}


@pytest.fixture
def check(tmp_path, capsys):
    """Checks a published model, and returns the status and all output with single spaces."""

    def run(name, arguments, **changes):
        status = main(["check", str(write_config(tmp_path, name, **changes)), *arguments.split()])
        return status, re.sub(" +", " ", "".join(capsys.readouterr()))

    return run


@pytest.mark.parametrize(
    ("name", "arguments", "outer", "lines"),
    [
        (
            "Qwen3-30B-A3B",
            "--gpu H100",
            None,
            ["weights 56.9 GiB", "token 96.0 KiB\n", "none, since the model's own context is 40,9"],
        ),
        ("gemma-4-31B", "--gpu H200", None, ["80.0 KiB, plus 800.0 KiB for the last 1,024"]),
        (
            "Qwen3.5-35B-A3B",
            "--gpu 32",
            {"quantization_config": MIXED_GPTQ},
            ["weights 20.3 GiB", "recurrent state 62.8 MiB", "an MTP head is not in use"],
        ),
        (
            "Qwen3.5-27B",
            "--gpu RTX4090",
            {"quantization_config": GPTQ},
            ["2.4 GiB of the weights stay in host", "none, since the context that fits is"],
        ),
        (
            "Llama-3.1-8B",
            "--gpu L40S --set cache.device_mib=16000 --set cache.host_mib=512000",
            None,
            [
                "L40S with 44.4 GiB",
                "of 4,000 tokens: 31 run at once, and the host tier keeps 973 more",
                "of 128,000 tokens: 1 runs at once",
                'cache.dtype = "fp8" runs 7 conversations of 32,000 tokens, up from 3',
            ],
        ),
        (
            "Llama-3.1-8B",
            "--gpu H100 --set engine.max_running=1 --set cache.host_mib=0",
            None,
            ["1 runs at once (engine.max_running; the device", "help most engine.max_running = 1"],
        ),
    ],
)
def test_it_prints_the_plan(check, name, arguments, outer, lines):
    status, printed = check(name, arguments, outer=outer)
    assert [line for line in lines if line not in printed] == [], printed
    assert status == 0


def test_following_its_advice_gives_what_it_promised(check):
    pattern = r'(\S+) = "?(\w+)"? runs (\d+) conversations of (\S+) tokens'
    advice = re.findall(pattern, check("Llama-3.1-8B", "--gpu RTX4090")[1])
    assert len(advice) == 3
    for setting, value, count, tokens in advice:
        printed = check("Llama-3.1-8B", f"--gpu RTX4090 --set {setting}={value}")[1]
        assert f"of {tokens} tokens: {count} run at once" in printed


def test_with_no_gpu_it_sizes_the_common_ones_and_then_fails_as_a_start_would(check):
    status, printed = check("Qwen3-30B-A3B", "--set engine.device=cuda:99")
    lines = ("0 of 40,960 tokens on one L40S", "40,960 of 40,960 tokens on one H100", "--gpu CARD")
    assert all(line in printed for line in (*lines, "visible to CUDA")), printed
    assert status == 78


def test_a_model_that_does_not_fit_gets_the_settings_and_the_card_that_do(check):
    status, printed = check("Qwen3.5-27B", "--gpu RTX5090")
    assert status == 78
    assert all(text in printed for text in ('"int4" makes it fit', "one A100 80GB", "do not fit"))


@pytest.mark.parametrize(
    ("answer", "line"),
    [("24564, 490", "a GPU of 23.5 GiB"), ("[N/A], [N/A]", "a GPU that shares the")],
)
def test_it_plans_for_the_gpu_that_the_driver_reports(check, answer, line, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ $1 = --id=5 ] && echo "{answer}"\n')
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    outer = {"quantization_config": GPTQ}
    status, printed = check("gemma-4-E2B", "--set engine.device=cuda:1", outer=outer)
    assert line in printed
    assert (status, "no safetensors weights: add --gpu CARD" in printed) == (78, True)


@pytest.mark.parametrize(
    ("name", "changes", "arguments", "cause"),
    [
        ("Qwen3.5-27B", {"output_gate_type": "sigmoid"}, "--gpu H200", '"sigmoid" is not support'),
        ("Qwen3-30B-A3B", {"head_dim": 160}, "--gpu H200", "heads have size 160"),
        ("gemma-4-31B", {}, "--gpu H200 --set model.dtype=float16", "overflow float16"),
        ("Qwen3-30B-A3B", {}, "--gpu H200 --set model.max_context=50000", "own limit is 40960"),
    ],
)
def test_it_refuses_what_a_start_would(check, name, changes, arguments, cause):
    status, printed = check(name, arguments, **changes)
    assert (status, cause in printed) == (78, True), printed


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((name, name) for name in CARD_MIB),
        ("4090", "RTX 4090"),
        ("rtx-5090", "RTX 5090"),
        ("NVIDIA GeForce RTX 3090", "RTX 3090"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000"),
    ],
)
def test_a_card_is_found_by_the_names_that_people_and_drivers_use(text, name):
    assert find_card(text).name == name


def test_a_size_is_in_gib():
    assert {find_card(text).memory_bytes for text in ("24", "24.0", "24 GiB", "24gb")} == {24 << 30}


@pytest.mark.parametrize("text", ["", "0", "-24", "nan", "3060", "RTX", "2xH100", "T4"])
def test_an_unknown_card_is_refused_with_the_known_ones(text):
    with pytest.raises(ValueError, match="H200"):
        find_card(text)
