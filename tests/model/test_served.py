"""Families with experts, windows or recurrent state are right and exact on a real server."""

import pytest
import torch

from appliance.capacity.pages import PageLayout
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.spec import load_spec
from appliance.wire import Launch, Request, Sampling
from appliance.worker.boot import boot
from tests.support.checkpoints import (
    WINDOW,
    load_model,
    random_tokens,
    reference_logprobs,
    save_checkpoint,
    some_of,
)
from tests.support.serving import Server

pytestmark = pytest.mark.slow

FAMILIES = some_of(
    *("qwen3_moe", "gemma3", "gemma4", "gemma4_moe", "gemma4_edge", "qwen3_5", "qwen3_5_moe"),
    *("gpt_oss", "nemotron_h_moe"),
)
CONTEXT, STEP_TOKENS, MIB = 2304, 256, 1 << 20


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def server(folder):
    """Its device cache holds little more than one longest sequence."""
    layout = PageLayout.of(load_spec(folder).cache_kinds())
    least = layout.running_pages(CONTEXT, STEP_TOKENS) * layout.page_bytes
    with Server(
        folder,
        # Some processors round activations to bfloat16 for such weights, and none to float16.
        model={"max_context": CONTEXT, "dtype": "float16"},
        engine={"max_batch_tokens": STEP_TOKENS},
        cache={"device_mib": -(-least // MIB) + 1, "host_mib": 128},
    ) as server:
        yield server.start()


def sample(server, prompts, salt, max_tokens=24):
    """Returns the tokens and logprobs for each prompt, and how many prompt tokens were cached."""
    reply = server.complete(
        prompts,
        max_tokens=max_tokens,
        temperature=1,
        seed=7,
        logprobs=2,
        ignore_eos=True,
        cache_salt=salt,
    ).json
    answers = [choice["logprobs"] for choice in reply["choices"]]
    return answers, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def device_tokens(server):
    return int(server.metric("appliance_kv_capacity_tokens", tier="device"))


def test_logprobs_equal_transformers(server, folder):
    prompt = random_tokens(STEP_TOKENS + WINDOW)
    (choice,) = server.complete(prompt, max_tokens=8, echo=True, logprobs=0, ignore_eos=True).json[
        "choices"
    ]
    got = torch.tensor(choice["logprobs"]["token_logprobs"][1:])

    tokens, model = list(prompt), load_model(folder)
    for _ in range(8):
        expected = reference_logprobs(model, tokens)
        tokens.append(int(expected[-1].argmax()))
    torch.testing.assert_close(got, expected[range(len(expected)), tokens[1:]], atol=0.02, rtol=0)


def test_cold_cached_and_offloaded_runs_agree_exactly(server):
    def from_host():
        return server.metric("appliance_cached_tokens_total", tier="host")

    prompt = random_tokens(300, seed=1)
    cold, cached = sample(server, prompt, "tiers")
    assert cached == 0
    before = from_host()
    assert sample(server, prompt, "tiers") == (cold, 288)
    assert from_host() == before

    for seed in range(2, 4 + device_tokens(server) // 2000):
        sample(server, random_tokens(2000, seed), "flood", max_tokens=1)
    assert sample(server, prompt, "tiers") == (cold, 288)
    assert from_host() == before + 288


def test_batched_and_preempted_runs_agree_exactly_with_lone_ones(server):
    # Several prompts fit together. Their answers would not, even if all pages held full attention.
    share = device_tokens(server) // 8
    prompts = [random_tokens(size, seed=size) for size in (3, 50, *range(share - 207, share - 200))]
    alone = [sample(server, prompt, "alone", 384)[0][0] for prompt in prompts]
    before = server.metric("appliance_preemptions_total")
    assert sample(server, prompts, "together", 384)[0] == alone
    assert server.metric("appliance_preemptions_total") > before


def test_a_second_turn_reuses_the_first(server):
    messages = [
        {
            "role": "user",
            "content": bytes(97 + token % 26 for token in random_tokens(1981)).decode(),
        }
    ]
    first = server.chat("", messages=messages, max_tokens=20, ignore_eos=True).json
    assert first["usage"]["prompt_tokens"] == 2000
    # The answer comes back changed, as when a template drops its reasoning.
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    fields = {"messages": messages, "max_tokens": 8, "logprobs": True, "ignore_eos": True}
    second, cold = server.chat("", **fields).json, server.chat("", cache_salt="cold", **fields).json
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 1800
    assert second["choices"] == cold["choices"]


def boot_engine(folder, speculation):
    engine = EngineConfig(device="cpu", threads=1, max_running=2, speculation=speculation)
    cache = CacheConfig(device_mib=16, host_mib=0)
    return boot(Launch(str(folder), ModelConfig(str(folder), max_context=256), engine, cache))[0]


def test_speculation_is_exact(folder):
    # With only three tokens the text repeats often, so there are right and wrong drafts.
    sampling = Sampling(seed=1, temperature=0.5, logit_bias=dict.fromkeys(range(3), 100))
    scores = {}
    for speculation in ("off", "ngram"):
        engine, reports = boot_engine(folder, speculation), []
        engine.receive(Request(0, [0, 1, 2] * 10, 3 * WINDOW, sampling, logprobs=1))
        while engine.busy:
            reports.append(engine.step())
        outputs = [output for report in reports for output in report.outputs]
        scores[speculation] = [score for output in outputs for score in output.scores]
    assert scores["ngram"] == scores["off"]
    assert reports[-1].stats.drafted_tokens_total > reports[-1].stats.accepted_tokens_total > 0
