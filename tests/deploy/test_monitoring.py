"""What an operator sees: the dashboard, the log's line for a request, and the list of events."""

import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from appliance.front.call import HttpCall, PlanningRecord
from appliance.front.telemetry.metrics import Metrics
from appliance.front.tenancy.tenant import Tenant
from tests.deploy.test_deploy import ROOT, run
from tests.support.serving import OTHER_KEY, eventually

pytestmark = pytest.mark.slow

LOGGED_EVENT = re.compile(
    r'(?:log|logger\(\))\.(?:(?:info|warning|error|critical|exception)\(|log\(\s*.*,\n)\s*"(\w+)"'
)


def scraped_series(server):
    """Every series of a real scrape after some traffic, rising for ten minutes."""
    server.post("/v1/responses", input="Hi", max_output_tokens=4)
    server.post("/v1/completions", prompt="Hi", temperature=-1)
    lenient = Metrics("0", "toy")  # the shared server has no lenient key
    lenient.count_request(
        "/v1/completions", HttpCall(Tenant("first"), planning=PlanningRecord(["hint"])), 0
    )
    families = text_string_to_metric_families(lenient.render().decode())
    samples = [s for family in families for s in family.samples if "ignored" in s.name]
    for name, labels, value, *_ in samples + server.samples():
        selector = ",".join(f'{key}="{text}"' for key, text in labels.items())
        yield {"series": f'{name}{{instance="one",{selector}}}', "values": f"0+{int(value) + 1}x10"}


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
        "input_series": list(scraped_series(tiny_server)),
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


def test_the_manual_lists_exactly_the_events_that_are_logged():
    source = "".join(path.read_text() for path in (ROOT / "appliance").rglob("*.py"))
    table = (
        (ROOT / "docs/operations.md").read_text().split("| `event` | Says |")[1].split("\n\n")[0]
    )
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert set(listed) == set(LOGGED_EVENT.findall(source))
