"""On the CPU kernels, tokens and logprobs are the same however they are scheduled or cached."""

from itertools import count

import pytest
import torch
from msgspec.structs import replace

from appliance.engine.core import EngineCore
from appliance.model.decoder import Decoder
from appliance.model.loader.weights import load_weights
from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.runner.model_runner import ModelRunner
from appliance.spec import load_spec
from appliance.wire import Sampling
from tests.engine.exactness import FEW, REQUESTS, serve
from tests.engine.rig import tight_capacity
from tests.support.checkpoints import save_checkpoint, some_of

pytestmark = pytest.mark.slow

CONTEXT = 256


class Model:
    def __init__(self, folder, cache):
        self.spec = load_spec(folder).with_cache(cache)
        self.device = CpuDevice(CpuOps(1))
        ops = self.device.ops
        weights = load_weights(folder, self.spec, ops, torch.bfloat16, "none")
        limits = {"max_tokens": 128, "max_logit_rows": 32, "max_drafted_tokens": 32}
        self.decoder = Decoder(self.spec, weights, ops, max_context=CONTEXT, **limits)
        self.cold = [serve(self.engine(), [request])[0][0] for request in REQUESTS]

    def engine(self, *, spare=100, states=100, host=0, step_tokens=128, speculate=False):
        """Returns a new engine with empty caches, which takes the decoder over from the last."""
        limits = self.spec.vocab_size, CONTEXT, 8, step_tokens, 32, speculate
        capacity = tight_capacity(self.spec.cache_kinds(), spare, states, host, *limits)
        runner = ModelRunner(self.device, self.decoder, capacity)
        ticks = count()  # Every step takes a millisecond, so the schedule is always the same.
        return EngineCore(
            runner, compile_grammar=None, speculate=speculate, clock=lambda: next(ticks) / 1000
        )


@pytest.fixture(
    scope="module",
    params=[
        *("llama", "mistral", "qwen3_moe", "gemma3", "gemma4_edge", "qwen3_5", "qwen3_5_moe"),
        *("llama-fp8", "gemma3-fp8", "qwen3_5-fp8"),
        *(f"{family}-fp8" for family in some_of("granite_hybrid")),
    ],
)
def model(request, tmp_path_factory):
    family, _, cache = request.param.partition("-")
    return Model(save_checkpoint(tmp_path_factory.mktemp("model"), family), cache or "auto")


def test_batched_and_then_hit_on_the_device(model):
    engine = model.engine()
    assert serve(engine, REQUESTS)[0] == model.cold
    answers, stats = serve(engine, REQUESTS)
    assert answers == model.cold
    assert stats.device.hit_tokens_total == 64 + 48 + 48 + 96


def test_loaded_from_the_host(model):
    engine = model.engine(spare=1, states=0, host=100)
    for _ in range(2):
        served = [serve(engine, [request]) for request in REQUESTS]
        assert [answers[0] for answers, _ in served] == model.cold
    assert served[-1][1].host.hit_tokens_total >= 200


@pytest.mark.parametrize("host", [0, 100])
def test_preempted(model, host):
    # Short prompts all fit at first, even in a window's pool.
    requests = [replace(request, prompt=request.prompt[:7], max_tokens=240) for request in REQUESTS]
    roomy, _ = serve(model.engine(), requests)
    # A recurrent state is first saved after 64 tokens, so with those there must be room for more.
    spare = 2 if all(kind.per_token for kind in model.spec.cache_kinds()) else 14
    answers, stats = serve(model.engine(spare=spare, states=3, host=host), requests)
    assert answers == roomy
    assert stats.preemptions_total > 0
    assert (stats.host.hit_tokens_total > 0) == bool(host)


def test_chunked_differently(model):
    assert serve(model.engine(step_tokens=19), REQUESTS)[0] == model.cold


def test_speculated(model):
    # Some models settle on one token in all the others, and then reject no draft.
    warm = replace(REQUESTS[1], id=len(REQUESTS), sampling=Sampling(2, logit_bias=FEW))
    expected = model.cold + serve(model.engine(), [warm])[0]
    engine = model.engine(speculate=True)
    for _ in range(2):
        answers, stats = serve(engine, [*REQUESTS, warm])
        assert answers == expected
    assert 20 < stats.accepted_tokens_total < stats.drafted_tokens_total


def test_an_answer_read_back_as_a_prompt_has_the_scores_that_it_was_sampled_with(model):
    engine, first = model.engine(), REQUESTS[3]
    _, tokens, scores = serve(engine, [first])[0][0]
    again = replace(first, prompt=first.prompt + tokens, max_tokens=0, score_prompt=True)
    assert serve(engine, [again])[0][0][0][-len(scores) :] == scores


def test_a_second_turn_goes_on_from_the_first_answer(model):
    engine, first = model.engine(), REQUESTS[3]
    tokens = serve(engine, [first])[0][0][1]
    second = replace(first, prompt=first.prompt + tokens + [1, 2, 3], max_tokens=8)
    answers, stats = serve(engine, [second])
    read = len(first.prompt) + len(tokens) - 1
    assert stats.device.hit_tokens_total == (read // 16 * 16 if engine._cache._recurrent else read)
    assert answers == serve(model.engine(), [second])[0]
