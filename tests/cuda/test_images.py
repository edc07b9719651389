"""With images, each family gives transformers' logprobs through the CUDA kernels and graphs."""

from unittest import mock

import pytest
import torch

from appliance.runner.devices.discovery import open_cuda
from appliance.wire import Sampling
from tests.model.vision.rig import (
    add_mtp_head,
    assert_equals_transformers,
    make_engine,
    make_prompt,
    score,
    serve,
    start_runner,
)
from tests.support.vision import (
    PICTURE,
    picture,
    reference_inputs,
    save_vision_checkpoint,
    some_vision_families,
)

pytestmark = pytest.mark.slow

TEXT, IMAGES = f"See {PICTURE} now.", [picture((170, 100))]
# These bound the error in a logprob, as in test_families.py.
TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.15}


@pytest.mark.parametrize("family", some_vision_families("qwen3_vl", "gemma3"))
def test_family_equals_transformers(request, family, tmp_path):
    folder = save_vision_checkpoint(tmp_path, family)
    prompt, (_, inputs) = make_prompt(folder, TEXT, IMAGES), reference_inputs(folder, TEXT, IMAGES)
    dtype = torch.bfloat16 if "gemma" in family else torch.float16
    gpu = request.getfixturevalue("gpu")  # transformers must not see a GPU while it saves a model
    context = len(prompt.tokens) + 3
    runner = start_runner(folder, open_cuda("cuda", dtype), dtype, context=context, step_tokens=16)
    replays = gpu and gpu.counts["replays"]
    answer = score(runner, prompt)
    assert gpu is None or gpu.counts["replays"] >= replays + 2
    if gpu is not None:
        gpu.close()  # transformers' attention masks cannot be built under the emulator
    assert_equals_transformers(folder, prompt, answer, inputs, TOLERANCES[dtype])


def test_the_device_adds_accepted_drafts_to_m_rope_positions(request, tmp_path):
    """A step is sent before the last one's drafts are verified."""
    folder = add_mtp_head(save_vision_checkpoint(tmp_path, "qwen3_5"))
    prompt, (_, inputs) = make_prompt(folder, TEXT, IMAGES), reference_inputs(folder, TEXT, IMAGES)
    gpu, dtype = request.getfixturevalue("gpu"), torch.float16
    limits = {"context": 48, "step_tokens": 8, "speculation": "mtp"}
    runner = start_runner(folder, open_cuda("cuda", dtype), dtype, **limits)
    few = Sampling(seed=3, logit_bias=dict.fromkeys(range(3), 30))
    with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
        engine = make_engine(runner, speculate=True)
        (answer,), _ = serve(engine, [prompt.request(0, 16, few, logprobs=3)], prompt.pixels)
    assert any(step.unsettled for (step,), _ in forward.call_args_list)
    if gpu is not None:
        gpu.close()
    assert_equals_transformers(folder, prompt, answer, inputs, TOLERANCES[dtype])
