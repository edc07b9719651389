"""Client connections: accepts them, and bounds their number, their buffers and their time."""

import asyncio
import contextlib
import errno
import math
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import Any, cast

import structlog
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.task_group import TaskGroup
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config as HypercornConfig
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp, Scope

from appliance.config import LimitsConfig
from appliance.front.backend import HttpCall
from appliance.front.http.connection_shares import ConnectionsByKey
from appliance.front.http.http1 import MAX_UNREAD_BYTES, Http1

KEEP_ALIVE_SECONDS = 75  # longer than the pools of clients and proxies keep theirs
HANDSHAKE_SECONDS = 10
LINGER_SECONDS = 10  # how long a refused upload is read and dropped, so that its status arrives
SPARE_CONNECTIONS = 128  # past the cap these still get /health, or a 429
SPARE_SECONDS = 2
EVICTION_SECONDS = 5  # a connection that has been idle this long makes way for a new one
UNSENT_BYTES = 64 << 10  # keeps the kernel from hiding megabytes of a reply that nobody reads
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
        record: Callable[[Scope, HttpCall], None],
        descriptors: float = math.inf,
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
        self._by_key: ConnectionsByKey[_Connection] = ConnectionsByKey()
        # Those past the cap, oldest first, and whether a key has been seen on each.
        self._spare: dict[_Connection, bool] = {}
        self._descriptors = descriptors  # that clients may take; the others restart the engine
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

    def claim(self, connection: "_Connection", name: str, share: float, may_evict: bool) -> None:
        if connection.crowded:
            self._spare[connection] = True
            if not may_evict:
                return
            if len(self.connections) - len(self._spare) >= self.limits.max_connections:
                if (victim := self._by_key.victim(name, share, self.idle_since)) is None:
                    return
                self._by_key.discard(victim)
                victim.abort("evicted")
            connection.crowded = False
            del self._spare[connection]
        self._by_key.add(connection, name, share)

    def forget(self, connection: "_Connection") -> None:
        del self.connections[connection]
        self._spare.pop(connection, None)
        self._by_key.discard(connection)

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
            has_room = excess < SPARE_CONNECTIONS or self._evict_answered()
            if not has_room or len(self.connections) >= self._descriptors:
                client.close()
                continue
            connection = _Connection(self, crowded=excess >= 0 and not self._evict())
            task = self._loop.create_task(connection.serve(client))
            self.connections[connection] = task
            if connection.crowded:
                self._spare[connection] = False

    def _evict_answered(self) -> bool:
        """Keeps one key's refused connections, which linger, from filling the spare places."""
        for connection, has_key in self._spare.items():
            if has_key:
                self._spare[connection] = False
                connection.abort("evicted")
                return True
        return False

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
        self.crowded = crowded
        self._loop = asyncio.get_running_loop()
        self._http: Http1 | None = None
        self._input = bytearray()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._lost = asyncio.Event()
        self._at_eof = False
        self._lingering = False
        self.ending = "client_left"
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
            self.server.forget(self)

    async def _converse(self, secure: bool) -> None:
        server = self.server
        state = ConnectionState({"connection": self})
        peer = self._transport.get_extra_info("peername")
        async with TaskGroup(self._loop) as tasks:
            self._http = http = Http1(
                server, self, tasks, state, secure, peer[:2] if isinstance(peer, tuple) else None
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

    def claim(self, key_name: str, share: float, *, may_evict: bool) -> None:
        """See `appliance.front.http.middleware.ClientConnection`."""
        self.server.claim(self, key_name, share, may_evict)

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
        self.ending = reason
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
        seconds = SPARE_SECONDS if self.crowded else LINGER_SECONDS
        self._timer = self._loop.call_later(seconds, self.close)

    def _set_idle(self, idle: bool) -> None:
        self.server.idle_since.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if idle:
            self.server.idle_since[self] = time.monotonic()
            seconds = SPARE_SECONDS if self.crowded else KEEP_ALIVE_SECONDS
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


def _tune(client: socket.socket) -> None:
    if client.family == socket.AF_UNIX:
        return
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):  # gVisor lacks some; the stall timer works without them
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
        client.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_BYTES)
