"""With the real plan and engine, published models get what their cards could give."""

import pytest

from appliance.config import CacheConfig
from benchmarks.capacity import LENGTHS, agents, each_tier, new_prompt
from benchmarks.idle_engine import IdleServer
from tests.support.plans import GPTQ, MODELS, plan

# Each tier has room for four of the longest conversations, or ten, which keeps the test short.
TIER_MIB = dict(zip(MODELS, (27_000, 9_000, 37_000, 6_500, 10_000), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_tier_holds_nine_tenths_of_what_it_could_as_the_traffic_changes(name):
    capacity = plan(name, "H100", cache=CacheConfig(TIER_MIB[name], TIER_MIB[name]))
    counts = list(each_tier(capacity, LENGTHS))
    assert all(held >= 0.9 * could > 0 for tiers in counts for held, could in tiers), counts


def test_a_27b_hybrid_in_int4_on_32_gb_runs_eight_agents_whose_later_turns_hit():
    running, hits = agents(plan("Qwen3.5-27B", "RTX 5090", "none", GPTQ))
    assert running == 8
    assert hits >= 0.9


def test_gemma_4_31b_in_gptq_on_24_gb_serves_a_context_of_30_000():
    capacity = plan("gemma-4-31B", "RTX 4090", "none", GPTQ)
    assert capacity.max_context >= 30_000
    server, prompt = IdleServer(capacity), new_prompt(capacity.max_context - 10)
    steps, forward = [], server.runner.forward
    server.runner.forward = lambda step: forward(step) or steps.append(sum(step.counts))
    ((answer, _),) = server.serve([prompt], 10)
    assert len(answer) == 10
    assert 64 <= len(prompt) / len(steps) <= max(steps) < capacity.max_step_tokens


@pytest.mark.parametrize(
    ("name", "card", "rows", "tokens"),
    [
        ("gemma-4-31B", "RTX 4090", 16, 512),
        ("gemma-4-31B", "H100", 256, 2048),
        ("Qwen3.5-27B", "RTX 4090", 64, 2048),
        ("Qwen3.5-27B", "RTX 5090", 128, 4096),
        ("Qwen3.5-27B", "H100", 256, 8192),
    ],
)
def test_a_steps_limits_follow_the_card(name, card, rows, tokens):
    capacity = plan(name, card, "none", GPTQ)
    assert (capacity.max_rows, capacity.max_step_tokens) == (rows, tokens)
