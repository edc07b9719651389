"""Known reports and requests give known metrics and log fields. The tests move the clock."""

import re
import types
from pathlib import Path

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from appliance.config import Config
from appliance.front.call import EngineRecord, HttpCall, HttpRecord
from appliance.front.errors import ERROR_CODES, ApiError
from appliance.front.ipc.engine_client import EngineClient
from appliance.front.telemetry.metrics import Metrics
from appliance.front.tenancy.tenant import Tenant
from appliance.wire import Admitted, Output, Ready, Report, Request, Start, Stats, StepStats
from tests.front.loop import in_a_loop


class Front:
    """An engine client and its metrics, with room for four sequences."""

    def __init__(self):
        self.now = 0.0
        self.metrics = Metrics("0", "toy")
        self.metrics.tenants |= {"first", "second"}
        tables = {"model": {"source": "none"}, "auth": {"keys_file": "none"}}
        tables |= {"engine": {"max_running": 2}, "limits": {"max_waiting": 2}}
        self.client = EngineClient(msgspec.convert(tables, Config), self.metrics)
        self.metrics.engine.ready = ready = Ready("cpu", "reference", 100, 1600, 320)
        self.client.attach(ready, lambda _: None)

    def submit(self, at, choices=1):
        call = HttpCall(Tenant("first"), http=HttpRecord(began=self.now))
        self.now = at
        return call, self.client.submit([Request(0, [1] * 40, 8, choices=choices)], call)

    def report(self, at, *outputs, stats=None, **fields):
        self.now = at
        self.client.receive(Report(list(outputs), stats or Stats(), **fields))

    def samples(self, tenant=None):
        page = self.metrics.scrape(tenant).render().decode()
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    def value(self, name, **labels):
        (sample,) = (
            s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        )
        return sample.value

    def vllm(self, *names):
        values = {sample.name: sample.value for sample in self.samples()}
        return [values[f"vllm:{name}"] for name in names]


@pytest.fixture
def front(monkeypatch):
    front = Front()
    clock = types.SimpleNamespace(monotonic=lambda: front.now)
    for module in ("engine_client", "generation"):
        monkeypatch.setattr(f"appliance.front.ipc.{module}.time", clock)
    return front


def run_a_slow_request(front):
    """It waits in the queue, loads from the host tier, and is preempted after its second token."""
    front.report(0, stats=Stats(waiting=7), steps=[StepStats(9, 100, 100, 0)])
    call, _ = front.submit(at=1)
    front.report(3, admitted=[Admitted(0, 1.75, 40, 32, 24)], steps=[StepStats(2, 3, 500, 2)])
    start = Start(32, 1.75, steps=2, prefill_seconds=1, load_seconds=0.5)
    front.report(4, Output(0, [1], start=start), steps=[StepStats(1, 4, 8, 3)])
    front.report(5, Output(0, [2]), preempted=[0], steps=[StepStats(1, 4, 0, 4)])
    front.report(10, Output(0, [3, 4], finish="length"), steps=[StepStats(5, 1, 42, 0)])
    return call


@in_a_loop
async def test_the_parts_of_a_slow_requests_time_add_up(front):
    assert run_a_slow_request(front).engine == EngineRecord(
        prepare_seconds=1,
        sequences_ahead=7,
        transit_seconds=0.25,
        queue_seconds=1.75,
        prefill_seconds=1,
        host_tokens=24,
        host_wait_seconds=0.5,
        first_token_seconds=4,
        first_token_steps=2,
        decode_seconds=6,
        longest_gap_seconds=5,
        preemptions=1,
        steps=4,
        batch_sequences=3,
        batch_prefill_tokens=550,
    )


@pytest.mark.parametrize(("is_admitted", "expected"), [(False, (9, None)), (True, (2, 7))])
@in_a_loop
async def test_a_request_that_is_given_up_before_its_first_token_says_where_it_waited(
    front, is_admitted, expected
):
    call, generation = front.submit(at=1)
    front.report(10, admitted=[Admitted(0, 2, 40, 0, 0)] * is_admitted)
    generation.close()
    assert (call.engine.queue_seconds, call.engine.prefill_seconds) == expected


