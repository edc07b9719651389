"""Client connections: hypercorn's HTTP/1.1 state machine on a transport that we bound.

Every use of hypercorn's private classes is in this file, and its version is pinned exactly.
"""

import asyncio
import contextlib
import errno
import re
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import Any, cast

import h11
import structlog
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.task_group import TaskGroup
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config as HypercornConfig
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp, Scope

from appliance.api.backend import Call
from appliance.api.errors import ApiError
from appliance.api.gate import new_request_id
from appliance.config import LimitsConfig

KEEP_ALIVE_SECONDS = 75  # longer than the pools of clients and proxies keep theirs
HANDSHAKE_SECONDS = 10
LINGER_SECONDS = 10  # how long a refused upload is read and dropped, so that its status arrives
SPARE_CONNECTIONS = 128  # past the cap these still get /health, or a 429
SPARE_SECONDS = 2
EVICTION_SECONDS = 5  # a connection that has been idle this long makes way for a new one
MAX_HEAD_BYTES = 32 << 10
MAX_UNREAD_BYTES = 1 << 20
UNSENT_BYTES = 64 << 10  # keeps the kernel from hiding megabytes of a reply that nobody reads
_ORIGIN = re.compile(rb"^https?://[^/?#]*", re.IGNORECASE)  # of a target that is a whole URL
_TCP_NOTSENT_LOWAT = 25  # Pythons that are built for old systems, as conda's is, lack the name
_SLICE_BYTES = 16 << 10
_PROBE_AFTER_SECONDS = 60  # finds a peer that vanished while it waited for a reply

_log = structlog.get_logger()


