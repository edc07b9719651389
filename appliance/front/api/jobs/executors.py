"""The threads and helper processes that do a request's costly work away from the event loop."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from starlette.requests import Request

from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.grammars import Grammars
from appliance.front.api.jobs.helper_queue import HelperQueue
from appliance.front.backend import Backend
from appliance.front.call import HttpCall, call_of
from appliance.front.helpers.pool import Helpers
from appliance.front.tenancy.executor import FairExecutor
from appliance.front.text.model import TextModel

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 18
LARGE_BODY_OBJECTS = 1000  # Some templates take quadratic time in the number of messages.


class Executors:
    """Plans requests on threads: it decodes their bodies, and renders and tokenizes prompts."""

    def __init__(
        self, text: TextModel, backend: Backend, names: Sequence[str], helpers: Helpers
    ) -> None:
        self.text = text
        self.backend = backend
        self.helpers = HelperQueue(helpers)
        self.grammars = Grammars(self.helpers)
        self._names = names
        # There are few threads, since each competes with the event loop for the GIL.
        self._usual = FairExecutor(2, "plan")
        self._large = FairExecutor(1, "plan-large")
        self.rendering = FairExecutor(1, "render")

    async def plan(
        self,
        request: Request,
        work: Callable[[bytes, RequestContext], T],
        *,
        generates: bool = False,
    ) -> T:
        raw = await request.body()
        call, abandoned = call_of(request.scope), threading.Event()
        call.on_end.append(abandoned.set)
        context = RequestContext(self.text, self._names, self.backend.ready(), call, abandoned)
        large = len(raw) > LARGE_BODY_BYTES or raw.count(b"{") > LARGE_BODY_OBJECTS
        executor = self._large if large else self._usual
        finished_before = executor.finished

        def at_turn() -> None:
            call.planning.bodies_ahead = executor.finished - finished_before
            if generates:  # The engine's queue may have filled in the meantime.
                self.backend.check_room(call)

        if generates:
            self.backend.check_room(call)
        return await executor.run(call.tenant, _timed(call, partial(work, raw, context)), at_turn)

    async def plan_again(self, call: HttpCall, work: Callable[[], T]) -> T:
        executor = self._large if call.http.body_bytes > LARGE_BODY_BYTES else self._usual
        return await executor.run(call.tenant, _timed(call, work))


def _timed(call: HttpCall, work: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        began = time.thread_time()
        result = work()
        call.planning.seconds += time.thread_time() - began
        return result

    return run
