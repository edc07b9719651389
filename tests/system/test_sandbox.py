"""What a confined process can and cannot do, tried from inside."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from appliance.front.helpers import confinement
from appliance.system import libc, sandbox

PROBE = """
import json, os, socket, subprocess, sys, threading
from pathlib import Path
from appliance.system.sandbox import confine

base = Path(sys.argv[1])
confine([base / "model"], base / "run", sys.argv[2:], required=True)

def thread():
    worker = threading.Thread(target=int)
    worker.start()
    worker.join()

def from_thread():
    from concurrent.futures import ThreadPoolExecutor
    ThreadPoolExecutor().submit(socket.socket).result()

attempts = {
    "read weights": (base / "model/weights").read_text,
    "read a hub blob": (base / "model/linked").read_text,
    "read beside a secret": (base / "model/private/notes").read_text,
    "read its limits": Path("/proc/self/cgroup").read_text,
    "look for a GPU": lambda: os.listdir("/dev"),
    "import": lambda: __import__("numpy"),
    "start a thread": thread,
    "bind its socket": lambda: socket.socket(socket.AF_UNIX).bind(str(base / "run/s")),
    "read the keys": (base / "keys").read_text,
    "read the keys by a link": (base / "model/sneaky").read_text,
    "read a secret in its folder": (base / "model/private/tls.key").read_text,
    "read another blob": (base / "blobs/other").read_text,
    "read the parent's environment": Path(f"/proc/{os.getppid()}/environ").read_bytes,
    "open the keys up": lambda: (base / "keys").chmod(0o666),
    "cut the keys": lambda: os.truncate(base / "keys", 0),
    "change the weights": lambda: (base / "model/weights").write_text("x"),
    "open tcp": socket.socket,
    "open tcp6": lambda: socket.socket(socket.AF_INET6),
    "open udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "open tcp from a thread": from_thread,
    "exec": lambda: os.execv(sys.executable, [sys.executable, "-V"]),
    "spawn": lambda: subprocess.run([sys.executable, "-V"]),
    "fork": lambda: os.fork() or os._exit(0),
}
outcomes = {}
for name, attempt in attempts.items():
    try:
        attempt()
        outcomes[name] = "allowed"
    except PermissionError:
        outcomes[name] = "denied"
print(json.dumps(outcomes))
"""


@pytest.fixture
def base(tmp_path_factory):
    base = tmp_path_factory.mktemp("box")
    for name in ("keys", "blobs/1", "blobs/other", "run/x", "model/weights", "model/private/notes"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(name)
    (base / "model/private/tls.key").write_text("secret")
    (base / "model/linked").symlink_to("../blobs/1")
    (base / "model/sneaky").symlink_to("../keys")
    return base


def probe(base, code=PROBE):
    secrets = [base / "keys", base / "model/private/tls.key"]
    done = subprocess.run(
        [sys.executable, "-c", code, base, *secrets], capture_output=True, text=True
    )
    if "no Landlock" in done.stderr and code is PROBE:
        pytest.skip("this kernel has no Landlock")
    return done


def test_it_reads_its_model_and_reaches_no_network_program_or_secret(base):
    done = probe(base)
    assert done.returncode == 0, done.stderr
    outcomes = list(json.loads(done.stdout).items())
    assert [name for name, outcome in outcomes[:8] if outcome != "allowed"] == []
    assert [name for name, outcome in outcomes[8:] if outcome != "denied"] == []


def test_a_secret_that_cannot_be_hidden_stops_the_start(base):
    (base / "model/private/copy").hardlink_to(base / "model/private/tls.key")
    assert "engine.sandbox cannot hide" in probe(base).stderr


def test_a_thread_that_would_stay_free_stops_the_start(base):
    early = (
        "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=True).start()"
    )
    assert "would stay unconfined" in probe(base, early + PROBE).stderr


def test_a_kernel_without_landlock_is_refused_unless_that_is_allowed(base):
    absent = "from appliance.system import sandbox; sandbox._CREATE_RULESET = 100_000"
    assert re.search("engine.sandbox: .* no Landlock", probe(base, absent + PROBE).stderr)
    done = probe(base, absent + PROBE.replace("required=True", "required=False"))
    outcomes = json.loads(done.stdout)
    assert "sandbox_incomplete" in done.stderr
    assert outcomes["read the keys"] == "allowed"
    by_seccomp = list(outcomes)[list(outcomes).index("open tcp") :]
    assert [name for name in by_seccomp if outcomes[name] != "denied"] == []


def test_it_cannot_signal_its_parent_or_reach_a_unix_socket_elsewhere(base):
    if libc.call("syscall", sandbox._CREATE_RULESET, None, 0, 1) < 9:
        pytest.skip("Landlock scopes both only from its ninth version")
    attempts = """attempts = {
        "signal": lambda: os.kill(os.getppid(), 0),
        "connect": lambda: socket.socket(socket.AF_UNIX).connect(str(base / "other")),
    }\noutcomes = {}"""
    with socket.create_server(str(base / "other"), family=socket.AF_UNIX):
        done = probe(base, PROBE.replace("outcomes = {}", attempts))
    assert json.loads(done.stdout) == {"signal": "denied", "connect": "denied"}


@pytest.mark.parametrize(
    ("column", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")]
)
def test_the_call_numbers_are_the_kernels(column, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip(f"no {path}")
    known = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    ours = {**sandbox.DENIED_CALLS, "socket": sandbox._SOCKET, "clone": sandbox._CLONE}
    ours |= confinement.HELPER_CALLS | confinement.FORK_SERVER_CALLS
    compared = {name: numbers[column] for name, numbers in ours.items() if name in known}
    assert len(compared) > 30
    assert compared == {name: int(known[name]) for name in compared}