class HttpServer:
    """Accepts connections on a listening socket, and keeps their number bounded."""

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        app: ASGIApp,
        limits: LimitsConfig,
        record: Callable[[Scope, Call], None],
    ) -> None:
        self.tls = tls  # replaced when the certificate is reloaded
        self.app = ASGIWrapper(cast(Any, app))
        self.limits = limits
        self.record = record
        self.config = HypercornConfig()
        self.config.errorlog = None
        self.config.include_server_header = False
        self.config.keep_alive_max_requests = 1 << 62
        # A full queue would block the connection for good once the app had stopped reading.
        self.config.max_app_queue_size = 0
        self.context = WorkerContext(None)
        self.connections: dict[_Connection, asyncio.Task[None]] = {}
        self.idle_since: dict[_Connection, float] = {}  # oldest first
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._listen()

    async def close(self, flush_seconds: float) -> None:
        """Stops listening, gives written replies a moment to leave, and cuts what remains."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await self.context.terminated.set()
        for connection in list(self.idle_since):
            connection.close()
        if self.connections:
            await asyncio.wait(self.connections.values(), timeout=flush_seconds)
        for connection in list(self.connections):
            connection.abort("server_stopped")
        if self.connections:
            await asyncio.wait(self.connections.values(), timeout=1)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(16):  # a burst of connections takes turns with the open ones
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    _log.warning("accept_failed", error=error.strerror)
                    self._loop.remove_reader(self._listener)
                    self._loop.call_later(1, self._listen)
                return
            excess = len(self.connections) - self.limits.max_connections
            if excess >= SPARE_CONNECTIONS:
                client.close()
                continue
            connection = _Connection(self, crowded=excess >= 0 and not self._evict())
            task = self._loop.create_task(connection.serve(client))
            self.connections[connection] = task

    def _evict(self) -> bool:
        for connection, since in self.idle_since.items():
            if time.monotonic() - since < EVICTION_SECONDS:
                break
            connection.abort("evicted")
            return True
        return False


class _Connection(asyncio.Protocol):
    """One client. Its reading never waits for the app, so a disconnect is always seen."""

    _transport: asyncio.Transport

    def __init__(self, server: HttpServer, crowded: bool) -> None:
        self.server = server
        self._crowded = crowded
        self._loop = asyncio.get_running_loop()
        self._http: _Http1 | None = None
        self._input = bytearray()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._lost = asyncio.Event()
        self._at_eof = False
        self._lingering = False
        self._ending = "client_left"
        self._timer: asyncio.TimerHandle | None = None  # the wait for a head, or the linger
        self._stall_timer: asyncio.TimerHandle | None = None

    async def serve(self, client: socket.socket) -> None:
        tls = self.server.tls
        handshake_seconds = HANDSHAKE_SECONDS if tls else None
        try:
            _tune(client)
            await self._loop.connect_accepted_socket(
                lambda: self, client, ssl=tls, ssl_handshake_timeout=handshake_seconds
            )
            await self._converse(secure=tls is not None)
            self.close()
            await self._lost.wait()
        except OSError:
            pass  # a failed handshake, or a client that was gone before it began
        except Exception:
            _log.exception("connection_crashed")
        finally:
            if hasattr(self, "_transport"):
                self._transport.abort()
            else:
                client.close()
            self._set_idle(False)
            del self.server.connections[self]

    async def _converse(self, secure: bool) -> None:
        server = self.server
        state = ConnectionState({"crowded": self._crowded, "ending": lambda: self._ending})
        peer = self._transport.get_extra_info("peername")
        async with TaskGroup(self._loop) as tasks:
            self._http = http = _Http1(
                self, tasks, state, secure, peer[:2] if isinstance(peer, tuple) else None
            )
            self._set_idle(True)
            while self._input or not self._at_eof:
                await self._readable.wait()
                data = bytes(self._input[:_SLICE_BYTES])
                del self._input[:_SLICE_BYTES]
                if not self._input and not self._at_eof:
                    self._readable.clear()
                    self._transport.resume_reading()
                if not self._lingering and not server.context.terminated.is_set():
                    await http.feed(data)
                if self._input or self._at_eof:
                    await asyncio.sleep(0)  # the app, and everybody else, get a turn
            await http.handle(Closed())
        self._http = None

    async def handle(self, event: Event) -> None:
        """What hypercorn asks of a transport."""
        if isinstance(event, RawData):
            await self.write(event.data)
        elif isinstance(event, Updated):
            self._set_idle(event.idle)
            if event.idle:
                self._readable.set()  # a pipelined request may be waiting in the parser
        else:
            self._linger()

    async def write(self, data: bytes) -> None:
        if not self._transport.is_closing() and not self._lingering:
            self._transport.write(data)
            if not self._writable.is_set():
                await self._writable.wait()

    def close(self) -> None:
        if not self._transport.is_closing():
            self._transport.close()
            self._watch_stall()

    def abort(self, reason: str) -> None:
        self._ending = reason
        self._set_idle(False)
        if hasattr(self, "_transport"):
            # A reset: after a plain close the kernel would keep what is unsent, and keep trying.
            with contextlib.suppress(OSError, AttributeError):
                client = self._transport.get_extra_info("socket")
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._transport.abort()
        else:
            self.server.connections[self].cancel()  # still in its handshake

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and the reply would be lost."""
        self._set_idle(False)
        if self._at_eof or self._http is None or self._http.has_read_everything():
            self.close()
            return
        self._lingering = True
        self._input.clear()
        self._transport.resume_reading()
        if self._transport.can_write_eof():
            with contextlib.suppress(OSError):
                self._transport.write_eof()
        seconds = SPARE_SECONDS if self._crowded else LINGER_SECONDS
        self._timer = self._loop.call_later(seconds, self.close)

    def _set_idle(self, idle: bool) -> None:
        self.server.idle_since.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if idle:
            self.server.idle_since[self] = time.monotonic()
            seconds = SPARE_SECONDS if self._crowded else KEEP_ALIVE_SECONDS
            self._timer = self._loop.call_later(seconds, self.close)

    def await_head(self) -> None:
        """The first bytes of a head have come; the rest has the same deadline as a body."""
        seconds = self.server.limits.body_seconds
        if self._timer and self._timer.when() > self._loop.time() + seconds:
            self._timer.cancel()
            self._timer = self._loop.call_later(seconds, self._time_out_head)

    def _time_out_head(self) -> None:
        if self._http and not self._transport.is_closing():
            self._http.task_group.spawn(self._http.refuse, 408)

    def _watch_stall(self, unsent_before: int | None = None) -> None:
        """Cuts a client off when a whole period passes in which it reads nothing."""
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._lost.is_set():
            return
        unsent = self._transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.abort("slow_reader")
        else:
            seconds = self.server.limits.body_seconds
            self._stall_timer = self._loop.call_later(seconds, self._watch_stall, unsent)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self._lingering:
            self._input += data
            self._readable.set()
            if len(self._input) > MAX_UNREAD_BYTES // 4:
                self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._at_eof = True
        self._readable.set()
        return self._transport.can_write_eof()  # a reply that is ready may still go out

    def connection_lost(self, exc: Exception | None) -> None:
        self._at_eof = True
        self._input.clear()
        if self._stall_timer:
            self._stall_timer.cancel()
        for event in (self._readable, self._writable, self._lost):
            event.set()

    def pause_writing(self) -> None:
        self._writable.clear()
        self._watch_stall()

    def resume_writing(self) -> None:
        self._writable.set()
        if self._stall_timer and not self._transport.is_closing():
            self._stall_timer.cancel()


