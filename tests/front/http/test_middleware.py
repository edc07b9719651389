"""Tests which requests the middleware lets through and what it logs, on a real socket."""

import contextlib

import pytest
import structlog

from appliance.front.api.routes import table as routes  # noqa: F401  (the routes' schemas name the API's fields)
from appliance.front.tenancy import memory
from tests.front.http.rig import AUTHORIZATION, Rig, head, post
from tests.support.serving import KEY, OTHER_KEY, eventually


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    tables = {"server": {"root_path": "/llm"}, "policy": {"scopes": ["generate", "metrics"]}}
    with Rig(tmp_path_factory.mktemp("middleware"), **tables) as started:
        yield started


@pytest.fixture
def logged():
    merge = structlog.contextvars.merge_contextvars
    with structlog.testing.capture_logs([merge]) as entries:
        yield entries


@pytest.mark.parametrize(
    "target",
    [
        *("POST /echo", "GET /metrics", "GET /version", "GET /absent", "OPTIONS /echo"),
        *("POST /health", "GET /health/", "GET //health", "GET /health/../version"),
        *("GET /health%0A", "GET /version?/health", "GET /llm/version", "GET /llmhealth"),
        *("GET http://health/version", "OPTIONS *", "CONNECT test:1"),
    ],
)
def test_everything_but_reading_health_needs_a_key(rig, target):
    reply = rig.exchange(head(target))
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert reply.headers["X-Request-Id"]


@pytest.mark.parametrize(
    ("value", "status"),
    [
        (f"Bearer {KEY}", 200),
        (f"bearer   {KEY}", 200),
        (f"Bearer {KEY[:-1]}", 401),
        (f"Bearer {KEY}x", 401),
        (f"Basic {KEY}", 401),
        (KEY, 401),
        ("Bearer", 401),
        ("Bearer \u00e9", 401),
    ],
)
def test_only_a_whole_bearer_key_counts(rig, value, status):
    assert rig.exchange(head("GET /version", f"Authorization: {value}")).status == status


def test_a_whole_url_is_a_target_too(rig):
    assert rig.exchange(head("GET http://test:80/version", AUTHORIZATION)).status == 200


def test_health_is_open_to_get_and_head_and_takes_no_body(rig):
    assert [rig.call(method, "/health", key=None).status for method in ("GET", "HEAD")] == [200] * 2
    assert rig.call("GET", "/health", b"x" * 1000, key=None).status == 413


def test_metrics_can_be_opened(tmp_path):
    with Rig(tmp_path, auth={"public_metrics": True}) as rig:
        assert [rig.get(path, key=None).status for path in ("/metrics", "/version")] == [200, 401]


@pytest.mark.parametrize(
    "headers",
    [
        (AUTHORIZATION, "Authorization: Bearer other"),
        (AUTHORIZATION, "Content-Length: 5", "Transfer-Encoding: chunked"),
    ],
    ids=["two-keys", "two-lengths"],
)
def test_ambiguous_headers_are_refused_and_end_the_connection(rig, headers):
    reply = rig.exchange(head("POST /echo", *headers) + b"0\r\n\r\n")
    assert (reply.status, reply.headers["Connection"]) == (400, "close")


def test_a_compressed_body_is_refused(rig):
    assert rig.call("POST", "/echo", b"x", headers={"Content-Encoding": "gzip"}).status == 415


def test_there_is_no_redirect_no_cors_and_no_server_header(rig):
    reply = rig.get("/version/", headers={"Host": "other.test", "Origin": "https://other.test"})
    assert (reply.status, reply.json["error"]["code"]) == (404, "not_found")
    names = {name.lower() for name in reply.headers}
    assert not names & {"location", "server", "access-control-allow-origin"}


def test_another_method_gets_a_json_405(rig):
    reply = rig.get("/echo")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert reply.json["error"]["code"] == "method_not_allowed"


def test_the_root_path_may_be_there_or_already_cut(rig):
    statuses = [rig.get(path).status for path in ("/llm/version", "/version", "/llm/llm/version")]
    assert statuses == [200, 200, 404]
    assert rig.get("/llm/health", key=None).status == 200


