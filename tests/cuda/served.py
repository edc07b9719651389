"""Checks the answers of the CUDA path, as an operator would get them.

    python -m tests.cuda.served selftest|copy|logprobs

`selftest` is that command. In the other two, the confined `appliance start` answers the OpenAI SDK.
"""

import contextlib
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.front.text.passages import SENTENCE
from appliance.wire import Launch
from appliance.worker.selftest import main as run_selftest
from tests.cuda.double import ON_REAL_GPU, EmulatedGpu
from tests.cuda.excerpt import write_excerpt
from tests.support.checkpoints import reference_logprobs
from tests.support.copier import save_copier
from tests.support.serving import NAME, Server
from tests.worker.checked import passages_of

EXCERPT = Path(__file__).parents[2] / "build" / "excerpt"
STREAMS, TOKENS = (16, 48) if ON_REAL_GPU else (2, 3)
# In bfloat16, as a multiple of how far transformers itself is from its float32 result.
TOLERANCE = 3
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOL = {"type": "function", "name": "weather", "parameters": CITY}


def chat(sdk, messages, *, stream):
    """The prompt's tokens, the reply's, their logprobs, and the tokens that were cached."""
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
    """Two turns, of which one is streamed."""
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
    """With it, a server finds this checkout, and its engine the emulated GPU if need be."""
    paths = [str(Path(__file__).parent / "emulated_engine")] if emulated else []
    paths += [str(Path(__file__).parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextlib.contextmanager
def confined_server(folder, **model):
    """Yields a server on CUDA, and fails unless it ran with every kernel that it tried."""
    engine = {"device": "cuda", "sandbox": True, "max_running": STREAMS, "stall_seconds": 600}
    engine["max_batch_tokens"] = None if ON_REAL_GPU else 96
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
    engine = EngineConfig("cuda", max_running=2, max_batch_tokens=96)
    model, cache = ModelConfig(str(save_copier(folder)), max_context=128), CacheConfig(16, 16)
    with contextlib.nullcontext() if ON_REAL_GPU else EmulatedGpu():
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


def logprobs(_):
    """An excerpt of a trained model writes nonsense, but its weights have real outliers."""
    folder = EXCERPT
    if not (folder / "model.safetensors").exists():
        print(f"Downloading {folder}. With no network, bring it along: see docs/cuda.md.")
        write_excerpt(folder)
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


if __name__ == "__main__":
    check = {each.__name__: each for each in (selftest, copy, logprobs)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