class _Parser(h11.Connection):
    @property
    def they_are_waiting_for_100_continue(self) -> bool:
        return False  # hypercorn would invite the body before the gate has seen the head

    def next_event(self) -> Any:
        """Hypercorn would stop reading the socket at PAUSED, and so miss its end."""
        if self.their_state is h11.MUST_CLOSE:
            return h11.NEED_DATA  # whatever follows the last request is of no account
        event = super().next_event()
        return h11.NEED_DATA if event is h11.PAUSED else event


class _Http1(H11Protocol):
    """HTTP/1.1 and nothing else: no h2c, no websockets, and errors in the API's shape."""

    connection: h11.Connection

    def __init__(
        self,
        link: _Connection,
        tasks: TaskGroup,
        state: ConnectionState,
        secure: bool,
        client: tuple[str, int] | None,
    ) -> None:
        server = link.server
        super().__init__(
            server.app,
            server.config,
            cast(Any, server.context),
            cast(Any, tasks),
            state,
            secure,
            client,
            None,
            link.handle,
        )
        self._link = link
        self.connection = _Parser(h11.SERVER, MAX_HEAD_BYTES)

    async def feed(self, data: bytes) -> None:
        parser = self.connection
        if parser.their_state is h11.IDLE:
            # Some clients end a body with a blank line, which h11 takes for a broken request.
            pending = parser.trailing_data[0]
            if (pending or data)[:1] in (b"\r", b"\n"):
                self.connection = parser = _Parser(h11.SERVER, MAX_HEAD_BYTES)
                data = (pending + data).lstrip(b"\r\n")
        elif parser.their_state is h11.MUST_CLOSE:
            return
        elif parser.their_state is h11.DONE and len(parser.trailing_data[0]) > MAX_UNREAD_BYTES:
            self._link.abort("pipelined_too_much")
            return
        if data:
            parser.receive_data(data)
        await self._handle_events()
        if parser.their_state is h11.IDLE and parser.trailing_data[0]:
            self._link.await_head()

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
        self.stream = _Stream(self, self._link, is_chunked=request.http_version == b"1.1")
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
        if isinstance(self.stream, _Stream):  # a body broke off: its request is the gate's to end
            await self.can_read.clear()
            await self.stream.app_put(cast(Any, {"type": "http.malformed"}))
            await self.can_read.wait()
            return
        status = status_code if status_code in (408, 431) else 400  # never 501: SDKs retry it
        message, code = {
            400: ("The request is not valid HTTP/1.1.", "malformed_http"),
            408: ("The request's headers did not arrive in time.", "head_timeout"),
            431: (f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB.", "head_too_large"),
        }[status]
        call = Call(new_request_id(), status=status, error_code=code)
        reply = ApiError(status, message, code=code).response()
        headers = [*reply.raw_headers, (b"connection", b"close")]
        headers.append((b"x-request-id", call.request_id.encode()))
        self._link.server.record({"method": "", "path": "", "client": self.client}, call)
        head = h11.Response(status_code=status, headers=headers)
        with contextlib.suppress(h11.LocalProtocolError):  # the reply to HEAD takes no body
            for event in (head, h11.Data(bytes(reply.body)), h11.EndOfMessage()):
                await self._link.write(self.connection.send(event) or b"")


class _Stream(HTTPStream):
    """One request. The pieces of a streamed reply go straight to the socket."""

    def __init__(self, http: _Http1, link: _Connection, is_chunked: bool) -> None:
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
        self._link = link
        self._parser = http.connection
        self._may_chunk = is_chunked
        self._chunks = False

    async def app_send(self, message: Any) -> None:
        if self._chunks and message and message.get("more_body"):
            # h11 keeps no state between chunks, and the layers down to it cost more than the rest
            # of a token's way through the front.
            if body := message.get("body"):
                await self._link.write(b"%x\r\n%b\r\n" % (len(body), body))
            return
        if message and message["type"] == "http.response.continue":
            if self._parser.client_is_waiting_for_100_continue:
                invitation = h11.InformationalResponse(status_code=100, headers=[])
                await self._link.write(self._parser.send(invitation) or b"")
            return
        self._chunks = (
            self._may_chunk
            and message is not None
            and message["type"] == "http.response.start"
            and self.scope["method"] != "HEAD"
            and all(name != b"content-length" for name, _ in message["headers"])
        )
        if message is None and not self.closed:
            # The gate has said all that there is to say: hypercorn would add a bare 500.
            await self.send(stream_events.StreamClosed(stream_id=STREAM_ID))
        elif message is not None:
            await super().app_send(message)


def _tune(client: socket.socket) -> None:
    if client.family == socket.AF_UNIX:
        return
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):  # gVisor lacks some; the stall timer works without them
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
        client.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_BYTES)