@pytest.mark.parametrize(
    ("given", "kept"), [("job-17", True), ("x" * 129, False), ('a"b', False), ("a b", False)]
)
def test_a_sane_request_id_is_kept(rig, given, kept):
    returned = rig.get("/version", headers={"X-Request-Id": given}).headers["X-Request-Id"]
    assert returned == given if kept else returned.startswith("req_")


def test_the_log_has_ids_and_names_and_nothing_else_that_was_sent(rig, logged):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"X-Request-Id": "mine", "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    assert rig.call("POST", "/crash?canary", b"canary", headers=headers).status == 500
    assert rig.call("CANARY", "/canary%0Aforged", headers={"traceparent": "canary"}).status == 404
    assert rig.get("/version", key="canary").status == 401
    assert eventually(lambda: logged and logged[-1].get("status") == 401)
    crash, first, second, _ = logged[-4:]
    assert (crash["event"], crash["request_id"]) == ("request_crashed", "mine")
    assert (first["key"], first["trace_id"], first["route"]) == ("first", trace, "/crash")
    assert (second["method"], second["route"], "trace_id" in second) == ("other", "other", False)
    assert "canary" not in repr(logged).lower()
    assert KEY not in repr(logged)


@pytest.mark.parametrize(
    ("header", "value", "field", "shown"),
    [
        ("X-Client-Request-Id", '{job "7"}', "client_request_id", '{job "7"}'),
        ("X-Client-Request-Id", b"a\x1b[2J\xff", "client_request_id", "a%1B[2J%FF"),
        ("X-Client-Request-Id", "x" * 9000, "client_request_id", "x" * 512),
        ("X-Request-Id", "job 7", "client_request_id", "job 7"),
        ("X-Forwarded-For", "10.0.0.1, 2001:db8::7", "forwarded_for", "2001:db8::7"),
        ("X-Forwarded-For", "10.0.0.1, any text", "forwarded_for", None),
    ],
    ids=range(6),
)
def test_a_clients_own_ids_are_logged_as_bounded_plain_text(
    rig, logged, header, value, field, shown
):
    request_id = rig.get("/version", headers={header: value}).headers["X-Request-Id"]
    assert eventually(lambda: logged and logged[-1]["request_id"] == request_id)
    line = logged[-1]
    assert (line.get(field), line["client"], line["key_id"]) == (shown, "127.0.0.1", "first/1of1")


@pytest.mark.parametrize(
    ("names", "header"),
    [
        ([], None),
        (["tools[2]", "a.b_c", "tools[2]"], "tools[2], a.b_c"),
        (["a\r\nSet-Cookie: b", "c, +1 more"], "a%0D%0ASet-Cookie:%20b, c%2C%20%2B1%20more"),
        (["\u00e9\ud83d", ""], '%C3%A9%3F, ""'),
        (["x" * 5000], "x" * 80 + "..."),
    ],
)
def test_what_was_ignored_is_named_in_a_header_as_plain_text(rig, names, header):
    assert rig.call("POST", "/ignore", names).headers["X-Ignored"] == header


def test_a_long_list_of_ignored_names_is_cut_and_counted_but_not_logged(rig, logged):
    names = [f"canary{i}" for i in range(5000)]
    header = rig.call("POST", "/ignore", names * 2, key=OTHER_KEY).headers["X-Ignored"]
    *shown, rest = header.split(", ")
    assert (shown, rest) == (names[: len(shown)], f"+{5000 - len(shown)} more")
    assert 1000 < len(header) <= 1024
    assert rig.metric("appliance_ignored_fields_total", key="second") == 5000
    assert "canary" not in repr(logged) + rig.get("/metrics").text


def test_one_key_cannot_take_more_than_its_share(tmp_path):
    with Rig(tmp_path, limits={"max_requests_per_key": 1}) as rig:
        with contextlib.closing(rig.send("POST", "/wait")):
            assert eventually(lambda: rig.running)
            assert rig.call("POST", "/echo").json["error"]["code"] == "key_limit"
            assert rig.call("POST", "/echo", key=OTHER_KEY).status == 200
            assert rig.get("/metrics").status == 200
        assert eventually(lambda: not rig.middleware.open_requests)
        assert rig.call("POST", "/echo").status == 200


