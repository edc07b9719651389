"""A thread pool whose time tenants share fairly."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from appliance.fair_share import Debts
from appliance.front.tenancy.tenant import Tenant

T = TypeVar("T")

BURST_SECONDS = 0.25  # after this much unbroken work, a tenant may not use the spare thread


@dataclass(slots=True, eq=False)
class _TenantQueue:
    share: float = 1
    burst_seconds: float = 0  # thread time since it last had no work
    running: int = 0
    waiting: OrderedDict[asyncio.Future[None], None] = field(default_factory=OrderedDict)


class FairExecutor:
    """Runs work on `threads` threads, and a spare one lets a light tenant pass others' long work.

    Work cannot be interrupted and its cost is unknown, so a tenant is charged when its work ends.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads + 1, name)
        self._threads = threads
        self._running = 0
        self._queues: dict[str, _TenantQueue] = {}
        self._debts: Debts[_TenantQueue] = Debts()
        self.finished = 0

    async def run(
        self,
        tenant: Tenant,
        work: Callable[[], T],
        at_turn: Callable[[], None] = lambda: None,
    ) -> T:
        """`at_turn` runs first, on the event loop, and may raise. Cancelling drops queued work."""
        queue = self._queues.setdefault(tenant.name, _TenantQueue())
        queue.share = tenant.share
        await self._wait_for_turn(queue)
        began = monotonic()
        try:
            at_turn()
            running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        except BaseException:
            self._release(queue, 0)
            raise

        def finish(_: object) -> None:
            running.exception()  # marks it as retrieved, in case the client has left
            self.finished += 1
            self._release(queue, monotonic() - began)

        # A thread stays taken until its work ends, also after a cancellation. In this order the
        # caller acts on its result before the next `at_turn` runs.
        result = asyncio.shield(running)
        running.add_done_callback(finish)
        return await result

    async def _wait_for_turn(self, queue: _TenantQueue) -> None:
        if not queue.running and not queue.waiting:
            queue.burst_seconds = 0
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queue.waiting[turn] = None
        self._grant_turns()
        try:
            await turn
        except asyncio.CancelledError:
            queue.waiting.pop(turn, None)
            if not turn.cancelled():
                self._release(queue, 0)
            raise

    def _release(self, queue: _TenantQueue, seconds: float) -> None:
        self._running -= 1
        queue.running -= 1
        self._debts.charge(queue, seconds, queue.share)
        queue.burst_seconds += seconds
        self._grant_turns()

    def _grant_turns(self) -> None:
        while self._running <= self._threads and (queue := self._next_queue()):
            turn, _ = queue.waiting.popitem(last=False)
            if not turn.cancelled():
                turn.set_result(None)
                self._running += 1
                queue.running += 1
                if self._running <= self._threads:
                    self._debts.serve(queue, self._active())

    def _active(self) -> list[_TenantQueue]:
        return [queue for queue in self._queues.values() if queue.waiting or queue.running]

    def _next_queue(self) -> _TenantQueue | None:
        active = sorted(self._active(), key=self._debts.__getitem__)
        for queue in active:
            # The tenant with the least debt may use the spare too, or light ones could starve it.
            is_due = queue.burst_seconds < BURST_SECONDS or queue is active[0]
            if queue.waiting and (self._running < self._threads or (is_due and not queue.running)):
                return queue
        return None
