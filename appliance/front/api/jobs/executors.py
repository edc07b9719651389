"""The threads and the helpers that do a request's costly work, away from the event loop."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from starlette.requests import Request

from appliance.front.api.jobs.grammars import Grammars
from appliance.front.api.jobs.helper_queue import HelperQueue
from appliance.front.api.jobs.jobs import Preprocessor
from appliance.front.backend import Backend, HttpCall, call_of
from appliance.front.helpers.pool import Helpers
from appliance.front.tenancy.executor import FairExecutor
from appliance.front.text.model import TextModel

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 18
LARGE_BODY_OBJECTS = 1000  # some templates take time by the square of the messages


class Executors:
    """Does the work that grows with a body on threads, so that the event loop keeps turning."""

    def __init__(
        self, text: TextModel, backend: Backend, names: Sequence[str], helpers: Helpers
    ) -> None:
        self.text = text
        self.backend = backend
        self.helpers = HelperQueue(helpers)
        self.grammars = Grammars(self.helpers)
        self._names = names
        # Few threads, since each competes with the loop for the GIL. Large bodies queue apart.
        self._usual = FairExecutor(2, "plan")
        self._large = FairExecutor(1, "plan-large")
        self._rendering = FairExecutor(1, "render")

    async def prepare(
        self, request: Request, work: Callable[[bytes, Preprocessor], T], *, generates: bool = False
    ) -> T:
        raw = await request.body()
        call, abandoned = call_of(request.scope), threading.Event()
        call.on_end.append(abandoned.set)
        ready = self.backend.ready()
        preprocessor = Preprocessor(
            self.text,
            self._names,
            ready.max_context,
            call.key_name,
            call.policy,
            call.ignored,
            abandoned,
            call.hold,
            call.hold_tokens,
            ready.resumes_anywhere,
        )
        large = len(raw) > LARGE_BODY_BYTES or raw.count(b"{") > LARGE_BODY_OBJECTS
        executor = self._large if large else self._usual
        finished_before = executor.finished

        def at_turn() -> None:
            call.bodies_ahead = executor.finished - finished_before
            if generates:  # the queue may have filled meanwhile
                self.backend.check_room(call)

        if generates:
            self.backend.check_room(call)
        return await executor.run(call, _timed(call, partial(work, raw, preprocessor)), at_turn)

    async def prepare_again(self, call: HttpCall, work: Callable[[], T]) -> T:
        executor = self._large if call.body_bytes > LARGE_BODY_BYTES else self._usual
        return await executor.run(call, _timed(call, work))

    async def aside(self, call: HttpCall, work: Callable[[], T]) -> T:
        return await self._rendering.run(call, work)


def _timed(call: HttpCall, work: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        began = time.thread_time()
        result = work()
        call.planning_seconds += time.thread_time() - began
        return result

    return run
