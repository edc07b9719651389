"""Threads for llguidance, which have large stacks and whose processor time is metered."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from appliance.system.allocator import touched_bytes

T = TypeVar("T")

# llguidance recurses along a grammar's rules. The front has tried each on an eighth of this.
STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()  # The stack size of new threads is a process-wide setting.


class ThreadMeter:
    """Measures the processor time that the thread which creates it uses from then on.

    Any thread can read it, so work that cannot be interrupted can be watched while it runs.
    """

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._began = time.clock_gettime(self._clock)

    @property
    def seconds(self) -> float:
        return time.clock_gettime(self._clock) - self._began


class MeteredFuture(Future[T]):
    """A future that says what its work has cost."""

    meter: ThreadMeter | None = None  # set when the work begins
    touched_bytes = 0  # set when the work ends

    def run(self, work: Callable[[], T]) -> None:
        if not self.set_running_or_notify_cancel():
            return
        touched_before = touched_bytes()
        self.meter = ThreadMeter()
        try:
            result = work()
        except BaseException as error:  # A panic in Rust is not an Exception.
            self.set_exception(error)
        else:
            self.touched_bytes = touched_bytes() - touched_before
            self.set_result(result)


class LargeStackPool:
    """A thread pool with large stacks, which take address space but little memory."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, name)

    def submit(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)  # The pool starts its threads in `submit`.
            try:
                return self._pool.submit(work, *arguments)
            finally:
                threading.stack_size(usual)
