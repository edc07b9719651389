"""The counts of conversations that `check` prints are what the real scheduler and cache achieve."""

import pytest
from msgspec.structs import replace

from appliance.config import CacheConfig
from benchmarks.capacity import held, new_prompt
from benchmarks.idle_engine import IdleServer
from tests.support.plans import plan

ANSWER_TOKENS = 400

CASES = pytest.mark.parametrize(
    ("name", "length"),
    [
        *((name, 4000) for name in ("Llama-3.1-8B", "Qwen3.5-27B", "gemma-4-31B", "gpt-oss-20b")),
        *((name, 32_000) for name in ("Qwen3.5-27B", "gemma-4-31B")),
        ("Qwen3.5-35B-A3B", 128_000),
    ],
)


def planned(name):
    return plan(name, "H100", cache=CacheConfig(11_000, 11_000))


def all_run_at_once(capacity, count, length):
    server = IdleServer(replace(capacity, host_pages=0))
    server.serve([new_prompt(length - ANSWER_TOKENS) for _ in range(count)], ANSWER_TOKENS)
    return server.most_running == count and not server.stats.preemptions_total


@CASES
def test_so_many_run_at_once_and_hardly_any_more(name, length):
    capacity = planned(name)
    count = capacity.running_sequences(length)
    assert all_run_at_once(capacity, count, length)
    assert not all_run_at_once(capacity, count + count // 20 + 2, length)


@CASES
def test_so_many_more_come_back_from_the_host_tier(name, length):
    capacity = planned(name)
    count = capacity.fitting_sequences(length) + capacity.offloaded_conversations(length)
    assert count <= held(IdleServer(capacity), length) <= 1.08 * count + 2


def test_max_running_bounds_the_count():
    capacity = replace(planned("Llama-3.1-8B"), max_rows=5)
    assert capacity.running_sequences(4000) == 5
    assert all_run_at_once(capacity, 5, 4000)
    assert not all_run_at_once(capacity, 6, 4000)
