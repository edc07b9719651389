"""Checks the answers of the CUDA path, as an operator would get them.

    python -m tests.cuda.served CHECK [CHECK ...]

`selftest` and `bench` run those commands. In `copy`, `logprobs` and `image`, the confined server
answers the OpenAI SDK. `encoder` times a vision encoder.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import transformers

from appliance.bench.report import render
from appliance.bench.session import run_bench
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.front.text.passages import SENTENCE
from appliance.runner.devices.discovery import open_cuda
from appliance.runner.kernel_checks.checks import all_checks
from appliance.spec import load_spec
from appliance.wire import Launch
from appliance.worker.selftest import main as run_selftest
from benchmarks.images import showing, time_encoder
from tests.cuda.double import ON_REAL_GPU, EmulatedGpu
from tests.cuda.excerpt import write_excerpt
from tests.support import vision
from tests.support.checkpoints import reference_logprobs
from tests.support.copier import save_copier
from tests.support.serving import NAME, Server
from tests.worker.checked import passages_of

EXCERPT = Path(__file__).parents[2] / "build" / "excerpt"
STREAMS, TOKENS = (16, 48) if ON_REAL_GPU else (2, 3)
# Triton's interpreter is slow, so a dry run leaves these kernels to their own tests.
DISABLED = () if ON_REAL_GPU else ("pipelined_matmul", "chunked_attention")
# The server may be this many times as far from float32 as transformers is in bfloat16.
TOLERANCE = 3
IMAGE_TOLERANCE = 0.1  # This is in nats.
QWEN_ENCODER = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOL = {"type": "function", "name": "weather", "parameters": CITY}


def chat(sdk, messages, *, stream):
    """Returns the prompt's tokens, the reply's, their logprobs, and the cached count."""
    reply = sdk.chat.completions.create(
        model=NAME,
        messages=messages,
        max_tokens=TOKENS,
        seed=len(messages[0]["content"]),
        temperature=1,
        logprobs=True,
        stream=stream,
        stream_options={"include_usage": True} if stream else None,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.logprobs]
    tokens = [token for choice in choices for token in choice.token_ids]
    scores = [entry.logprob for choice in choices for entry in choice.logprobs.content]
    assert len(tokens) == len(scores) == TOKENS
    cached = chunks[-1].usage.prompt_tokens_details.cached_tokens
    return chunks[0].prompt_token_ids, tokens, scores, cached


def conversation(sdk, number):
    """Runs two turns, and streams one of them."""
    messages = [{"role": "user", "content": f"Tell me about {'the sea and ' * number}the sky."}]
    first = chat(sdk, messages, stream=number % 2 == 0)
    messages += [{"role": "assistant", "content": "Blue."}, {"role": "user", "content": "Why?"}]
    second = chat(sdk, messages, stream=number % 2 == 1)
    assert second[-1] >= len(first[0]) // 16 * 16, "the second turn missed the cache"
    return first, second


def logprobs_under(model, turns):
    rows = []
    for prompt, tokens, *_ in turns:
        table = reference_logprobs(model, prompt + tokens).float()[len(prompt) - 1 : -1]
        rows.append(table[range(len(tokens)), tokens])
    return torch.cat(rows)


def engine_environment(*, emulated):
    """Returns the variables with which a server finds this checkout, and perhaps the emulator."""
    paths = [str(Path(__file__).parent / "emulated_engine")] if emulated else []
    paths += [str(Path(__file__).parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextlib.contextmanager
def confined_server(folder, **model):
    """Yields a server on CUDA, and fails unless it ran with every kernel that it tried."""
    engine = {"device": "cuda", "sandbox": True, "max_running": STREAMS, "stall_seconds": 600}
    engine["max_batch_tokens"] = None if ON_REAL_GPU else 96
    engine["disabled_kernels"] = list(DISABLED)
    with Server(folder, model={"max_context": 512, **model}, engine=engine) as server:
        try:
            server.start(env=engine_environment(emulated=not ON_REAL_GPU))
            assert server.metric("appliance_info", device="cuda:0", kernels="cuda") == 1
            assert "Seccomp:\t2" in Path(f"/proc/{server.engine().pid}/status").read_text()
            yield server
            assert server.metric("appliance_engine_restarts_total") == 0
            assert server.stop() == 0
        finally:
            print(server.log)
        setbacks = [line for line in server.logged("kernel_trial_ended") if "error" in line]
        setbacks += server.logged("kernel_disabled") + server.logged("safe_mode")
        assert not setbacks, [(line.get("kernel"), line["error"]) for line in setbacks]


def selftest(folder):
    engine = EngineConfig("cuda", max_running=2, max_batch_tokens=96, disabled_kernels=DISABLED)
    model, cache = ModelConfig(str(save_copier(folder)), max_context=128), CacheConfig(16, 16)
    with contextlib.ExitStack() as stack:
        if not ON_REAL_GPU:  # The test suite runs all the checks on the emulator already.
            first = dict(itertools.islice(all_checks(load_spec(folder)).items(), 2))
            stack.enter_context(
                mock.patch("appliance.worker.selftest.all_checks", return_value=first)
            )
            stack.enter_context(EmulatedGpu())
        sys.exit(run_selftest(Launch(str(folder), model, engine, cache), passages_of(folder)))


def copy(folder):
    """A model that is made here passes the sanity check, and continues a sentence."""
    with confined_server(save_copier(folder), sanity_check=True, quantization="int8") as server:
        request = {"prompt": f"{SENTENCE} Violet otters", "max_tokens": 3, "temperature": 0}
        text = server.sdk.completions.create(model=NAME, **request).choices[0].text
        (check,) = server.logged("sanity_check_passed")
    assert text == " sold nine brass", text
    print(f"The sanity check passed with {check['differences']}, and the SDK got {text!r}.")


def conversations(folder):
    with confined_server(folder) as server:
        with ThreadPoolExecutor(STREAMS) as pool:
            pairs = pool.map(conversation, [server.sdk] * STREAMS, range(STREAMS))
            turns = [turn for pair in pairs for turn in pair]
        response = server.sdk.responses.create(
            model=NAME, input="Oslo?", tools=[TOOL], tool_choice="required", temperature=0
        )
        assert json.loads(response.output[0].arguments)["city"] in ("Oslo", "Lima")
    return turns


def excerpt():
    if not (EXCERPT / "model.safetensors").exists():
        print(f"Downloading {EXCERPT}. With no network, see docs/internals/cuda.md.")
        write_excerpt(EXCERPT)
    return EXCERPT


def logprobs(_):
    """An excerpt of a trained model writes nonsense, but its weights have real outliers."""
    folder = excerpt()
    turns = conversations(folder)
    exact, rounded = (
        logprobs_under(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=kind), turns)
        for kind in (torch.float32, torch.bfloat16)
    )
    served = torch.tensor([logprob for turn in turns for logprob in turn[2]])
    ours, theirs = ((found - exact).abs() for found in (served, rounded))
    print(
        f"{len(exact)} logprobs over HTTP, from transformers in float32: mean {ours.mean():.4f}, "
        f"most {ours.max():.4f}. Its own bfloat16: {theirs.mean():.4f}, {theirs.max():.4f}."
    )
    assert ours.mean() < TOLERANCE * theirs.mean()
    assert ours.max() < TOLERANCE * theirs.max()


def image(folder):
    """The server's logprobs after an image must be those of transformers, on a tiny Qwen3-VL."""
    folder, picture = vision.save_vision_checkpoint(folder, "qwen3_vl"), vision.picture((96, 64))
    with confined_server(folder, images=True) as server:
        prompt, tokens, scores, _ = chat(server.sdk, showing(picture), stream=False)
    _, inputs = vision.reference_inputs(folder, vision.PICTURE, [picture])
    table = vision.reference_image_logprobs(folder, prompt + tokens, inputs)[len(prompt) - 1 : -1]
    error = (torch.tensor(scores) - table[range(TOKENS), tokens]).abs().max()
    print(f"After an image, {TOKENS} logprobs over HTTP are within {error:.4f} of transformers'.")
    assert error < IMAGE_TOLERANCE


def encoder(folder):
    """Times Qwen3.5's vision encoder, with random weights, on an image of a million pixels."""
    sizes, tokens = (QWEN_ENCODER, 1024) if ON_REAL_GPU else ({}, 4)
    folder = vision.save_vision_checkpoint(folder, "qwen3_5", vision=sizes)
    with contextlib.nullcontext() if ON_REAL_GPU else EmulatedGpu():
        seconds = time_encoder(open_cuda("cuda", torch.bfloat16), folder, tokens)
    print(f"The vision encoder takes {1000 * seconds:.1f} ms for an image of {tokens} tokens.")


def bench(_):
    """Prints the report of `appliance bench`, which has a dry run among its own tests."""
    model = ModelConfig(str(excerpt()), sanity_check=False)
    launch = Launch(model.source, model, EngineConfig("cuda"), CacheConfig())
    print(render(run_bench(launch, [], announce=print)))


if __name__ == "__main__":
    checks = {each.__name__: each for each in (selftest, copy, logprobs, image, encoder, bench)}
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](Path(scratch))
