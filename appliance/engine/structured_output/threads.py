"""The threads on which llguidance runs in the engine."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from appliance.system.allocator import touched_bytes

T = TypeVar("T")

# llguidance recurses along a grammar's rules. A grammar has passed its trial on an eighth of this.
STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()  # the size for new threads is a setting of the whole process


def thread_clock() -> int:
    """The calling thread's processor clock, which any thread can read."""
    return time.pthread_getcpuclockid(threading.get_ident())


class MeteredFuture(Future[T]):
    """A future that says what its work has cost, also while that is still running."""

    touched_bytes = 0  # known once it is done
    _began: tuple[int, float] | None = None  # the clock of its thread, and the time by it

    @property
    def seconds(self) -> float:
        began = self._began
        return 0 if began is None else time.clock_gettime(began[0]) - began[1]

    def run(self, work: Callable[[], T]) -> None:
        if not self.set_running_or_notify_cancel():
            return
        touched_before = touched_bytes()
        self._began = thread_clock(), time.thread_time()
        try:
            result = work()
        except BaseException as error:  # a panic in Rust is no Exception
            self.set_exception(error)
        else:
            self.touched_bytes = touched_bytes() - touched_before
            self.set_result(result)


class LargeStackPool:
    """A thread pool with large stacks, of which little is ever touched."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, name)

    def submit(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)  # the pool starts its threads in `submit`
            try:
                return self._pool.submit(work, *arguments)
            finally:
                threading.stack_size(usual)
