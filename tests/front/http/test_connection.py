"""Tests what a client can do to a connection, on real sockets."""

import contextlib
import http.client
import socket
import time

import psutil
import pytest

from appliance.front.http import connection
from tests.front.http.rig import AUTHORIZATION, Rig, head, post, read_reply, read_to_end
from tests.support.serving import OTHER_KEY, eventually

CHUNKED = "Transfer-Encoding: chunked"


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, limits={"max_body_mib": 1}) as started:
        yield started


@pytest.fixture
def hasty(tmp_path):
    with Rig(tmp_path, limits={"body_seconds": 0.3}) as started:
        yield started


def test_a_reply_to_an_unread_body_leaks_no_connection(rig):
    before = psutil.Process().num_fds()
    for _ in range(70):
        reply = rig.exchange(head("POST /echo", CHUNKED) + b"1\r\na\r\n" * 30 + b"0\r\n\r\n")
        assert reply.status == 401
    assert eventually(lambda: not rig.http.connections)
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize(("key", "status"), [({"key": None}, 401), ({}, 413)])
def test_an_early_refusal_reaches_a_client_that_is_still_uploading(rig, key, status):
    reply = rig.call("POST", "/echo", b" " * 30_000_000, **key)
    assert (reply.status, reply.headers["Connection"]) == (status, "close")


def test_a_refused_upload_is_not_read_for_ever(rig, monkeypatch):
    monkeypatch.setattr(connection, "LINGER_SECONDS", 0.1)
    with rig.connect() as client:
        client.sendall(head("POST /echo", "Content-Length: 999999999999"))
        assert read_reply(client).status == 401
        assert eventually(lambda: not rig.http.connections)


def test_a_chunked_body_is_counted_against_the_limit(rig):
    chunks = (b"10000\r\n" + b"a" * 0x10000 + b"\r\n") * 17
    reply = rig.exchange(head("POST /echo", AUTHORIZATION, CHUNKED) + chunks)
    assert (reply.status, reply.json["error"]["code"]) == (413, "body_too_large")
    assert len(rig.exchange(post("/echo", b"a" * (1 << 20))).text) == 1 << 20


def test_a_dripped_body_gets_408(hasty):
    with hasty.connect() as client:
        client.sendall(head("POST /echo", AUTHORIZATION, "Content-Length: 100000"))
        assert eventually(lambda: client.send(b"a") and hasty.calls)
        assert read_reply(client).json["error"]["code"] == "body_timeout"


def test_a_dripped_head_gets_408(hasty):
    with hasty.connect() as client:
        client.sendall(b"GET /health HTTP/1.1\r\nX-Slow: ")
        assert eventually(lambda: client.send(b"a") and hasty.calls)
        reply = read_reply(client)
        assert (reply.status, reply.json["error"]["code"]) == (408, "head_timeout")


def test_a_healthy_stream_outlives_the_body_deadline(hasty):
    assert hasty.call("POST", "/tick").text == "tick " * 10


@pytest.mark.parametrize(
    "after", [b"", b"\r\n", post("/echo"), b"x" * 600_000], ids=["none", "crlf", "request", "junk"]
)
def test_a_disconnect_cancels_the_handler_whatever_followed_the_body(rig, after):
    with rig.connect() as client:
        client.sendall(post("/wait") + after)
        assert eventually(lambda: rig.running == 1)
    assert eventually(lambda: not rig.running and not rig.http.connections)
    assert (rig.calls[0].http.status, rig.calls[0].http.error_code) == (499, "client_left")


def test_endless_input_behind_a_request_is_cut_off(rig):
    with rig.connect() as client, pytest.raises(ConnectionError):
        client.sendall(post("/wait") + b"x" * 50_000_000)
    assert eventually(lambda: not rig.running)


def test_a_client_that_never_reads_is_cut_off(hasty):
    with hasty.connect() as client:
        client.sendall(post("/flood"))
        assert eventually(lambda: hasty.calls and not hasty.http.connections)
    assert hasty.calls[0].http.error_code == "slow_reader"


