"""The fork server: imports the tasks, confines itself, and forks a new helper for each task.

It never reads a task itself, so every helper starts from memory that no client has touched. Its
standard input is a socket to the front, and it exits when that closes.
"""

import contextlib
import gc
import math
import os
import resource
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from msgspec import Raw, json, msgpack

from appliance.front.helpers import confinement
from appliance.front.helpers.image_tasks import ImageTask
from appliance.front.helpers.protocol import (
    IMAGE_MEMORY_BYTES,
    MAX_CONTROL_BYTES,
    STACK_BYTES,
    Fork,
    Outcome,
    Reap,
)
from appliance.front.helpers.tasks import BuildGrammar, Task
from appliance.front.text.chat import Expectation, OutputShape
from appliance.system.process import die_with_parent, forbid_core_dumps, set_title

_TASKS: msgpack.Decoder[Task | ImageTask] = msgpack.Decoder(Task | ImageTask)
_ORDERS: msgpack.Decoder[Fork | Reap] = msgpack.Decoder(Fork | Reap)


def main() -> None:
    """Serves the front's orders. Its first message is None, or why it could not confine itself."""
    front = socket.socket(fileno=0)
    if "images" in sys.argv:
        from appliance.front.helpers import image_decoding

        image_decoding.prepare()
    own_bytes = _prepare_process()
    is_confined = "unconfined" not in sys.argv
    problem = None
    try:
        if is_confined:
            confinement.confine_fork_server()
    except OSError as error:
        is_confined, problem = False, error.strerror
    front.send(msgpack.encode(problem))
    while True:
        message, descriptors, _, _ = socket.recv_fds(front, MAX_CONTROL_BYTES, 1)
        if not message:
            return
        order = _ORDERS.decode(message)
        if isinstance(order, Reap):
            os.kill(order.pid, signal.SIGKILL)  # If the helper has ended, its status is unchanged.
            answer = os.waitpid(order.pid, 0)[1]
        else:
            parent = os.getpid()
            answer = os.fork()
            if not answer:
                _run_helper(descriptors[0], order, own_bytes, parent, is_confined)
            os.close(descriptors[0])
        front.send(msgpack.encode(answer))


def _prepare_process() -> int:
    """Returns the size of the address space that every helper starts with."""
    set_title("appliance-helpers")
    forbid_core_dumps()
    with contextlib.suppress(OSError):  # The kernel should kill helpers first when memory is short.
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A reload concerns only the front.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # This clears the mask inherited from the front.
    # The libraries set up their tables at first use, which every helper would otherwise repeat.
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"^\w+$"}}}
    BuildGrammar(json.encode(Expectation(shape=OutputShape(schema))), 0, None, {}).run()
    gc.collect()
    gc.freeze()  # A garbage collection in a helper would copy every page that it visits.
    own_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _set_limit(resource.RLIMIT_AS, own_bytes + IMAGE_MEMORY_BYTES)
    _set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    return own_bytes


def _run_helper(
    descriptor: int, order: Fork, own_bytes: int, parent: int, is_confined: bool
) -> NoReturn:
    try:
        os.close(0)
        die_with_parent(parent)
        # The timer is precise. The limit counts whole seconds, but the helper cannot raise it.
        signal.setitimer(signal.ITIMER_PROF, order.seconds)
        _set_limit(resource.RLIMIT_CPU, math.floor(order.seconds) + 1)
        _set_limit(resource.RLIMIT_AS, own_bytes + order.memory_bytes)
        if is_confined:
            confinement.confine_helper()
        unsent = memoryview(msgpack.encode(_outcome_of(descriptor)))
        while unsent:
            unsent = unsent[os.write(descriptor, unsent) :]
        os._exit(0)
    finally:
        os._exit(1)


def _outcome_of(descriptor: int) -> Outcome:
    try:
        task = _TASKS.decode(b"".join(iter(lambda: os.read(descriptor, 1 << 16), b"")))
        if isinstance(task, ImageTask):
            from appliance.front.helpers import image_decoding  # `main` has imported it already.

            return Outcome(Raw(msgpack.encode(image_decoding.run(task))))
        return Outcome(Raw(msgpack.encode(task.run())))
    except BaseException as error:  # A panic in Rust is not an Exception.
        frames = traceback.walk_tb(error.__traceback__)
        stack = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
        return Outcome(error_type=type(error).__name__, stack=tuple(stack[-30:]))


def _set_limit(kind: int, value: int) -> None:
    """Sets the hard limit too, unless the operator's own is lower."""
    _, hard = resource.getrlimit(kind)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


if __name__ == "__main__":
    main()
