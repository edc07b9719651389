"""Sends a reply as server-sent events, and keeps the stream from falling silent."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Self, TypeVar

from starlette.types import Send

from appliance.front.api.replies.base import Reply

T = TypeVar("T")

# The manual promises 15 seconds. The difference allows for a busy event loop.
KEEP_ALIVE_SECONDS = 10.0
COMMENT = b": keep-alive\n\n"
HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class EventStream:
    """Inside its `with` block, it sends an empty event whenever the stream has been idle.

    Proxies would accept a comment, but agents such as Codex count only events. The status goes out
    with the first write, so until then a request can still be refused. A write only records the
    time, and the single timer is reset when it fires, so no token needs a timer.
    """

    def __init__(self, send: Send, reply: Reply) -> None:
        self._send = send
        self._reply = reply
        self._loop = asyncio.get_running_loop()
        self._written_at = self._loop.time()
        self._is_writing = False
        self._is_reply_in_use = False  # This is true while another thread renders the reply.
        self._keep_alive: asyncio.Task[None] | None = None
        self.has_begun = False  # This becomes true when the status 200 is sent.

    def __enter__(self) -> Self:
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._send_keep_alive_if_idle)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._keep_alive is not None:
            self._keep_alive.cancel()

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Sends data. The first call also sends the status and the reply's opening events."""
        self._is_writing = True
        if self._keep_alive is not None:
            await self._keep_alive
            self._keep_alive = None
        await self._put(self._opening(), data, last=last)
        self._is_writing = False

    async def during(self, work: Awaitable[T]) -> T:
        """Awaits work that uses the reply on a thread. Until it ends, keep-alives are comments."""
        self._is_reply_in_use = True
        try:
            return await work
        finally:
            self._is_reply_in_use = False

    def _opening(self) -> bytes | None:
        """Returns the reply's first events if the stream has yet to begin."""
        if self.has_begun:
            return None
        self.has_begun = True
        return self._reply.opening()

    async def _put(self, opening: bytes | None, data: bytes, *, last: bool = False) -> None:
        if opening is not None:
            await self._send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            data = opening + data
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        if data or opening is not None:
            self._written_at = self._loop.time()

    def _send_keep_alive_if_idle(self) -> None:
        wait = self._written_at + KEEP_ALIVE_SECONDS - self._loop.time()
        if wait <= 0:
            wait = KEEP_ALIVE_SECONDS
            is_sending = self._keep_alive is not None and not self._keep_alive.done()
            if not (self._is_writing or is_sending):  # During a write, the client is not reading.
                opening = self._opening()
                event = COMMENT if self._is_reply_in_use else self._reply.keep_alive()
                self._keep_alive = self._loop.create_task(self._put_quietly(opening, event))
        self._timer = self._loop.call_later(wait, self._send_keep_alive_if_idle)

    async def _put_quietly(self, opening: bytes | None, event: bytes) -> None:
        with suppress(OSError):  # The client has left, and the request will notice that by itself.
            await self._put(opening, event)
