"""Tests a real server's start, engine restarts, reloads and shutdown."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from appliance.commands.keys import add_key
from appliance.config import ResponsesConfig
from appliance.front.api.store.response_store import ResponseStore
from tests.support.serving import COMMAND, KEY, NAME, OTHER_KEY, Server, eventually, is_gone

pytestmark = pytest.mark.slow

ENDLESS = {"model": NAME, "prompt": "Go", "max_tokens": 4000, "ignore_eos": True}


def frozen_stream(server):
    """Opens a chat stream that has begun, and that stays open until the engine gets SIGCONT."""
    engine = server.engine()
    stream = server.sdk.chat.completions.create(
        model=NAME,
        messages=[{"role": "user", "content": "Go"}],
        max_tokens=3000,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    next(stream)
    engine.suspend()
    return stream


def test_the_front_is_small_named_and_closed(tiny_server):
    front, engine = tiny_server.front(), tiny_server.engine()
    assert (front.name(), engine.name()) == ("appliance-front", "appliance-engine")
    assert "libtorch" not in Path(f"/proc/{front.pid}/maps").read_text()
    assert [c.laddr.port for c in front.net_connections() if c.status == "LISTEN"] == [
        tiny_server.port
    ]
    assert not engine.net_connections()
    for process in (front, engine):
        assert process.rlimit(resource.RLIMIT_CORE) == (0, 0)
    (folder,) = tiny_server.runtime.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700


def test_every_thread_of_the_engine_is_confined(tiny_server):
    def filters(task):
        return int((task / "status").read_text().partition("Seccomp_filters:")[2].split()[0])

    tasks = list(Path(f"/proc/{tiny_server.engine().pid}/task").iterdir())
    assert len(tasks) > 1
    assert all(filters(task) > filters(Path("/proc/self")) for task in tasks)


def test_a_request_is_logged_and_counted_without_its_content(tiny_server):
    server = tiny_server
    before = server.metric("appliance_inter_token_seconds_count")
    body = {**ENDLESS, "prompt": "canary", "max_tokens": 5}
    server.call("POST", "/v1/completions", body, key=OTHER_KEY, headers={"X-Request-Id": "mine"})
    server.call("POST", "/v1/completions", {**body, "stop": {"canary": 1}})
    assert server.metric("appliance_inter_token_seconds_count") == before + 4
    assert server.metric("appliance_completion_tokens_total", secret=OTHER_KEY) >= 5
    assert server.metric("appliance_requests_total", route="/v1/completions", status="400") >= 1
    assert server.metric("vllm:num_requests_running", model_name=NAME) == 0
    assert all(server.metric("appliance_memory_bytes", process=p) for p in ("front", "engine"))
    (line,) = [line for line in server.logged("request") if line["request_id"] == "mine"]
    expected = {"key": "second", "status": 200, "prompt_tokens": 6, "completion_tokens": 5}
    assert expected.items() <= line.items()
    assert line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert {json.loads(line)["process"] for line in server.log.splitlines()} == {"front", "engine"}
    assert not any(secret in server.log for secret in ("canary", KEY, OTHER_KEY))


def test_a_key_sees_other_keys_metrics_only_if_a_policy_grants_that(tiny_model):
    def seen(key):
        page = server.get("/metrics", key=key).text
        assert "appliance_requests_total{" in page
        return set(re.findall(r'key="(\w+)"', page))

    with Server(tiny_model) as server:
        server.start()
        for key in (KEY, OTHER_KEY):
            server.post("/v1/responses", key=key, input="Hi", max_output_tokens=1)
            server.post("/v1/responses", key=key, input="Hi", temperature=-1)
        assert [seen(KEY), seen(OTHER_KEY)] == [{"first"}, {"second"}]
        with server.config_file.open("a") as config:
            config.write('[policy.keys.first]\nscopes = ["metrics"]\n')
        add_key(server.keys_file, "unused")
        assert reload_command(server).returncode == 0
        assert [seen(KEY), seen(OTHER_KEY)] == [{"first", "second", "unused"}, {"second"}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation(tiny_server, stream):
    body = {**ENDLESS, "n": 32, "stream": stream}
    with contextlib.closing(tiny_server.send("POST", "/v1/completions", body)):
        assert eventually(lambda: tiny_server.metric("appliance_requests_running"))
    assert eventually(lambda: not tiny_server.metric("appliance_requests_running"))
    assert tiny_server.metric("appliance_kv_usage_ratio") == 0
    line = [line for line in tiny_server.logged("request") if line["method"] == "POST"][-1]
    assert (line["error"], line.get("completion_tokens", 0) < 32 * 4000) == ("client_left", True)


def test_a_dead_engine_fails_requests_loudly_and_the_next_one_drains_cleanly(tiny_model):
    with Server(tiny_model) as server, ThreadPoolExecutor() as pool:
        server.start(env={"HF_TOKEN": "private"})
        assert "HF_TOKEN" not in server.engine().environ()
        server.complete("a" * 40, max_tokens=1, n=2)
        server.complete("a" * 40, max_tokens=1)
        cached = server.metric("appliance_cached_tokens_total")
        stream = frozen_stream(server)
        whole = pool.submit(server.post, "/v1/completions", **ENDLESS)
        assert eventually(lambda: server.metric("appliance_connections") >= 3)
        server.engine().kill()
        with pytest.raises(openai.APIError, match="while it had this request"):
            list(stream)
        # The stopped engine never read the second request, so that one may be sent again.
        assert (whole.result().status, server.health()) == (503, 503)
        server.wait_until_healthy()
        assert server.metric("appliance_engine_restarts_total") == 1
        assert server.metric("appliance_requests_running") == 0  # nothing was replayed
        assert server.metric("appliance_cached_tokens_total") == cached > 0

        engine, stream = server.engine(), frozen_stream(server)
        server.process.terminate()
        assert eventually(lambda: server.health() == 503)
        assert server.post("/v1/completions", prompt="Hi").json["error"]["code"] == "draining"
        engine.resume()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert is_gone(engine)
        assert not any(server.runtime.iterdir())


def test_a_killed_front_takes_its_engine_along_and_harms_no_later_start(tiny_model):
    with Server(tiny_model, server={"drain_seconds": 0.2}) as server:
        deep = server.runtime / ("x" * 120)  # too long for a socket's address
        deep.mkdir()
        server.launch(env={"RUNTIME_DIRECTORY": str(deep)})
        assert eventually(lambda: server.health() == 503)  # the port is bound before the load
        engine = server.engine()
        server.process.kill()
        server.process.wait()
        assert eventually(lambda: is_gone(engine))
        (leftover,) = deep.iterdir()
        server.start(env={"RUNTIME_DIRECTORY": str(deep)})
        assert not leftover.exists()

        stream = frozen_stream(server)
        assert server.stop() == 0  # the drain runs out
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert not any(deep.iterdir())


def test_the_engine_restarts_after_the_working_folder_is_removed(tiny_model, tmp_path):
    with Server(tiny_model) as server:
        server.start(cwd=tmp_path)
        tmp_path.rmdir()
        server.engine().kill()
        assert eventually(lambda: server.logged("engine_failed"))
        server.wait_until_healthy().complete("Hi", max_tokens=1)


def test_what_a_careless_parent_passes_on_does_no_harm(tiny_model):
    careless = (
        "import os, signal, sys; os.closerange(0, 3); os.umask(0o177);"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    )
    prefix = [sys.executable, "-c", careless]
    with Server(tiny_model) as server:
        server.start(prefix=prefix).complete("Hi", max_tokens=1)
        (folder,) = server.runtime.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        streams = {Path(f"/proc/{server.process.pid}/fd/{n}").readlink() for n in range(3)}
        assert streams == {Path(os.devnull)}
        assert server.stop() == 0

        prefix[-1] = careless.replace("closerange(0, 3)", "close(0)")
        server.start(prefix=prefix).engine().kill()
        assert eventually(lambda: server.logged("engine_failed"))
        assert "signal 9" in server.logged("engine_failed")[0]["error"]


def test_clients_cannot_take_the_descriptors_that_a_restart_needs(tiny_model):
    with Server(tiny_model) as server, contextlib.ExitStack() as clients:
        server.start(prefix=["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"])
        server.engine().kill()
        for _ in range(100):
            clients.enter_context(socket.create_connection((server.host, server.port)))
        assert eventually(lambda: server.logged("fatal") or server.logged("engine_ready")[1:], 300)
        assert not server.logged("accept_failed")
        clients.close()
        server.wait_until_healthy().complete("Hi", max_tokens=1)


def test_sigterm_during_the_load_is_a_clean_stop(tiny_model):
    with Server(tiny_model) as server:
        assert eventually(server.launch().engine)
        engine = server.engine()
        assert server.stop() == 0
        assert is_gone(engine)
        assert not any(server.runtime.iterdir())


def test_an_engine_that_cannot_start_says_why(tiny_model):
    with Server(tiny_model, cache={"host_mib": 1 << 24}) as server:
        assert server.launch().process.wait(300) == 78
        assert "cache.host_mib" in server.logged("fatal")[0]["error"]
        assert not any(server.runtime.iterdir())


def test_stored_responses_outlive_a_full_disk_and_a_kill(tiny_model):
    def respond(size=10, **fields):
        body = {"input": "Hi", "max_output_tokens": 2, "metadata": {"note": "x" * size}}
        return server.post("/v1/responses", **body, **fields)

    with Server(tiny_model, responses={"store_path": "responses.db"}) as server:
        kept = [server.start().sdk.responses.create(model=NAME, input="Hi", max_output_tokens=2).id]
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        server.front().rlimit(resource.RLIMIT_FSIZE, (200_000, unlimited[1]))
        while (reply := respond(500, previous_response_id=kept[0])).status == 200:
            kept.append(reply.json["id"])
            assert len(kept) < 200
        assert (reply.status, reply.json["error"]["code"]) == (507, "store_failed")
        *_, error, failed = respond(500, previous_response_id=kept[0], stream=True).events
        assert (error["code"], failed["type"]) == ("store_failed", "response.failed")
        assert respond(store=False).status == 200
        assert server.metric("appliance_store_failures_total") >= 2
        server.front().rlimit(resource.RLIMIT_FSIZE, unlimited)
        kept.append(respond(stream=True).events[-1]["response"]["id"])
        held = server.metric("appliance_store_bytes", key="first")

        server.process.kill()
        server.process.wait()
        server.start()
        assert {server.get(f"/v1/responses/{name}").status for name in kept} == {200}
        assert server.metric("appliance_store_bytes", key="first") == held > 0
        assert server.stop() == 0
        assert [path.name for path in server.folder.glob("responses.db*")] == ["responses.db"]


def test_health_answers_while_the_store_is_being_checked(tiny_model, tmp_path):
    path = tmp_path / "responses.db"
    with Server(tiny_model, responses={"store_path": path}) as server:
        with ResponseStore(ResponsesConfig(store_path=str(path))):
            pass
        # The check waits for this lock, as it would for the disk under a large file.
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
            server.launch()
            assert eventually(lambda: server.health() == 503 or server.process.poll())
            assert server.get("/health").json["error"]["code"] == "starting"
        server.wait_until_healthy()
        assert server.post("/v1/responses", input="Hi", max_output_tokens=1).json["store"]


def reload_command(server):
    environment = {**os.environ, "RUNTIME_DIRECTORY": str(server.runtime)}
    command = [*COMMAND, "reload", str(server.process.pid)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def reload(server):
    """Sends SIGHUP, and returns what the reload logged, by event."""

    def lines():
        return [json.loads(line) for line in server.log.split("\n")[:-1]]

    def is_over():
        return any(
            line["event"] == "policy_reloaded" or line.get("kept") == "the old policy"
            for line in lines()[before:]
        )

    before = len(lines())
    server.process.send_signal(signal.SIGHUP)
    assert eventually(is_over)
    assert server.health() == 200
    return {line["event"]: line for line in lines()[before:]}


def test_a_reload_applies_the_policy_and_names_what_it_cannot_apply(tiny_model):
    with Server(tiny_model, **{"policy.keys.frist": {"lenient": True}}) as server:
        server.start()
        assert server.logged("policy_key_unknown")[0]["names"] == ["frist"]
        text = server.config_file.read_text()
        server.config_file.write_text(text.replace("max_running = 32", "max_running = 8"))
        said = reload(server)
        assert said["restart_needed"]["settings"] == ["engine.max_running"]
        assert said["policy_key_unknown"]["names"] == ["frist"]

        server.config_file.write_text(text + "[policy")
        assert "TOML" in reload(server)["reload_failed"]["error"]
        assert server.metric("appliance_reload_failed") == 1
        for path in (server.config_file, server.keys_file):
            path.unlink()
            os.mkfifo(path)
            reload(server)
            assert any(f"{path} is not a" in f["error"] for f in server.logged("reload_failed"))
        for path in (server.config_file, server.keys_file):
            path.unlink()
        server.keys_file.write_text(f"first:{KEY}\n")
        server.config_file.write_text(text.replace("frist", "first"))
        assert reload(server).keys() == {"keys_reloaded", "policy_reloaded"}
        assert server.metric("appliance_reload_failed") == 0


def test_plain_http_beyond_loopback_is_a_warning(tiny_model, tiny_server):
    with Server(tiny_model, server={"host": "0.0.0.0"}) as server:
        # It gets its own network, so that the test opens no port on this machine's addresses.
        server.launch(prefix=["unshare", "--user", "--map-root-user", "--net"])
        assert eventually(lambda: "plain_http_exposed" in server.log or server.process.poll())
        assert "server.tls_cert" in server.logged("plain_http_exposed")[0]["advice"]
    assert not tiny_server.logged("plain_http_exposed")


def test_under_systemd_it_takes_the_socket_reports_its_state_and_reloads(tiny_model):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    hand_over = (
        "import os, resource, sys; os.dup2(int(sys.argv[1]), 3);"
        f"resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}));"
        "os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS='1');"
        "os.execv(sys.argv[2], sys.argv[2:])"
    )
    with (
        Server(tiny_model) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        ThreadPoolExecutor() as pool,
    ):
        manager.bind(f"\0appliance-test-{os.getpid()}")
        manager.settimeout(300)
        states = []

        def collect():
            while "STOPPING=1" not in states:
                states.extend(manager.recv(4096).decode().split("\n"))

        collecting = pool.submit(collect)
        server.port = listener.getsockname()[1]
        try:
            server.launch(
                prefix=[sys.executable, "-c", hand_over, str(listener.fileno())],
                pass_fds=[listener.fileno()],
                env={"NOTIFY_SOCKET": f"@appliance-test-{os.getpid()}", "WATCHDOG_USEC": "300000"},
            )
            assert eventually(lambda: "READY=1" in states, 300)
            server.complete("Hi", max_tokens=1)
            assert states.index("STATUS=Loading the model") < states.index("READY=1")
            assert eventually(lambda: states.count("WATCHDOG=1") > 2)
            assert server.front().rlimit(resource.RLIMIT_NOFILE)[0] == min(hard, 65_535)
            check_reloads(server, states)
            assert server.stop() == 0
            collecting.result(60)
        finally:
            states.append("STOPPING=1")
            manager.sendto(b"", manager.getsockname())


def check_reloads(server, states):
    def statuses():
        return [server.get("/version", key=key).status for key in (KEY, OTHER_KEY)]

    server.keys_file.unlink()
    assert (reload_command(server).returncode, statuses()) == (78, [200, 200])
    server.keys_file.write_text("")
    assert (reload_command(server).returncode, statuses()) == (78, [401, 401])
    server.keys_file.write_text(f"first:{KEY}\nsecond:{OTHER_KEY}\n")
    assert (reload_command(server).returncode, statuses()) == (0, [200, 200])

    server.keys_file.write_text(f"first:{KEY}\nbroken\n")
    done = reload_command(server)
    assert (done.returncode, statuses()) == (78, [200, 401])
    assert "line 2: the secret is too short" in done.stderr
    assert server.logged("keys_revoked")[-1]["names"] == ["second"]
    assert eventually(lambda: any("reload failed" in state for state in states))
    assert server.metric("appliance_reload_failed") == 1
    assert len(list(server.runtime.iterdir())) == 1  # the command has left nothing behind

    server.keys_file.write_text(f"second:{OTHER_KEY}\n")
    keygen = [*COMMAND, "keygen", "third", "--keys-file", server.keys_file]
    new_key = subprocess.run(keygen, capture_output=True, text=True, check=True).stdout.strip()
    with contextlib.closing(server.send("GET", "/version")) as kept_open:
        kept_open.getresponse().read()
        server.process.send_signal(signal.SIGHUP)
        assert eventually(lambda: server.get("/version", key=new_key).status == 200)
        kept_open.request("GET", "/version", headers={"Authorization": f"Bearer {KEY}"})
        with kept_open.getresponse() as reply:
            assert reply.status == 401
