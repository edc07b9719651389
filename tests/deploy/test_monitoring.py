"""Checks the dashboard, the alerts and the manual against a real server's metrics and log."""

import json
import re

import pytest
import yaml

from appliance.system.progress import LABELS as PROGRESS_EVENTS
from tests.deploy.tools import ROOT, run
from tests.support.serving import NAME, OTHER_KEY, eventually

pytestmark = pytest.mark.slow

ALERTS = ROOT / "deploy/alerts.yml"
LOGGED_EVENT = re.compile(
    r'(?:log|logger\(\))\.(?:(?:info|warning|error|critical|exception)\(|log\(\s*.*,\n)\s*"(\w+)"'
)


# Each case is a sample a minute for the series that move. The first three minutes are quiet.
BURST, LASTING, SET = "0 0 0 20x20", "0 0 0+100x20", "0 0 0 1x20"
FAILED = 'appliance_requests_total{route="/v1/responses",status="500"}'
SLOW = 'appliance_time_to_first_token_seconds_bucket{le="%s"}'
CASES = {
    "ApplianceUnreachable": (6, {'up{job="appliance"}': "1 1 1 0x20"}),
    "ApplianceUnhealthy": (14, {"appliance_healthy{}": "1 1 1 0x20"}),
    "ApplianceEngineRestarted": (3, {"appliance_engine_restarts_total{}": SET}),
    "ApplianceSafeMode": (3, {"appliance_safe_mode{}": SET}),
    "ApplianceReloadFailed": (3, {"appliance_reload_failed{}": SET}),
    "ApplianceErrors": (5, {'appliance_errors_total{code="engine_error"}': BURST, FAILED: BURST}),
    "ApplianceHelperCrashed": (3, {'appliance_helper_failures_total{cause="crash"}': SET}),
    "ApplianceOverloaded": (14, {'appliance_errors_total{code="queue_full"}': LASTING}),
    "ApplianceSlowFirstToken": (14, {SLOW % le: LASTING for le in ("300.0", "+Inf")}),
    "ApplianceCacheTooSmall": (19, {"appliance_preemptions_total{}": LASTING}),
    "ApplianceStoreFailing": (3, {"appliance_store_failures_total{}": SET}),
    "ApplianceKeysRefused": (17, {'appliance_errors_total{code="invalid_api_key"}': LASTING}),
}


def scraped_series(server):
    return [
        name + "{" + ",".join(f'{label}="{text}"' for label, text in labels.items()) + "}"
        for name, labels, *_ in server.samples()
    ]


def as_input(values_by_series):
    return [
        {"series": series.replace("{", '{instance="one",', 1), "values": values}
        for series, values in values_by_series.items()
    ]


def test_each_alert_is_silent_at_rest_and_fires_on_its_first_cause(tiny_server, tmp_path):
    """The series come from a real scrape, which has them before anything has gone wrong."""
    rules = ALERTS.read_text()
    assert re.findall(r"alert: (\w+)", rules) == list(CASES)
    used = set(re.findall(r"appliance_\w+", rules))
    at_rest = {s: "0x22" for s in scraped_series(tiny_server) if s.partition("{")[0] in used}
    at_rest |= {'up{job="appliance"}': "1x22", "appliance_healthy{}": "1x22"}
    codes = "|".join(re.findall('code=~?"(.*?)"', rules)).split("|")
    assert {f'appliance_errors_total{{code="{code}"}}' for code in codes} <= set(at_rest)
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = []
    for alert, (minute, moving) in CASES.items():
        assert set(moving) <= set(at_rest), alert
        fired = [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
        checks = [
            {"expr": firing, "eval_time": "2m", "exp_samples": []},
            {"expr": firing, "eval_time": f"{minute}m", "exp_samples": fired},
        ]
        inputs = as_input(at_rest | moving)
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": checks})
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests})
    )
    run("promtool", "test", "rules", tmp_path / "test.yml")


def test_each_query_of_the_dashboard_finds_series_with_its_legends_labels(tiny_server, tmp_path):
    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    queries = []
    for target in targets:
        query = target["expr"].replace("$__rate_interval", "5m").replace("$instance", ".*")
        labels = re.findall(r"{{(\w+)}}", target["legendFormat"])
        queries += [query, *(f"({query}) unless on ({label}) vector(0)" for label in labels)]
    found = {"eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 1}]}
    test = {
        "interval": "1m",
        "input_series": as_input(dict.fromkeys(scraped_series(tiny_server), "0+1x10")),
        "promql_expr_test": [{"expr": f"count({query}) > bool 0", **found} for query in queries],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.yml")


def test_the_log_says_which_key_sent_which_bad_field_and_how_many_steps_it_waited(tiny_server):
    def logged(**fields):
        reply = tiny_server.post("/v1/completions", key=OTHER_KEY, prompt="Hi", **fields)
        request_id = reply.headers["X-Request-Id"]
        assert eventually(lambda: request_id in tiny_server.log)
        lines = tiny_server.logged("request")
        return next(line for line in lines if line["request_id"] == request_id)

    refused = logged(stream_options={"include_usage": "canary"})
    assert (refused["key"], refused["param"]) == ("second", "stream_options.include_usage")
    assert logged(stream_options={"canary": 1})["param"] == "stream_options.*"
    assert "canary" not in tiny_server.log
    assert logged(max_tokens=1)["first_token_steps"] == 1


def test_a_replys_id_finds_a_line_that_explains_its_time_in_the_manuals_terms(tiny_server):
    headers = {"X-Client-Request-Id": "job 7"}
    body = {"model": NAME, "prompt": "Hi", "max_tokens": 5, "ignore_eos": True}
    reply_id = tiny_server.call("POST", "/v1/completions", body, headers=headers).json["id"]
    assert eventually(lambda: reply_id in tiny_server.log)
    (line,) = (line for line in tiny_server.logged("request") if line.get("reply_id") == reply_id)
    assert (line["client_request_id"], line["finish_reason"]) == ("job 7", "length")
    assert (line["steps"], line["batch_sequences"], line["preemptions"]) == (5, 1, 0)
    parts = [line[f"{part}_seconds"] for part in ("prepare", "transit", "queue", "prefill")]
    assert sum(parts) == pytest.approx(line["first_token_seconds"], abs=0.001)
    page = (ROOT / "docs/logs.md").read_text()
    assert [field for field in line if f"`{field}`" not in page] == []


def test_the_manual_lists_exactly_the_events_that_are_logged():
    source = "".join(path.read_text() for path in (ROOT / "appliance").rglob("*.py"))
    table = (ROOT / "docs/logs.md").read_text().split("| `event` |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert set(listed) == {*LOGGED_EVENT.findall(source), *PROGRESS_EVENTS}


def test_the_manual_names_exactly_the_metrics_and_alerts_that_exist(tiny_server):
    page = (ROOT / "docs/metrics.md").read_text()
    exported = set(re.findall(r"^# TYPE (\S+)", tiny_server.get("/metrics").text, re.MULTILINE))
    assert set(re.findall(r"`((?:appliance_|vllm:)\w+)", page)) == exported
    assert set(re.findall(r"\bAppliance[A-Z]\w+", page)) == set(CASES)
