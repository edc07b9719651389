"""With images, each family gives the token ids and the logprobs that transformers gives."""

import pytest
import torch

from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from tests.model.quantized import quantize_checkpoint
from tests.model.vision.rig import assert_equals_transformers, make_prompt, score, start_runner
from tests.support.vision import (
    PICTURE,
    VISION_FAMILIES,
    picture,
    reference_inputs,
    save_vision_checkpoint,
)

pytestmark = pytest.mark.slow

TEXT = f"Look:\n{PICTURE} and {PICTURE}\nHow do the two differ?"
# The first has whole and partial windows of Qwen2.5-VL, and more patches than one chunk.
IMAGES = [picture((700, 330), 1), picture((90, 250), 2)]


def check(folder, reference=None, dtype=torch.float16, tolerance=0.015):
    prompt = make_prompt(folder, TEXT, IMAGES)
    tokens, inputs = reference_inputs(folder, TEXT, IMAGES)
    assert prompt.tokens == tokens
    runner = start_runner(folder, CpuDevice(CpuOps(1)), dtype, context=512, step_tokens=48)
    assert_equals_transformers(
        reference or folder, prompt, score(runner, prompt), inputs, tolerance
    )


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_family_equals_transformers(family, tmp_path):
    check(save_vision_checkpoint(tmp_path, family))


def test_bfloat16_stays_close(tmp_path):
    """A processor with bfloat16 arithmetic computes the encoder in it, with its own attention."""
    check(save_vision_checkpoint(tmp_path, "qwen2_5_vl"), dtype=torch.bfloat16, tolerance=0.15)


@pytest.mark.parametrize("method", ["fp8", "gptq"])
def test_a_quantized_encoder_loads(method, tmp_path):
    tower = {"hidden_size": 288, "num_heads": 4, "intermediate_size": 224}
    folder = save_vision_checkpoint(tmp_path / "model", "qwen3_vl", vision=tower)
    only_the_encoder = r"(?!.*visual\.(blocks|merger|deepstack))"
    check(folder, reference=quantize_checkpoint(folder, method, exempt=only_the_encoder))
