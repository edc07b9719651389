"""Each family gives transformers' logprobs through the engine, CUDA kernels and graphs."""

import pytest
import torch

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.engine.core import EngineCore
from appliance.model.loader.weights import load_weights
from appliance.runner.devices.discovery import open_cuda
from appliance.spec import load_spec
from appliance.wire import Launch, Request, Sampling
from appliance.worker.boot import build_runner
from tests.model.loader.expected import PACKED, assert_as_expected
from tests.model.quantized import quantize_checkpoint
from tests.support.checkpoints import random_tokens, reference_logprobs, save_checkpoint, some_of

pytestmark = pytest.mark.slow

WINDOW, PROMPT, ANSWER = 12, random_tokens(21), 3
# These bound the error in a logprob, by the activations' type.
TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.15}


def generate(folder, dtype):
    """Returns the answer and the scores of all tokens but the first. Prefill takes two steps."""
    spec, device = load_spec(folder), open_cuda("cuda", dtype)
    launch = Launch(
        str(folder),
        ModelConfig(str(folder), max_context=32),
        EngineConfig(max_running=1, max_batch_tokens=16),
        CacheConfig(device_mib=4, host_mib=0),
    )
    weights = load_weights(folder, spec, device.ops, dtype, "none")
    runner = build_runner(device, spec, weights, launch)
    engine = EngineCore(runner, compile_grammar=None, speculate=False)
    engine.receive(Request(0, PROMPT, ANSWER, Sampling(seed=1), logprobs=5, score_prompt=True))
    outputs = []
    while engine.busy:
        outputs += engine.step().outputs
    scores = [*outputs[0].start.prompt_scores, *(s for output in outputs for s in output.scores)]
    return [token for output in outputs for token in output.tokens], scores


@pytest.mark.parametrize(
    ("family", "dtype", "quantized"),
    [
        ("qwen3_moe", torch.float16, None),
        ("gemma3", torch.bfloat16, None),
        ("gemma4", torch.bfloat16, None),
        ("gemma4_moe", torch.bfloat16, None),
        ("gemma4_edge", torch.bfloat16, None),
        ("qwen3_5", torch.float16, None),
        ("qwen3_5_moe", torch.float16, None),
        *(
            (family, torch.bfloat16 if "gemma" in family else torch.float16, None)
            for family in some_of("nemotron_h_moe", "phi3")
        ),
        ("gpt_oss", torch.bfloat16, {"method": "mxfp4"}),
        ("qwen3_moe", torch.bfloat16, {"method": "fp8"}),
        ("qwen3_moe", torch.float16, {"method": "gptq"}),
        ("llama", torch.float16, {"method": "gptq", "act_order": True}),
    ],
    ids=str,
)
def test_family_equals_transformers(request, family, dtype, quantized, tmp_path):
    windows = {"sliding_window": WINDOW} if family.startswith(("gemma", "gpt_oss")) else {}
    folder = plain = save_checkpoint(tmp_path / "model", family, **windows)
    if quantized:
        plain = quantize_checkpoint(folder, **quantized)
    gpu = request.getfixturevalue("gpu")  # not before: transformers should see no GPU
    answer, scores = generate(folder, dtype)
    assert gpu is None or gpu.counts["replays"] >= ANSWER - 1

    tokens = PROMPT + answer
    got, expected = [], []
    for row, token, score in zip(
        reference_logprobs(plain, tokens[:-1]), tokens[1:], scores, strict=True
    ):
        got += [score.logprob, *(value for _, value in score.top)]
        expected += row[[token, *(other for other, _ in score.top)]].tolist()
    assert got == pytest.approx(expected, abs=TOLERANCES[dtype])


@pytest.mark.parametrize(
    "name", ["llmcompressor-mixture", "modelopt-mixture", "modelopt-nvfp4-nemotron"]
)
def test_format_equals_the_tool_that_wrote_it(gpu, name):
    ops = open_cuda("cuda", torch.float16).ops
    assert_as_expected(PACKED / name, ops, TOLERANCES[torch.float16])
