"""Runs the workloads on the real scheduler and cache, with a runner that computes nothing."""

import pytest
from msgspec.structs import replace

from appliance.bench import suite
from appliance.bench.engine_target import EngineTarget
from appliance.bench.limits import Limits
from appliance.bench.roofline import Roofline
from appliance.bench.workloads import StreamTiming, Timing, Workload
from appliance.config import CacheConfig
from appliance.spec import load_spec
from benchmarks.idle_engine import VOCAB, IdleServer
from tests.spec.published import write_config
from tests.support.plans import plan

FAST = Limits(3e12, 5e10, 8e14, 8e14)


def results(tmp_path, name="Llama-3.1-8B", limits=FAST, **changes):
    capacity = replace(plan(name, "H100", cache=CacheConfig(12_000, 12_000)), **changes)
    target = EngineTarget(IdleServer(capacity).engine, VOCAB)
    roofline = Roofline(load_spec(write_config(tmp_path, name)))
    found = suite.Suite(target, capacity, roofline, limits).run(suite.BATCH_ON_CPU)
    return {result.name: result for result in found}


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Qwen3.5-27B", "gemma-4-31B"])
def test_every_kind_of_layer_state_returns_from_the_host_tier(tmp_path, name):
    found = results(tmp_path, name)
    assert all(isinstance(result, suite.BenchResult) for result in found.values()), found
    assert found["host_return"].limited_by != "matmul"
    assert found["host_return"].limit >= found["next_turn"].limit


def test_a_slow_device_gets_workloads_that_still_take_seconds(tmp_path):
    found = results(tmp_path, limits=Limits(4e10, 1e10, 5e11, 5e11))
    prefill, stream = found["prefill"], found["one_stream"]
    assert 1 < prefill.workload.prompt_tokens / prefill.limit <= suite.RUN_SECONDS
    assert 1 < stream.workload.new_tokens / stream.limit <= suite.RUN_SECONDS


@pytest.mark.parametrize(
    ("changes", "skipped"),
    [
        ({"host_pages": 0}, {"host_return"}),
        ({"host_pages": 2}, {"host_return"}),
        ({"max_rows": 1}, {"batch"}),
        ({"max_context": 16}, {"next_turn", "host_return"}),
    ],
)
def test_what_the_settings_rule_out_is_skipped_with_a_reason(tmp_path, changes, skipped):
    found = results(tmp_path, **changes)
    assert {name for name, each in found.items() if isinstance(each, suite.Skipped)} == skipped
    assert len(found) == 5


def test_the_decode_rate_counts_only_the_time_in_which_all_streams_run():
    streams = [StreamTiming(0, [1, 2, 3, 4, 5]), StreamTiming(0, [3, 4, 5, 5.1, 5.2])]
    timing = Timing(Workload(streams=2, prompt_tokens=30, new_tokens=5), streams)
    assert (timing.decode_rate, timing.prefill_rate, timing.output_rate) == (2, 20, 10 / 5.2)


def test_chunks_that_hold_several_tokens_give_the_same_decode_rate():
    timing = Timing(Workload(new_tokens=9), [StreamTiming(0, [1, 3, 5])])
    assert timing.decode_rate == 2
