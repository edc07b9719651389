"""Loading: shards, types, ties, load-time quantization and peak memory."""

import os
import subprocess
import sys

import pytest
import torch

from appliance.errors import ConfigError
from appliance.model.loader.weights import load_weights
from appliance.ops.interface import Quantized
from appliance.ops.reference import ReferenceOps
from appliance.spec import load_spec
from appliance.spec.blocks import AttentionSpec
from tests.model.driver import Driver
from tests.support.checkpoints import (
    edit_config,
    edit_tensors,
    make_model,
    random_tokens,
    reference_logprobs,
    save_checkpoint,
    save_model,
)

TOKENS = random_tokens(30)


class CountingOps(ReferenceOps):
    def __init__(self):
        super().__init__()
        self.packed = []

    def pack(self, weight, bias=None, *, gated=False):
        self.packed.append(weight)
        return super().pack(weight, bias, gated=gated)


def test_shards_and_stored_types_change_no_bit(tmp_path):
    whole = Driver(save_checkpoint(tmp_path / "whole", "qwen2")).logprobs(TOKENS)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        folder = save_model(
            tmp_path / str(dtype), make_model("qwen2").to(dtype), max_shard_size="200KB"
        )
        assert len(list(folder.glob("*.safetensors"))) > 2
        for served in (torch.float16, torch.bfloat16):
            assert torch.equal(Driver(folder, dtype=served).logprobs(TOKENS), whole)


def test_a_tensor_of_many_chunks_converts(tmp_path):
    folder = save_checkpoint(tmp_path, "smollm2", vocab_size=20_001, dtype=torch.float32)
    got = Driver(folder).logprobs([20_000, 9_000, 1])
    torch.testing.assert_close(
        got, reference_logprobs(folder, [20_000, 9_000, 1]), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("stored_head", [False, True])
def test_a_tied_embedding_is_packed_once(stored_head, tmp_path):
    folder, ops = save_checkpoint(tmp_path, "smollm2"), CountingOps()
    if stored_head:
        edit_tensors(
            folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
        )
    driver = Driver(folder, ops)
    assert sum(len(weight) == driver.spec.vocab_size for weight in ops.packed) == 1


def test_a_tied_embedding_may_be_stored_as_the_head(tmp_path):
    expected = Driver(save_checkpoint(tmp_path, "smollm2")).logprobs(TOKENS)
    edit_tensors(
        tmp_path, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})
    )
    assert torch.equal(Driver(tmp_path).logprobs(TOKENS), expected)


def test_a_head_that_differs_wins_over_a_tie(tmp_path):
    untied = Driver(save_checkpoint(tmp_path)).logprobs(TOKENS)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert torch.equal(Driver(tmp_path).logprobs(TOKENS), untied)
    torch.testing.assert_close(untied, reference_logprobs(tmp_path, TOKENS), atol=0.01, rtol=0)


def test_values_beyond_float16_are_refused(tmp_path):
    edit_tensors(
        save_checkpoint(tmp_path), lambda tensors: tensors["lm_head.weight"][5].fill_(-65_536)
    )
    with pytest.raises(
        ConfigError, match=r"lm_head\.weight has values beyond the range of float16"
    ):
        Driver(tmp_path, dtype=torch.float16)


def test_a_file_cut_during_the_load_is_an_error(tmp_path):
    def cut(_):
        os.truncate(tmp_path / "model.safetensors", 5000)

    spec = load_spec(save_checkpoint(tmp_path))
    with pytest.raises(ConfigError, match="truncated while it loaded"):
        load_weights(tmp_path, spec, ReferenceOps(), torch.bfloat16, "none", cut)


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.08), ("int4", 0.6)])
@pytest.mark.parametrize("family", ["llama", "gemma4_edge", "qwen3_5_moe"])
def test_quantization_at_load(family, quantization, error, tmp_path):
    folder, ops = save_checkpoint(tmp_path, family), CountingOps()
    driver = Driver(folder, ops, quantization=quantization)
    assert 0 < (driver.logprobs(TOKENS) - Driver(folder).logprobs(TOKENS)).abs().mean() < error

    attention_layers = sum(isinstance(block.body, AttentionSpec) for block in driver.spec.blocks)
    in_layers = [
        weight.format
        for weight in ops.packed
        if isinstance(weight, Quantized) and len(weight.codes) != driver.spec.vocab_size
    ]
    kept_wide = attention_layers if quantization == "int4" else len(in_layers)
    assert in_layers.count("int8") == kept_wide
    size = 0
    for weight in ops.packed:
        if isinstance(weight, Quantized):
            vocabulary = len(weight.codes) == driver.spec.vocab_size
            assert weight.format == "int8" or not vocabulary
            size += weight.codes.numel() / (1 + (weight.format == "int4")) + weight.scales.nbytes
        else:
            assert len(weight) <= 9  # routers and the gates of delta nets
            size += weight.nbytes
    assert driver.spec.weight_bytes(quantization) == pytest.approx(size, rel=0.05)


PEAK = """
import re, sys, torch
from pathlib import Path
from appliance.model.loader.weights import load_weights
from appliance.ops.cpu import CpuOps
from appliance.spec import load_spec

def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

folder, ops = Path(sys.argv[1]), CpuOps(1)
spec, before = load_spec(folder), kib("VmRSS")
weights = load_weights(folder, spec, ops, torch.bfloat16, "none")
print((kib("VmHWM") - before) * 1024 / spec.weight_bytes("none", "bfloat16"))
"""


@pytest.mark.slow
def test_loading_takes_no_more_memory_than_the_weights(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 16}
    save_checkpoint(tmp_path, "smollm2", vocab_size=32_768, **sizes)
    peak = subprocess.check_output([sys.executable, "-c", PEAK, tmp_path], text=True)
    assert 1 <= float(peak) < 16 / 12  # the CPU keeps them in 12 bits each