def test_a_client_that_never_reads_does_not_hang_the_shutdown(rig):
    with rig.connect() as client:
        client.sendall(post("/flood"))
        assert client.recv(1)
        rig.stop()
    assert rig.calls[0].http.error_code == "server_stopped"


def test_past_the_connection_cap_comes_429_and_health_still_answers(tmp_path):
    with Rig(tmp_path, limits={"max_connections": 3}) as rig, contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(rig.connect()).sendall(post("/wait"))
        assert eventually(lambda: rig.running == 3)
        reply = rig.exchange(post("/echo"))
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert rig.health() == 200
        stack.close()
        assert eventually(lambda: not rig.http.connections)
        assert rig.exchange(post("/echo")).status == 200


def test_connections_are_bounded_even_past_the_spare_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SPARE_CONNECTIONS", 2)
    monkeypatch.setattr(connection, "SPARE_SECONDS", 60)
    with Rig(tmp_path, limits={"max_connections": 2}) as rig, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(rig.connect()) for _ in range(10)]
        assert clients[-1].recv(1) == b""
        assert len(rig.http.connections) <= 4


def test_a_key_with_every_connection_gives_way_down_to_its_share(tmp_path):
    tables = {"limits": {"max_connections": 6}, "policy": {"keys": {"second": {"share": 2}}}}
    with Rig(tmp_path, **tables) as rig, contextlib.ExitStack() as stack:
        idle = stack.enter_context(rig.connect())
        idle.sendall(post("/echo"))
        assert read_reply(idle).status == 200
        for _ in range(5):
            stack.enter_context(rig.connect()).sendall(post("/wait"))
        assert eventually(lambda: rig.running == 5)
        for taken in range(4):  # the idle one goes first
            stack.enter_context(rig.connect()).sendall(post("/wait", key=OTHER_KEY))
            assert eventually(lambda: (rig.running, len(rig.calls)) == (6, 1 + taken))  # noqa: B023
        assert [(c.tenant.name, c.http.error_code) for c in rig.calls[1:]] == [
            ("first", "evicted")
        ] * 3
        for request in (post("/echo"), post("/echo", key=OTHER_KEY)):
            assert rig.exchange(request).json["error"]["code"] == "too_many_connections"


def test_a_keys_refused_connections_do_not_keep_another_key_out(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SPARE_CONNECTIONS", 2)
    monkeypatch.setattr(connection, "SPARE_SECONDS", 60)
    with Rig(tmp_path, limits={"max_connections": 2}) as rig, contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(rig.connect()).sendall(post("/wait"))
        assert eventually(lambda: rig.running == 2)
        for _ in range(5):  # each lingers, as its body never comes
            refused = stack.enter_context(rig.connect())
            refused.sendall(post("/echo")[:-1])
            assert read_reply(refused).status == 429
        assert eventually(lambda: len(rig.http.connections) == 4)
        assert rig.exchange(post("/echo", key=OTHER_KEY)).status == 200


def test_a_silent_connection_makes_way_for_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "EVICTION_SECONDS", 0)
    with Rig(tmp_path, limits={"max_connections": 1}) as rig, rig.connect() as silent:
        assert eventually(lambda: rig.http.idle_since)
        assert rig.exchange(post("/echo")).status == 200
        with contextlib.suppress(ConnectionResetError):
            assert silent.recv(1) == b""


def test_a_closed_connection_is_freed_at_once_and_an_idle_one_in_time(rig, monkeypatch):
    assert rig.exchange(post("/echo")).status == 200
    assert eventually(lambda: not rig.http.connections, connection.KEEP_ALIVE_SECONDS / 2)
    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 0.1)
    with rig.connect() as client:
        assert client.recv(1) == b""


