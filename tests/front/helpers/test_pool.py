"""What a helper can and cannot do, and what becomes of one that passes a limit."""

import signal
import subprocess
import sys

import psutil
import pytest
import structlog
from msgspec import msgpack

from appliance.errors import ConfigError
from appliance.front.helpers import pool
from appliance.front.helpers.pool import HelperError, Helpers
from appliance.front.helpers.tasks import CheckReply
from tests.support.serving import eventually, is_gone

# This is the real fork server, but one task evaluates its text, as a compromised helper might.
EVALUATING = """
import ctypes, os, resource, signal, socket, threading, time
from appliance.front.helpers import __main__, tasks
libc = ctypes.CDLL(None)
tasks.CheckReply.run = lambda task: eval(task.text)
__main__.main()
"""
ANYTHING = msgpack.Decoder()


@pytest.fixture(scope="module")
def helpers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "canary")
        patch.setattr(pool, "_COMMAND", [sys.executable, "-c", EVALUATING])
        started = Helpers()
        yield started
        started.close()


def evaluate(helpers, expression, seconds=20, **options):
    return helpers.run(CheckReply("", expression), ANYTHING, seconds, **options)


def failure(helpers, expression, seconds=20):
    with structlog.testing.capture_logs() as logged, pytest.raises(HelperError) as raised:
        evaluate(helpers, expression, seconds)
    assert evaluate(helpers, "1 + 1") == 2
    return raised.value.cause, logged[0]


def fork_server(helpers):
    helpers.start()
    return psutil.Process(helpers._server._process.pid)


@pytest.mark.parametrize(
    ("expression", "seconds", "cause"),
    [
        ("any(iter(int, 1))", 0.05, "time"),
        ("bytearray(600 << 20)", 20, "memory"),
        ("libc.abort()", 20, "memory"),  # Rust aborts when memory runs out.
        ("(lambda f: f(f))(lambda f: f(f))", 20, "stack"),
        ("ctypes.string_at(0)", 20, "stack"),  # A native stack overflow gives this signal.
        ("os._exit(3)", 20, "crash"),
        ("[os.write(descriptor, b'\\xc1') for descriptor in (3, 4)]", 20, "crash"),
    ],
)
def test_an_overrun_or_a_crash_fails_that_task_alone(helpers, expression, seconds, cause):
    before = fork_server(helpers)
    assert failure(helpers, expression, seconds)[0] == cause
    assert (fork_server(helpers), before.children()) == (before, [])


def test_a_helper_that_cancels_its_timer_still_ends(helpers):
    endless = "signal.setitimer(signal.ITIMER_PROF, 0) and any(iter(int, 1))"
    assert failure(helpers, endless, 0.9)[1]["status"] == signal.SIGKILL
    assert evaluate(helpers, "len(bytearray(400 << 20))") == 400 << 20


def test_a_helper_that_sleeps_is_ended(helpers, monkeypatch):
    monkeypatch.setattr(pool, "SILENCE_SECONDS", 0.2)
    with pytest.raises(HelperError):
        evaluate(helpers, "threading.Event().wait()")
    assert fork_server(helpers).children() == []


@pytest.mark.parametrize(
    "attempt",
    [
        "open(os.__file__)",
        "os.listdir('/')",
        "socket.socket(socket.AF_UNIX)",
        "socket.socket()",
        "os.fork() or os._exit(0)",
        "os.execv('/bin/true', ['true'])",
        "os.kill(os.getpid(), 0)",
        "resource.prlimit(0, resource.RLIMIT_CPU)",
    ],
)
def test_a_helper_reaches_no_file_network_program_or_process(helpers, attempt):
    assert failure(helpers, attempt)[1]["error_type"] == "PermissionError"


def test_a_helper_has_no_secret_and_nothing_of_an_earlier_task(helpers):
    assert "canary" not in evaluate(helpers, "repr(os.environ)")
    assert evaluate(helpers, "globals().setdefault('left', 'first')") == "first"
    assert evaluate(helpers, "globals().setdefault('left', 'second')") == "second"
    readable = "[n for n in range(64) if libc.read(n, None, 0) == 0]"
    # That is the socket of its own task.
    assert len(set(evaluate(helpers, readable)) - {1, 2}) == 1


def test_the_log_of_a_crash_quotes_nothing(helpers):
    _, entry = failure(helpers, "int('canary')")
    assert (entry["event"], entry["error_type"]) == ("helper_failed", "ValueError")
    assert "canary" not in repr(entry)


def test_a_result_of_another_type_is_a_crash(helpers):
    with pytest.raises(HelperError, match="crashed"):
        helpers.run(CheckReply("", "[1]"), msgpack.Decoder(str), 20)


def test_a_task_that_nobody_wants_is_ended(helpers):
    def check_wanted():
        if fork_server(helpers).children():
            raise LookupError

    with pytest.raises(LookupError):
        evaluate(helpers, "any(iter(int, 1))", check_wanted=check_wanted)
    assert fork_server(helpers).children() == []


def test_a_killed_fork_server_takes_its_helpers_along_and_is_replaced(helpers):
    killed, orphans = fork_server(helpers), []

    def kill_once_it_works():
        if not orphans and (children := killed.children()):
            orphans.extend(children)
            killed.kill()

    with pytest.raises(HelperError, match="crashed"):
        evaluate(helpers, "any(iter(int, 1))", check_wanted=kill_once_it_works)
    assert eventually(lambda: is_gone(orphans[0]))
    assert evaluate(helpers, "1 + 1") == 2


def test_no_helper_outlives_a_killed_front():
    script = f"""
from appliance.front.helpers import pool, tasks
pool._COMMAND = [{sys.executable!r}, "-c", {EVALUATING!r}]
pool.Helpers().run(tasks.CheckReply("", "threading.Event().wait()"), None, 20)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as front:
        try:
            assert eventually(lambda: len(psutil.Process(front.pid).children(recursive=True)) == 2)
            descendants = psutil.Process(front.pid).children(recursive=True)
        finally:
            front.kill()
    assert eventually(lambda: all(map(is_gone, descendants)))


def test_a_kernel_without_seccomp_is_refused_unless_that_is_allowed(monkeypatch):
    absent = "from appliance.system import seccomp; seccomp._MACHINE = 'other'"
    monkeypatch.setattr(pool, "_COMMAND", [sys.executable, "-c", absent + EVALUATING])
    with pytest.raises(ConfigError, match="no seccomp"):
        Helpers(True).start()
    lenient = Helpers("auto")
    with structlog.testing.capture_logs() as logged:
        assert evaluate(lenient, "os.path.exists('/')")
    lenient.close()
    assert [entry["event"] for entry in logged] == ["sandbox_incomplete"]