@in_a_loop
async def test_vllms_series_have_vllms_meanings(front):
    run_a_slow_request(front)
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 4,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 8,
        "external_prefix_cache_queries_total": 32,
        "external_prefix_cache_hits_total": 24,
        "time_to_first_token_seconds_sum": 4,
        "e2e_request_latency_seconds_sum": 10,
        "request_queue_time_seconds_sum": 1.75,
        "request_prefill_time_seconds_sum": 1,
        "request_decode_time_seconds_sum": 6,
        "request_inference_time_seconds_sum": 7,
        "request_time_per_output_token_seconds_sum": 2,
        "inter_token_latency_seconds_count": 2,
        "time_per_output_token_seconds_sum": 6,
        "iteration_tokens_total_sum": 659,
    }
    assert dict(zip(expected, front.vllm(*expected), strict=True)) == expected
    assert front.value("vllm:cache_config_info", block_size="16", num_gpu_blocks="100") == 1
    lengths = [s for s in front.samples() if s.name == "vllm:request_prompt_tokens_bucket"]
    assert [(s.labels["le"], s.value) for s in lengths[-4:]] == [
        *(("20.0", 0), ("50.0", 1), ("100.0", 1), ("+Inf", 1))
    ]
    assert front.value("appliance_step_seconds_sum") == 18
    assert front.value("appliance_step_tokens_total", phase="decode") == 9


@in_a_loop
async def test_each_choice_counts_as_a_request_under_its_finish_reason(front):
    (_, both), (_, left), _ = front.submit(0, choices=2), front.submit(0), front.submit(0)
    front.report(1, *(Output(n, [1] * (n + 1), start=Start(0, 0)) for n in range(4)))
    both.stop(0)
    left.close()
    front.report(2, Output(1, [1], finish="length"))
    front.client.lose_engine(first_unread_id=4)
    for reason in ("stop", "length", "abort", "error"):
        assert front.value("vllm:request_success_total", finished_reason=reason) == 1
    assert front.vllm("request_generation_tokens_sum", "request_prompt_tokens_count") == [4, 2]
    assert front.vllm("request_max_num_generation_tokens_sum", "request_params_n_sum") == [3, 2]


@in_a_loop
async def test_a_keys_tokens_count_while_its_request_runs_and_only_once(front):
    call, _ = front.submit(0)
    front.report(1, Output(0, [1], start=Start(0, 0)))
    counted = []
    for call.reply.completion_tokens in (1, 5):
        counted.append(front.value("appliance_completion_tokens_total", key="first"))
    front.metrics.requests.count_request("/v1/completions", call, 2)
    counted.append(front.value("appliance_completion_tokens_total", key="first"))
    assert counted == [1, 5, 5]


@in_a_loop
async def test_no_series_appears_only_once_it_has_something_to_count(front):
    def series():
        return {(s.name, *sorted(s.labels.items())) for s in front.samples()}

    front.metrics.requests.add_routes(["/v1/completions"])
    before = series()
    call = run_a_slow_request(front)
    call.planning.ignored.append("hint")
    call.http.status, call.http.error_code = 429, "rate_limit_exceeded"
    front.metrics.requests.count_request("/v1/completions", call, 10)
    assert series() == before


def test_every_error_code_in_the_source_or_the_manual_is_listed():
    root = Path(__file__).parents[3]
    source = "".join(path.read_text() for path in (root / "appliance/front").rglob("*.py"))
    rows = re.findall(r"^\| [45]\d\d[\d, ]*\|(.*?)\|", (root / "docs/api.md").read_text(), re.M)
    used = re.findall(r"`([a-z_]+)`", "".join(rows))
    used += re.findall(r'(?:\bcode=|\.abort\(|end_reason = )"(\w+)"', source)
    used += re.findall(r'(?:overloaded|unavailable)\((?:f?".*?"|\w+), "(\w+)"', source)
    assert len(set(used)) > 25
    assert set(used) - set(ERROR_CODES) == set()


def test_a_keys_cache_is_shown_only_to_it_and_is_gone_with_the_engine(front):
    def cache(tenant):
        samples = [s for s in front.samples(tenant) if s.name == "appliance_key_kv_bytes"]
        return {(s.labels["key"], s.labels["tier"]): s.value for s in samples}

    front.report(0, stats=Stats(preemptions_total=3), tenant_bytes={"first": (1, 2)})
    front.report(1, stats=Stats(preemptions_total=4))
    assert cache("first") == {("first", "device"): 1, ("first", "host"): 2}
    assert "first" not in repr([sample.labels for sample in front.samples("second")])
    front.metrics.engine.retire_engine()
    front.report(2, stats=Stats(preemptions_total=1))
    assert set(cache(None).values()) == {0}
    assert (
        front.vllm("num_preemptions_total") == [front.value("appliance_preemptions_total")] == [5]
    )


@pytest.mark.parametrize(("now", "expected"), [(21, "1"), (50, "15"), (1000, "60")])
@in_a_loop
async def test_a_full_queue_says_to_retry_after_half_of_its_longest_wait(front, now, expected):
    front.submit(at=0)
    front.submit(at=20, choices=3)
    front.report(20, Output(0, [1], start=Start(0, 0)))
    with pytest.raises(ApiError, match="queue_full") as refusal:
        front.submit(at=now)
    assert refusal.value.headers == {"Retry-After": expected}