@pytest.mark.parametrize(
    "offer",
    [
        ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"),
        ("Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"),
    ],
    ids=["h2c", "websocket"],
)
def test_no_upgrade_is_taken(rig, offer):
    assert rig.exchange(head("GET /health", *offer)).json == {"status": "ok"}
    assert rig.exchange(head("GET /version", *offer)).status == 401


def test_the_http2_preface_is_refused_in_http1(rig):
    assert rig.exchange(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").status == 401


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00\r\n\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (head("POST /echo", AUTHORIZATION, "Transfer-Encoding: gzip"), 400),
        (head("POST /echo", AUTHORIZATION, "Content-Length: -1"), 400),
        (head("POST /echo", AUTHORIZATION, CHUNKED) + b"zz\r\n", 400),
        (head("GET /health", "X-Large: " + "a" * 100_000), 431),
    ],
    ids=["tls", "non-ascii", "coding", "length", "chunk", "head"],
)
def test_broken_http_gets_a_json_error_with_one_request_id_and_one_record(rig, data, status):
    reply = rig.exchange(data)
    assert (reply.status, reply.json["error"]["type"]) == (status, "invalid_request_error")
    assert eventually(lambda: not rig.http.connections)
    assert [(c.http.request_id, c.http.status) for c in rig.calls] == [
        (reply.headers["X-Request-Id"], status)
    ]


def test_a_connection_is_reused_and_pipelined_requests_are_answered_in_order(rig):
    with rig.connect() as client:
        client.sendall(post("/echo", b"zero") + b"\r\n")
        assert read_reply(client).text == "zero"
        last = head("GET /health", "Connection: close")
        client.sendall(b"\r\n" + post("/echo", b"one") + b"\r\n" + post("/echo", b"two") + last)
        replies = read_to_end(client).split(b"HTTP/1.1 200")[1:]
    bodies = [reply.partition(b"\r\n\r\n")[2] for reply in replies]
    assert bodies == [b"one", b"two", b'{"status":"ok"}']


def test_a_client_that_half_closes_still_gets_a_ready_reply(rig):
    with rig.connect() as client:
        client.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        client.shutdown(socket.SHUT_WR)
        assert read_reply(client).status == 200


def test_a_blank_line_after_the_last_request_is_ignored(rig):
    request = head("POST /tick", AUTHORIZATION, "Connection: close", "Content-Length: 2")
    assert rig.exchange(request + b"{}\r\n").text == "tick " * 10


def test_a_stream_to_an_http10_client_is_not_chunked(rig):
    reply = rig.exchange(f"POST /tick HTTP/1.0\r\n{AUTHORIZATION}\r\n\r\n".encode())
    assert reply.text == "tick " * 10


def test_expect_continue_is_honoured(rig):
    with rig.connect() as client:
        client.sendall(
            head("POST /echo", AUTHORIZATION, "Expect: 100-continue", "Content-Length: 2")
        )
        assert client.recv(4096).startswith(b"HTTP/1.1 100")
        client.sendall(b"hi")
        assert read_reply(client).text == "hi"


def test_a_refused_body_is_not_invited(rig):
    with rig.connect() as client:
        client.sendall(head("POST /echo", "Expect: 100-continue", "Content-Length: 2"))
        assert client.recv(4096).startswith(b"HTTP/1.1 401")


def test_a_crashed_stream_does_not_look_complete(rig):
    with pytest.raises(http.client.IncompleteRead):
        rig.call("POST", "/break_off")
    assert eventually(lambda: rig.calls)
    assert (rig.calls[0].http.status, rig.calls[0].http.error_code) == (200, "internal_error")


def test_a_request_that_never_ends_gets_408(tmp_path):
    with Rig(tmp_path, limits={"request_seconds": 0.1, "body_seconds": 0.2}) as rig:
        began = time.monotonic()
        assert rig.exchange(post("/wait")).json["error"]["code"] == "request_timeout"
        assert time.monotonic() - began >= 0.1
        assert not rig.running