def test_all_open_bodies_together_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "BODIES_HELD", 1)
    body = b"x" * 700_000
    with Rig(tmp_path, limits={"max_body_mib": 1}) as rig:
        with rig.connect() as holder:
            holder.sendall(post("/wait", body))
            assert eventually(lambda: rig.running)
            assert rig.call("POST", "/echo", body).status == 429
        assert eventually(lambda: not rig.middleware.open_requests)
        assert rig.call("POST", "/echo", body).status == 200


def test_one_keys_bodies_leave_room_for_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "BODIES_HELD", 2)
    monkeypatch.setattr(memory, "BODIES_RESERVED", 1)
    with Rig(tmp_path, limits={"max_body_mib": 1}) as rig, contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(rig.connect()).sendall(post("/wait", b"x" * (1 << 20)))
        assert eventually(lambda: rig.running == 2)
        assert rig.call("POST", "/echo", b"x").json["error"]["code"] == "too_many_bodies"
        assert rig.call("POST", "/echo", b"x" * 500_000, key=OTHER_KEY).status == 200


@pytest.mark.parametrize(
    ("target", "generator", "scraper"),
    [
        ("POST /echo", 200, 403),
        ("GET /v1/models", 404, 403),
        ("GET /metrics", 403, 200),
        ("GET /metrics%0A", 404, 403),
        ("GET /llm/%6detrics", 403, 200),
        ("GET /version", 200, 200),
    ],
)
def test_a_key_reaches_only_the_routes_of_its_scopes(tmp_path, target, generator, scraper):
    policy = {"scopes": ["generate"], "keys": {"second": {"scopes": ["metrics"]}}}
    with Rig(tmp_path, policy=policy, server={"root_path": "/llm"}) as rig:
        statuses = [rig.call(*target.split(), key=key).status for key in (KEY, OTHER_KEY)]
    assert statuses == [generator, scraper]


def test_a_request_rate_is_for_one_key_and_its_refusals_are_counted(tmp_path):
    with Rig(tmp_path, policy={"keys": {"first": {"requests_per_minute": 2}}}) as rig:
        replies = [rig.call("POST", "/echo") for _ in range(4)]
        left = [(r.status, r.headers["x-ratelimit-remaining-requests"]) for r in replies]
        assert left == [(200, "1"), (200, "0"), (429, "0"), (429, "0")]
        assert 1 <= int(replies[-1].headers["Retry-After"]) <= 60
        others = [rig.call("POST", "/echo", key=OTHER_KEY) for _ in range(4)]
        assert [reply.status for reply in others] == [200] * 4
        assert "ratelimit" not in str(others[0].headers)
        rig.get("/version", key="wrong")
        counted = [s for s in rig.samples() if s.name == "appliance_key_errors_total" and s.value]
        labels = {"key": "first", "code": "rate_limit_exceeded"}
        assert [(sample.labels, sample.value) for sample in counted] == [(labels, 2)]


@pytest.mark.parametrize(
    ("param", "shown"),
    [
        ("temperature", "temperature"),
        ("best_of", "best_of"),
        ("use_beam_search", "use_beam_search"),
        ("tools[12].function.parameters", "tools[].function.parameters"),
        ("messages[0].content[3].type", "messages[].content[].type"),
        ("canary", "*"),
        ("metadata.canary.user", "metadata.*"),
        ("messages[canary]", "messages[]"),
        ("user." * 100, ".".join(["user"] * 8)),
    ],
)
def test_the_log_names_a_refused_field_in_the_apis_own_words(rig, logged, param, shown):
    request_id = rig.call("POST", "/refuse", param).headers["X-Request-Id"]
    assert eventually(lambda: logged and logged[-1]["request_id"] == request_id)
    assert logged[-1]["param"] == shown
    assert "canary" not in repr(logged)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "base URL ends in /v1"),
        ("/v1/v1/chat/completions", "/v1 twice"),
        ("/llm/v1/embeddings", "This server has /health, "),
    ],
)
def test_the_advice_of_a_404_fits_the_path(rig, path, advice):
    assert advice in rig.get(path).json["error"]["message"]


def test_a_draining_gate_refuses_new_work_and_closes_the_connection(tmp_path):
    with Rig(tmp_path) as rig:
        rig.middleware.draining = True
        reply = rig.call("POST", "/echo")
        assert (reply.status, reply.headers["Connection"]) == (503, "close")
        assert rig.get("/metrics").status == 200
