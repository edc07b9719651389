"""Starts `appliance start` on loopback and calls it, for the benchmarks and the tests."""

import contextlib
import functools
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = "test-model"
KEY = "sk-first-0123456789abcdef0123456789"
OTHER_KEY = "sk-second-0123456789abcdef012345678"
COMMAND = [sys.executable, "-m", "appliance"]
START_SECONDS = 300


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """Returns the JSON payloads of a server-sent event stream."""
        payloads = (line[5:].strip() for line in self.text.split("\n") if line.startswith("data:"))
        return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


class Client:
    """Sends requests to the server that listens on a loopback port."""

    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def send(self, method, path, body=None, *, key=KEY, headers=None, timeout=120):
        """Returns the connection with its reply unread. A body that is not bytes goes as JSON."""
        sent = {"Content-Type": "application/json", **(headers or {})}
        if key:
            sent["Authorization"] = f"Bearer {key}"
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection(self.host, self.port, timeout=timeout)
        try:
            connection.request(method, path, body, sent)
        except BaseException:
            connection.close()
            raise
        return connection

    def call(self, method, path, body=None, **options):
        with (
            contextlib.closing(self.send(method, path, body, **options)) as connection,
            connection.getresponse() as reply,
        ):
            return Reply(reply.status, reply.headers, reply.read().decode())

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def post(self, path, *, key=KEY, **fields):
        return self.call("POST", path, {"model": NAME, **fields}, key=key)

    def complete(self, prompt, **fields):
        reply = self.post("/v1/completions", prompt=prompt, **{"temperature": 0, **fields})
        assert reply.status == 200, reply.text
        return reply

    def chat(self, text, **fields):
        fields = {"temperature": 0, "messages": [{"role": "user", "content": text}], **fields}
        reply = self.post("/v1/chat/completions", **fields)
        assert reply.status == 200, reply.text
        return reply

    def health(self):
        """Returns the status of /health, or None if nothing answers."""
        with contextlib.suppress(OSError, http.client.HTTPException):
            return self.get("/health", key=None, timeout=10).status
        return None

    def samples(self, secret=KEY):
        families = text_string_to_metric_families(self.get("/metrics", key=secret).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, *, secret=KEY, **labels):
        """Returns the sum of the samples with that name and those labels."""
        named = [sample for sample in self.samples(secret) if sample.name == name]
        assert named, f"no metric {name}"
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


class Server(Client):
    """A server for a model folder or a hub id. Each keyword is a table of the config file.

    with Server(folder, engine={"max_running": 2}) as server:
        server.start().complete("Hi", max_tokens=4)
    """

    def __init__(self, source=SMALL_MODEL, /, **tables):
        super().__init__(tables.get("server", {}).get("port") or free_port())
        self.folder = Path(tempfile.mkdtemp(prefix="served-"))
        self.runtime = self.folder / "run"
        self.runtime.mkdir()
        self.keys_file = self.folder / "keys"
        self.keys_file.touch(0o600)
        self.keys_file.write_text(f"first:{KEY}\nsecond:{OTHER_KEY}\n")
        config = {
            "model": {"source": str(source), "names": [NAME]},
            "server": {"port": self.port},
            "auth": {"keys_file": "keys"},
        }
        for table, values in tables.items():
            config[table] = config.get(table, {}) | values
        self.config_file = self.folder / "config.toml"
        self.config_file.write_text(toml(config))
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "sdk" in vars(self):
            self.sdk.close()
        if self.process:
            self.process.kill()  # the kernel then kills the engine
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def launch(self, *, prefix=(), env=None, **options):
        """Starts the process and does not wait. `prefix` is a command to run it under."""
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*prefix, *COMMAND, "start", "--config", str(self.config_file)],
                stdout=log,
                stderr=log,
                env={**os.environ, "RUNTIME_DIRECTORY": str(self.runtime), **(env or {})},
                **options,
            )
        return self

    def start(self, **options):
        return self.launch(**options).wait_until_healthy()

    def wait_until_healthy(self):
        eventually(lambda: self.process.poll() is not None or self.health() == 200, START_SECONDS)
        assert self.health() == 200, f"the server is not healthy:\n{self.log[-4000:]}"
        return self

    def stop(self):
        """Drains the server and returns its exit status."""
        self.process.terminate()
        return self.process.wait(60)

    @functools.cached_property
    def sdk(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def logged(self, event):
        lines = self.log.split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def front(self):
        return psutil.Process(self.process.pid)

    def engine(self):
        """Returns the engine process, or None while it is being replaced."""
        for child in self.front().children():
            with contextlib.suppress(psutil.Error):
                if {"appliance-engine", "appliance.worker"} & set(child.cmdline()):
                    return child
        return None


def toml(tables):
    """Returns the text of a config file with these tables. A setting of None is left out."""

    def literal(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {literal(item)}" for key, item in value.items()) + "}"
        return json.dumps(str(value) if isinstance(value, Path) else value)

    return "".join(
        f"[{table}]\n"
        + "".join(
            f"{key} = {literal(value)}\n" for key, value in values.items() if value is not None
        )
        for table, values in tables.items()
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    """Returns whether the condition comes true within that time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.03)
    return True
