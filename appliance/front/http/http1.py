"""Speaks HTTP/1.1 on one connection, with hypercorn's state machine.

This file subclasses hypercorn's private classes, so hypercorn's version is pinned exactly.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any, Protocol, cast

import h11
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.task_group import TaskGroup
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config as HypercornConfig
from hypercorn.events import Closed, Event
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp, Scope

from appliance.front.call import HttpCall, HttpRecord
from appliance.front.errors import ApiError

MAX_HEAD_BYTES = 32 << 10
MAX_UNREAD_BYTES = 1 << 20
_ORIGIN = re.compile(rb"^https?://[^/?#]*", re.IGNORECASE)  # a target may be a whole URL


class Http1Context:
    """The state that all connections share. `record` counts and logs a malformed request."""

    def __init__(self, app: ASGIApp, record: Callable[[Scope, HttpCall], None]) -> None:
        self.app = ASGIWrapper(cast(Any, app))
        self.record = record
        self.worker = WorkerContext(None)
        self.config = HypercornConfig()
        self.config.errorlog = None
        self.config.include_server_header = False
        self.config.keep_alive_max_requests = 1 << 62
        # A full queue would block the connection for good once the app had stopped reading.
        self.config.max_app_queue_size = 0


class ClientTransport(Protocol):
    async def handle(self, event: Event) -> None: ...

    async def write(self, data: bytes) -> None: ...

    def abort(self, reason: str) -> None: ...

    def await_head(self) -> None: ...


class _HeadParser(h11.Connection):
    @property
    def they_are_waiting_for_100_continue(self) -> bool:
        return False  # hypercorn would invite the body before the middleware has seen the head

    def next_event(self) -> Any:
        """Hypercorn would stop reading the socket at PAUSED, and so miss its end."""
        if self.their_state is h11.MUST_CLOSE:
            return h11.NEED_DATA  # whatever follows the last request is ignored
        event = super().next_event()
        return h11.NEED_DATA if event is h11.PAUSED else event


class Http1(H11Protocol):
    """Refuses to upgrade to h2c or a websocket, and sends its errors in the API's shape."""

    connection: h11.Connection

    def __init__(
        self,
        shared: Http1Context,
        transport: ClientTransport,
        tasks: TaskGroup,
        state: ConnectionState,
        secure: bool,
        client: tuple[str, int] | None,
    ) -> None:
        super().__init__(
            shared.app,
            shared.config,
            cast(Any, shared.worker),
            cast(Any, tasks),
            state,
            secure,
            client,
            None,
            transport.handle,
        )
        self._transport = transport
        self._record = shared.record
        self.connection = _HeadParser(h11.SERVER, MAX_HEAD_BYTES)

    async def feed(self, data: bytes) -> None:
        parser = self.connection
        if parser.their_state is h11.IDLE:
            # Some clients end a body with a blank line, which h11 takes for a broken request.
            pending = parser.trailing_data[0]
            if (pending or data)[:1] in (b"\r", b"\n"):
                self.connection = parser = _HeadParser(h11.SERVER, MAX_HEAD_BYTES)
                data = (pending + data).lstrip(b"\r\n")
        elif parser.their_state is h11.MUST_CLOSE:
            return
        elif parser.their_state is h11.DONE and len(parser.trailing_data[0]) > MAX_UNREAD_BYTES:
            self._transport.abort("pipelined_too_much")
            return
        if data:
            parser.receive_data(data)
        await self._handle_events()
        if parser.their_state is h11.IDLE and parser.trailing_data[0]:
            self._transport.await_head()

    def has_read_everything(self) -> bool:
        parser = self.connection
        return parser.their_state in (h11.DONE, h11.MUST_CLOSE) and not parser.trailing_data[0]

    async def refuse(self, status: int) -> None:
        if self.connection.our_state is h11.IDLE and self.stream is None:
            await self._send_error_response(status)
            await self.send(Closed())

    async def _check_protocol(self, event: h11.Request) -> None:
        """An offer to upgrade is ignored."""

    async def _create_stream(self, request: h11.Request) -> None:
        self.stream = _Stream(self, self._transport, is_chunked=request.http_version == b"1.1")
        await self.stream.handle(
            stream_events.Request(
                stream_id=STREAM_ID,
                headers=list(request.headers),
                http_version=request.http_version.decode(),
                method=request.method.decode(),
                raw_path=_ORIGIN.sub(b"", request.target),
                state=self.connection_state,
            )
        )

    async def _send_error_response(self, status_code: int) -> None:
        if isinstance(self.stream, _Stream):  # a body is broken, and the middleware answers that
            await self.can_read.clear()
            await self.stream.app_put(cast(Any, {"type": "http.malformed"}))
            await self.can_read.wait()
            return
        status = status_code if status_code in (408, 431) else 400  # SDKs would retry a 501
        message, code = {
            400: ("The request is not valid HTTP/1.1.", "malformed_http"),
            408: ("The request's headers did not arrive in time.", "head_timeout"),
            431: (f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB.", "head_too_large"),
        }[status]
        call = HttpCall(http=HttpRecord(status=status, error_code=code))
        reply = ApiError(status, message, code=code).response()
        headers = [*reply.raw_headers, (b"connection", b"close")]
        headers.append((b"x-request-id", call.http.request_id.encode()))
        self._record({"method": "", "path": "", "client": self.client}, call)
        head = h11.Response(status_code=status, headers=headers)
        with contextlib.suppress(h11.LocalProtocolError):  # the reply to HEAD takes no body
            for event in (head, h11.Data(bytes(reply.body)), h11.EndOfMessage()):
                await self._transport.write(self.connection.send(event) or b"")


class _Stream(HTTPStream):
    """Serves one request, and writes the chunks of a streamed reply straight to the socket."""

    def __init__(self, http: Http1, transport: ClientTransport, is_chunked: bool) -> None:
        super().__init__(
            http.app,
            http.config,
            http.context,
            http.task_group,
            http.ssl,
            http.client,
            http.server,
            http.stream_send,
            STREAM_ID,
        )
        self._transport = transport
        self._parser = http.connection
        self._may_chunk = is_chunked
        self._chunks = False

    async def app_send(self, message: Any) -> None:
        if self._chunks and message and message.get("more_body"):
            # h11 keeps no state between chunks, and going through hypercorn's layers would cost
            # more than everything else that the front does for a token.
            if body := message.get("body"):
                await self._transport.write(b"%x\r\n%b\r\n" % (len(body), body))
            return
        if message and message["type"] == "http.response.continue":
            if self._parser.client_is_waiting_for_100_continue:
                invitation = h11.InformationalResponse(status_code=100, headers=[])
                await self._transport.write(self._parser.send(invitation) or b"")
            return
        self._chunks = (
            self._may_chunk
            and message is not None
            and message["type"] == "http.response.start"
            and self.scope["method"] != "HEAD"
            and all(name != b"content-length" for name, _ in message["headers"])
        )
        if message is None and not self.closed:
            # The middleware has already sent any error, and hypercorn would add a bare 500.
            await self.send(stream_events.StreamClosed(stream_id=STREAM_ID))
        elif message is not None:
            await super().app_send(message)
