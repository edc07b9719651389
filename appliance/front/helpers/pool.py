"""The front's side of the helpers: runs one task in a new process, and says why it failed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec
import structlog
from msgspec import Struct, msgpack

from appliance.errors import ConfigError
from appliance.front.helpers.image_tasks import ImageTask
from appliance.front.helpers.protocol import (
    IMAGE_MEMORY_BYTES,
    MAX_CONTROL_BYTES,
    MAX_RESULT_BYTES,
    MEMORY_BYTES,
    Fork,
    Outcome,
    Reap,
)

T = TypeVar("T")
Cause = Literal["time", "memory", "stack", "crash"]

# Helpers are limited by processor time. This wall-clock limit ends one that is stuck asleep.
SILENCE_SECONDS = 60
_POLL_SECONDS = 0.1
_COMMAND = [sys.executable, "-P", "-m", "appliance.front.helpers"]
_PASSED_NAMES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
_CAUSES_BY_SIGNAL: dict[int, Cause] = {
    signal.SIGPROF: "time",
    signal.SIGABRT: "memory",
    signal.SIGSEGV: "stack",
}
_CAUSES_BY_ERROR: dict[str, Cause] = {"MemoryError": "memory", "RecursionError": "stack"}

_log = structlog.get_logger()


class HelperError(Exception):
    """A helper crashed or passed a limit. The message is for the client."""

    def __init__(self, cause: Cause, memory_bytes: int = MEMORY_BYTES) -> None:
        problems = {
            "time": "it takes too much processor time",
            "memory": f"it takes more than {memory_bytes >> 20} MiB of memory",
            "stack": "it nests too deeply",
            "crash": "the process that worked on it crashed",
        }
        super().__init__(problems[cause])
        self.cause = cause


class _ForkServer:
    """One fork server process. Its methods raise OSError once it is gone."""

    def __init__(self, *, confined: bool, images: bool) -> None:
        self._socket, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(SILENCE_SECONDS)
        self._lock = threading.Lock()
        with other_end:
            self._process = subprocess.Popen(
                _COMMAND + ["unconfined"] * (not confined) + ["images"] * images,
                stdin=other_end.fileno(),
                # What a crashing library prints may quote a request, so it must not reach the log.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in _PASSED_NAMES if name in os.environ},
                # A terminal's Ctrl-C must reach only the front, which drains first.
                process_group=0,
            )
        self.close = weakref.finalize(self, _stop, self._process, self._socket)
        self.sandbox_problem: str | None = msgpack.decode(self._receive())

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, order: Fork | Reap, *descriptors: int) -> int:
        with self._lock:
            socket.send_fds(self._socket, [msgpack.encode(order)], descriptors)
            return msgpack.decode(self._receive(), type=int)

    def _receive(self) -> bytes:
        with contextlib.suppress(OSError):
            if message := self._socket.recv(MAX_CONTROL_BYTES):
                return message
        self.close()
        raise ChildProcessError(f"the helpers' fork server ended with {self._process.returncode}")


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    process.kill()  # The kernel then kills its helpers.
    process.wait()
    control.close()


class Helpers:
    """Runs tasks in helpers. Its methods block, and the caller limits how many run at once.

    `sandbox` is the setting engine.sandbox, and a helper's resource limits apply even without it.
    With `images`, the fork server loads Pillow.
    """

    def __init__(self, sandbox: bool | Literal["auto"] = True, *, images: bool = False) -> None:
        self._images = images
        self.on_failure: Callable[[Cause], None] = lambda _: None
        self._sandbox = sandbox
        self._server: _ForkServer | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Starts the fork server ahead of the first task. Raises ConfigError or OSError."""
        self._running_server()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    def run(
        self,
        task: Struct,
        result: "msgpack.Decoder[T]",
        seconds: float,
        check_wanted: Callable[[], None] = lambda: None,
    ) -> T:
        """Gives the task `seconds` of processor time. Raises HelperError.

        `check_wanted` is called at intervals, and an exception from it ends the helper.
        """
        order = Fork(seconds, IMAGE_MEMORY_BYTES if isinstance(task, ImageTask) else MEMORY_BYTES)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                server, pid = self._fork(order, theirs)
            status = int(signal.SIGKILL)  # If the fork server has died, the helper was killed too.
            try:
                written = _exchange(ours, msgpack.encode(task), check_wanted)
            finally:
                with contextlib.suppress(OSError):
                    status = server.ask(Reap(pid))
        outcome = Outcome()
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            outcome = msgpack.decode(written, type=Outcome)
            if outcome.error_type is None:
                return result.decode(outcome.result)
        raise HelperError(self._report_failure(task, outcome, status), order.memory_bytes)

    def _fork(self, order: Fork, task_socket: socket.socket) -> tuple[_ForkServer, int]:
        # If the fork server has just died, it is replaced below.
        with contextlib.suppress(OSError):
            server = self._running_server()
            return server, server.ask(order, task_socket.fileno())
        self.close()
        server = self._running_server()
        return server, server.ask(order, task_socket.fileno())

    def _running_server(self) -> _ForkServer:
        with self._lock:
            if self._server is not None and self._server.is_alive:
                return self._server
            if self._server is not None:
                self._server.close()
                _log.warning("helpers_restarted")
            server = _ForkServer(confined=bool(self._sandbox), images=self._images)
            if server.sandbox_problem and self._sandbox is True:
                server.close()
                raise ConfigError(
                    f"engine.sandbox: this system offers no seccomp ({server.sandbox_problem}); "
                    'enable it, or set engine.sandbox = "auto" to run with less confinement'
                )
            if server.sandbox_problem:
                _log.warning("sandbox_incomplete", missing="seccomp", error=server.sandbox_problem)
            self._server = server
            return server

    def _report_failure(self, task: Struct, outcome: Outcome, status: int) -> Cause:
        if outcome.error_type is None:
            cause = _CAUSES_BY_SIGNAL.get(-os.waitstatus_to_exitcode(status), "crash")
        else:
            cause = _CAUSES_BY_ERROR.get(outcome.error_type, "crash")
        details: dict[str, object] = {}
        if cause == "crash":
            stack = " ".join(outcome.stack)[:4000]
            error_type = outcome.error_type and outcome.error_type[:100]
            details = {"status": status, "error_type": error_type, "stack": stack}
        _log.warning("helper_failed", task=type(task).__name__, cause=cause, **details)
        self.on_failure(cause)
        return cause


def _exchange(helper: socket.socket, task: bytes, check_wanted: Callable[[], None]) -> bytearray:
    """Sends the task, and returns what the helper writes before it ends."""
    written = bytearray()
    deadline = time.monotonic() + SILENCE_SECONDS
    with contextlib.suppress(OSError):
        helper.settimeout(SILENCE_SECONDS)
        helper.sendall(task, socket.MSG_NOSIGNAL)
        helper.shutdown(socket.SHUT_WR)
        helper.settimeout(_POLL_SECONDS)
        while time.monotonic() < deadline and len(written) <= MAX_RESULT_BYTES:
            check_wanted()
            with contextlib.suppress(TimeoutError):
                piece = helper.recv(1 << 20)
                if not piece:
                    break
                written += piece
    return written
