"""Answers the engine's requests for the pixels of the image tiles that it has to encode."""

import asyncio
from collections.abc import Callable

import structlog

from appliance.front.backend import PixelSource
from appliance.front.errors import ApiError, internal_error
from appliance.front.ipc.generation import EngineGeneration
from appliance.wire import Pixels, PixelsWanted

_log = structlog.get_logger()


class PixelSender:
    """Each answer has its own task, because a slow client can block the task of its reply."""

    def __init__(self, send: Callable[[Pixels], None]) -> None:
        self._send = send
        self._sources: dict[int, tuple[EngineGeneration, PixelSource, set[asyncio.Task[None]]]] = {}

    def add(self, request_id: int, generation: EngineGeneration, source: PixelSource) -> None:
        self._sources[request_id] = (generation, source, set())

    def remove(self, request_id: int) -> None:
        if request_id in self._sources:
            for task in self._sources.pop(request_id)[2]:
                task.cancel()

    def answer(self, wanted: PixelsWanted) -> None:
        if wanted.request in self._sources:  # it may have been aborted in the meantime
            generation, source, tasks = self._sources[wanted.request]
            task = asyncio.create_task(self._fetch_and_send(wanted, generation, source))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async def _fetch_and_send(
        self, wanted: PixelsWanted, generation: EngineGeneration, source: PixelSource
    ) -> None:
        try:
            self._send(Pixels(wanted.request, wanted.tile, await source(wanted.tile)))
        except ApiError as error:
            generation.fail(error)
        except Exception:
            _log.exception("request_crashed", request_id=generation.call.http.request_id)
            generation.fail(internal_error())
