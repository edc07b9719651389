"""Lets `appliance reload` learn whether the reload that it asked for has worked.

A signal carries no answer. So the command makes a named pipe in the server's runtime directory
before it sends SIGHUP. The server opens such pipes when a reload begins, and writes the result to
them at the end. The server listens on nothing new, and the engine cannot reach that directory.
"""

import contextlib
import json
import os
import select
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from appliance.errors import ConfigError

ANSWER_SECONDS = 120  # longer than two reloads in a row, with every read timing out
_PREFIX = "reload-"


def request_reload(pid: int) -> None:
    """Makes that server reload, and waits. Raises ConfigError if the reload fails."""
    if (folder := _runtime_directory()) is None:
        raise OSError("set RUNTIME_DIRECTORY as it is for the server, or send the server SIGHUP")
    path = folder / f"{_PREFIX}{pid}-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        os.mkfifo(path, 0o600)
        stack.callback(path.unlink, missing_ok=True)
        pipe = stack.enter_context(open(path, "rb", opener=_open_without_waiting))
        os.kill(pid, signal.SIGHUP)
        if not select.select([pipe], [], [], ANSWER_SECONDS)[0]:
            raise TimeoutError(
                f"process {pid} gave no answer in {ANSWER_SECONDS} seconds; this command needs the "
                "server's user and its RUNTIME_DIRECTORY"
            )
        os.set_blocking(pipe.fileno(), True)
        answer = pipe.read()
    if not answer:
        raise OSError("the server ended during the reload")
    if problems := json.loads(answer):
        raise ConfigError(f"the reload failed: {'; '.join(problems)}")


@contextlib.contextmanager
def waiting_commands() -> Iterator[Callable[[list[str]], None]]:
    """Yields a function that reports a reload's problems to the commands that are waiting now.

    A command that comes later gets the result of the reload that its own signal starts.
    """
    pipes = []
    if (folder := _runtime_directory()) is not None:
        for path in folder.glob(f"{_PREFIX}{os.getpid()}-*"):
            with contextlib.suppress(OSError):  # its command has gone
                if path.is_fifo():
                    pipes.append(_open_without_waiting(str(path), os.O_WRONLY | os.O_NOFOLLOW))

    def answer(problems: list[str]) -> None:
        for pipe in pipes:
            with contextlib.suppress(OSError):
                os.write(pipe, json.dumps([problem[:1000] for problem in problems]).encode())

    try:
        yield answer
    finally:
        for pipe in pipes:
            os.close(pipe)


def _runtime_directory() -> Path | None:
    first = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]
    return Path(first) if first else None


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
