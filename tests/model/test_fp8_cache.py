"""The FP8 cache: its size, a checkpoint's own scales, and values far outside FP8's range."""

import pytest
import torch

from appliance.errors import ConfigError
from appliance.ops.cpu import CpuOps
from appliance.spec import load_spec
from tests.model.driver import Driver
from tests.support.checkpoints import edit_tensors, random_tokens, save_checkpoint

TOKENS = random_tokens(60)
ATTENTION = "model.layers.0.self_attn"


def distance(folder):
    """Returns how far the logprobs are from those of a 16-bit cache, on the CPU kernels."""
    rounded, exact = (Driver(folder, CpuOps(1), cache=c).logprobs(TOKENS) for c in ("fp8", "auto"))
    return float((rounded - exact).abs().mean())


def test_a_block_is_little_more_than_half_the_size(tiny_model):
    spec = load_spec(tiny_model)
    (half,), (fp8,) = spec.cache_kinds(), spec.with_cache("fp8").cache_kinds()
    assert 1.85 < half.block_bytes / fp8.block_bytes < 2


@pytest.mark.parametrize("factor", [2**-10, 1, 2**12])
def test_the_error_is_the_same_at_any_size_of_the_values(tmp_path, factor):
    def stretch(tensors):
        tensors[f"{ATTENTION}.v_proj.weight"] *= factor
        tensors[f"{ATTENTION}.o_proj.weight"] /= factor

    usual = distance(save_checkpoint(tmp_path))
    edit_tensors(tmp_path, stretch)
    assert 0 < usual < 0.05
    assert distance(tmp_path) == pytest.approx(usual, rel=0.25)


@pytest.mark.parametrize("name", ["{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale"])
def test_a_checkpoints_scales_are_used_and_never_clip(tmp_path, name):
    def distance_with(scale):
        scales = {f"{ATTENTION}.{name.format(which)}": torch.tensor(scale) for which in "kv"}
        edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
        return distance(tmp_path)

    usual = distance(save_checkpoint(tmp_path))
    assert distance_with(1e-6) == usual  # with which every value would overflow
    assert usual != distance_with(0.02) < 1.5 * usual
    assert distance_with(1000.0) > 3 * usual  # with which most underflow
    with pytest.raises(ConfigError, match="k_scale is nan, which is no scale"):
        distance_with(float("nan"))
