"""The threads and helper processes that do a request's costly work away from the event loop."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.requests import Request

from appliance.fair_share import FairLimit
from appliance.front.api.images.loader import ImageLoader
from appliance.front.api.images.request_images import KnownImages, RequestImages
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.grammars import Grammars
from appliance.front.backend import Backend
from appliance.front.call import HttpCall, call_of
from appliance.front.helpers.pool import Helpers
from appliance.front.helpers.queue import HelperQueue
from appliance.front.tenancy.executor import FairExecutor
from appliance.front.text.errors import Abandonment
from appliance.front.text.model import TextModel

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 18
LARGE_BODY_OBJECTS = 1000  # Some templates take quadratic time in the number of messages.
KNOWN_IMAGES_BYTES = 32 << 20  # This is the cache of images' sizes, for about 100,000 images.
KEPT_PIXELS_BYTES = 512 << 20  # These are decoded pixels that the engine has not asked for yet.

# A route decodes a body, and returns a function that does the rest of the planning. That function
# runs once the sizes of the request's images are known.
Planner = Callable[[bytes, RequestContext], Callable[[], T]]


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
        self._known_images = KnownImages(KNOWN_IMAGES_BYTES)
        self._pixel_room = FairLimit(KEPT_PIXELS_BYTES, reserve=KEPT_PIXELS_BYTES // 4)
        # There are few threads, since each competes with the event loop for the GIL.
        self._usual = FairExecutor(2, "plan")
        self._large = FairExecutor(1, "plan-large")
        self.rendering = FairExecutor(1, "render")

    async def plan(
        self,
        request: Request,
        planner: Planner[T],
        *,
        generates: bool = False,
    ) -> T:
        raw = await request.body()
        call, abandoned = call_of(request.scope), Abandonment()
        call.on_end.append(abandoned.set)
        images = RequestImages(self.text.image_processor, self._known_images, call)
        loader = ImageLoader(images, call, self.helpers, self._pixel_room)
        engine = self.backend.ready()
        context = RequestContext(self.text, self._names, engine, call, images, loader, abandoned)
        large = len(raw) > LARGE_BODY_BYTES or raw.count(b"{") > LARGE_BODY_OBJECTS
        executor = self._large if large else self._usual
        finished_before = executor.finished

        def at_turn() -> None:
            call.planning.bodies_ahead = executor.finished - finished_before
            if generates:  # The engine's queue may have filled in the meantime.
                self.backend.check_room(call)

        def begin() -> tuple[Callable[[], T], T | None]:
            finish = planner(raw, context)
            return finish, None if images.new else finish()

        if generates:
            self.backend.check_room(call)
        finish, planned = await executor.run(call.tenant, _timed(call, begin), at_turn)
        if planned is None:
            # A prompt that is too long is refused here, before any of its images is decoded.
            await loader.measure_new()
            planned = await self.plan_again(call, finish)
            if generates and not await loader.decode_new():
                planned = await self.plan_again(call, finish)
        return planned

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
