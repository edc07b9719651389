"""Checks the files that are shipped for operators with the real tools and a real server."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
import yaml

from appliance.commands.config_file import load_config
from appliance.front.api.store.response_store import KEEP_SECONDS
from tests.deploy.tools import ROOT, run, tool
from tests.support.serving import KEY, NAME, Client, Server, eventually, free_port

pytestmark = pytest.mark.slow

UNIT = ROOT / "systemd/appliance.service"
NOBODY = 65_534


@pytest.mark.parametrize(("private", "limit"), [(False, 15), (True, 10)])
def test_the_units_are_valid_and_tight(tmp_path, private, limit):
    for name in ("appliance.service", "appliance.socket"):
        shutil.copy(ROOT / "systemd" / name, tmp_path)
    if private:
        (tmp_path / "appliance.service.d").mkdir()
        shutil.copy(ROOT / "systemd/private-network.conf", tmp_path / "appliance.service.d")
    units = [tmp_path / "appliance.service", tmp_path / "appliance.socket"]
    run("systemd-analyze", "verify", "--recursive-errors=no", *units)
    run("systemd-analyze", "security", "--offline=true", f"--threshold={limit}", units[0])


def test_sysusers_makes_the_units_user(tmp_path):
    (tmp_path / "etc").mkdir()
    source = ROOT / "systemd/appliance.sysusers"
    command = [tool("systemd-sysusers"), "--dry-run", f"--root={tmp_path}", source]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert f"user '{re.search('^User=(.*)', UNIT.read_text(), re.MULTILINE)[1]}'" in said


def calls_that_the_unit_allows():
    def expand(name):
        if not name.startswith("@"):
            return {name}
        lines = run("systemd-analyze", "syscall-filter", name).splitlines()[1:]
        members = [line.strip() for line in lines if line.strip() and "#" not in line]
        return set().union(*map(expand, members))

    allowed = set()
    for value in re.findall("^SystemCallFilter=(.*)", UNIT.read_text(), re.MULTILINE):
        named = set().union(*map(expand, value.removeprefix("~").split()))
        allowed = allowed - named if value.startswith("~") else allowed | named
    return allowed


def test_a_traced_run_as_nobody_keeps_to_the_filter_its_folder_and_its_port(tiny_model):
    allowed = calls_that_the_unit_allows()
    with Server(tiny_model, responses={"store_path": "run/responses.db"}) as server:
        trace = server.folder / "trace"
        prefix = [tool("strace"), "--follow-forks", "--daemonize", "-qq", "--output", trace]
        if os.getuid() == 0:
            # It keeps the right to read, since Python and the tests may be in root's own folders.
            prefix += [tool("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            prefix += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
            os.chown(server.runtime, NOBODY, NOBODY)
        server.start(prefix=prefix, env={"PYTHONDONTWRITEBYTECODE": "1"})
        assert server.front().uids().effective != 0
        server.chat("Hi", max_tokens=8, stream=True, response_format={"type": "json_object"})
        assert server.post("/v1/responses", input="Hi", max_output_tokens=16).json["store"]
        assert server.metric("appliance_healthy") == 1
        server.process.send_signal(1)
        assert server.stop() == 0
        # strace is a process of its own, and may still be writing.
        last = re.compile(rf"^{server.process.pid} +exit_group\(".encode(), re.MULTILINE)
        assert eventually(lambda: last.search(trace.read_bytes()))
        text = trace.read_text(errors="replace")
        runtime = str(server.runtime.resolve())
    # The calls before this one are setpriv's. strace cuts a long argument, and puts dots after it.
    text = text[re.search(r'execve\("[^"]*", \["[^"]*"\.*, "-m", "appliance"', text).start() :]
    made = set(re.findall(r"^\d+ +(\w+)\(", text, re.MULTILINE))
    assert {"landlock_restrict_self", "accept4"} <= made
    assert made - allowed <= ({"capset"} if os.getuid() == 0 else set())  # drops that right
    assert not re.findall(r"(?:connect|sendto|sendmsg)\(.*AF_INET.*", text)
    written = re.findall(r'openat\(AT_FDCWD, "([^"]*)", [^)\n]*O_(?:WRONLY|RDWR|CREAT)', text)
    written += re.findall(r'mkdir(?:at)?\((?:AT_FDCWD, )?"([^"]*)"', text)
    # strace writes a path as C does, with octal escapes for the bytes beyond ASCII.
    written = [os.fsdecode(ast.literal_eval(f'b"{path}"')) for path in written]
    assert any(path.startswith(runtime) for path in written)
    assert [p for p in written if not p.startswith((runtime, "/proc/self/", "/dev/null"))] == []


def test_every_test_that_the_security_page_cites_exists():
    page = (ROOT / "SECURITY.md").read_text()
    cited = re.findall(r"`(tests/[\w/]+\.py)(?:::(\w+))?`", page)
    assert len(cited) > 20
    for file, name in cited:
        assert (f"def {name}(" if name else "def test_") in (ROOT / file).read_text(), (file, name)


def test_what_a_stranger_can_reach_is_as_short_as_the_security_page_says():
    folders = re.findall(r"\]\((appliance/[\w/]+)\)", (ROOT / "SECURITY.md").read_text())
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) < 2000


def test_the_manifest_agrees_with_its_own_config(tmp_path):
    documents = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    objects = {document["kind"]: document for document in documents}
    (tmp_path / "prod.toml").write_text(objects["ConfigMap"]["data"]["prod.toml"])
    config = load_config(tmp_path / "prod.toml")
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    wait = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > wait + config.server.drain_seconds
    affinity = objects["Service"]["spec"]["sessionAffinityConfig"]["clientIP"]
    assert affinity["timeoutSeconds"] >= KEEP_SECONDS
    assert container["ports"][0]["containerPort"] == config.server.port
    mounts = {mount["mountPath"]: mount.get("readOnly") for mount in container["volumeMounts"]}
    assert mounts[config.model.source]
    assert mounts[str(Path(config.auth.keys_file).parent)]
    writable = [path for path, read_only in mounts.items() if not read_only]
    assert writable == ["/run/appliance", str(Path(config.responses.store_path).parent)]
    start, restart = (
        container[probe]["periodSeconds"] * container[probe]["failureThreshold"]
        for probe in ("startupProbe", "livenessProbe")
    )
    assert restart >= start
    deadline = objects["Deployment"]["spec"]["progressDeadlineSeconds"]
    assert deadline > start + pod["terminationGracePeriodSeconds"]


def test_the_unit_and_the_image_give_the_shipped_store_a_home():
    home = Path(load_config(ROOT / "config/prod.toml").responses.store_path).parent
    assert f"StateDirectory={home.relative_to('/var/lib')}\n" in UNIT.read_text()
    assert re.search(rf"^VOLUME .*{home}$", (ROOT / "Containerfile").read_text(), re.MULTILINE)


def test_the_shipped_config_and_socket_listen_on_loopback_only():
    assert load_config(ROOT / "config/prod.toml").server.host == "127.0.0.1"
    socket_unit = (ROOT / "systemd/appliance.socket").read_text()
    assert re.findall("^Listen.*", socket_unit, re.MULTILINE) == ["ListenStream=127.0.0.1:8000"]


class Proxy(Client):
    """Runs the shipped HAProxy config on free loopback ports and as the present user."""

    def __init__(self, folder, replicas):
        super().__init__(free_port())
        text = (ROOT / "deploy/haproxy.cfg").read_text()
        text = re.sub(r"^ +(user|group|stats socket|maxconn) .*\n", "", text, flags=re.MULTILINE)
        ports = {"8080": self.port, "8001": replicas[0].port, "8002": replicas[1].port}
        text, count = re.subn(r"(?<=127.0.0.1:)\d+", lambda port: str(ports[port[0]]), text)
        assert count == 3
        (folder / "haproxy.cfg").write_text(text)
        self._log = folder / "haproxy.log"
        with self._log.open("w") as log:
            command = [tool("haproxy"), "-db", "-n", "200", "-f", folder / "haproxy.cfg"]
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def has_both(self):
        said = Counter(re.findall(r"replicas/(\w+ is \w+)", self._log.read_text()))
        return all(said[f"{name} is UP"] == said[f"{name} is DOWN"] for name in ("one", "two"))


def check_affinity(proxy, replicas):
    for number in range(16):
        opening = (
            f"Conversation {number}. " * 8 + ("", "\u4f60 \U0001f363", '"C:\\users\\')[number % 3]
        )
        content = [{"type": "text", "text": opening}] if number % 4 > 1 else opening
        messages = [{"role": "system", "content": "Be brief."}] * (number % 2)
        messages.append({"role": "user", "content": content})
        first = proxy.post("/v1/chat/completions", messages=messages, max_tokens=2).json
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}]
        second = proxy.post("/v1/chat/completions", messages=messages, max_tokens=2).json
        cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached > first["usage"]["prompt_tokens"] - 32
    assert all(replica.metric("appliance_prompt_tokens_total") for replica in replicas)


def check_the_log_has_the_address_that_the_proxy_saw(proxy, replicas):
    proxy.get("/version", headers={"X-Forwarded-For": "192.0.2.1", "X-Request-Id": "forwarded"})

    def addresses():
        lines = [line for replica in replicas for line in replica.logged("request")]
        return [line["forwarded_for"] for line in lines if line["request_id"] == "forwarded"]

    assert eventually(addresses)
    assert addresses() == ["127.0.0.1"]


def check_stored_responses(proxy):
    for number in range(12):
        stream = bool(number % 2)
        fields = {"max_output_tokens": 16, "temperature": 0}
        reply = proxy.post("/v1/responses", input=f"Start {number}", stream=stream, **fields)
        response = reply.events[-1]["response"] if stream else reply.json
        later = {"role": "user", "content": f"Other {number}"}
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        followed = [
            proxy.post(
                "/v1/responses", input=[later], previous_response_id=response["id"], **fields
            ),
            proxy.post("/v1/responses", input=[reference, later], **fields),
            proxy.get(f"/v1/responses/{response['id']}"),
            proxy.call("DELETE", f"/v1/responses/{response['id']}"),
        ]
        assert [reply.status for reply in followed] == [200] * 4


def check_a_request_that_ends_an_engine_reaches_no_other(proxy, replicas):
    """The SDK has its default retries here, and the proxy has its own."""

    def busy():
        return [r for r in replicas if r.metric("appliance_requests_running")]

    assert eventually(lambda: not busy())
    fields = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 3000, "n": 32}
    with (
        openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=KEY) as sdk,
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(
            sdk.chat.completions.create, model=NAME, extra_body={"ignore_eos": True}, **fields
        )
        assert eventually(busy)
        (victim,) = busy()
        victim.engine().kill()
        assert eventually(lambda: reply.done() or set(busy()) - {victim})
        assert not set(busy()) - {victim}
        with pytest.raises(openai.InternalServerError, match="while it had this request"):
            reply.result()
    assert sum(replica.log.count('"engine_error"') for replica in replicas) == 1
    victim.wait_until_healthy()
    assert eventually(proxy.has_both)


def test_behind_haproxy_caches_hit_and_a_rolling_restart_loses_no_request(tiny_model, tmp_path):
    tool("haproxy")
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server(tiny_model)).launch() for _ in range(2)]
        for replica in replicas:
            replica.wait_until_healthy()
        proxy = stack.enter_context(Proxy(tmp_path, replicas))
        assert eventually(lambda: proxy.health() == 200)
        check_affinity(proxy, replicas)
        check_stored_responses(proxy)
        check_the_log_has_the_address_that_the_proxy_saw(proxy, replicas)

        body = {"prompt": "Go", "max_tokens": 4000, "ignore_eos": True, "n": 32}
        leaver = proxy.send("POST", "/v1/completions", {"model": "test-model", **body})
        assert eventually(lambda: any(r.metric("appliance_requests_running") for r in replicas))
        leaver.close()
        assert eventually(lambda: any('"client_left"' in replica.log for replica in replicas))

        check_a_request_that_ends_an_engine_reaches_no_other(proxy, replicas)

        done, numbers = threading.Event(), itertools.count()

        def load(stream):
            served = 0
            while not done.wait(0.02):
                fields = {"max_tokens": 24, "ignore_eos": True, "stream": stream}
                reply = proxy.chat(f"Question {next(numbers)}", **fields)
                last = reply.events[-1] if stream else reply.json
                assert last["choices"][0]["finish_reason"] == "length"
                served += 1
            return served

        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(done.set)
        clients = [pool.submit(load, stream) for stream in (False, True, True)]
        for replica in replicas:
            assert replica.stop() == 0
            replica.start()
            assert eventually(proxy.has_both)
        done.set()
        assert all(client.result() > 5 for client in clients)
