"""Accepts client connections, and limits their number, their buffers and their time."""

import asyncio
import contextlib
import errno
import resource
import socket
import ssl
import struct
import time
from collections import defaultdict
from collections.abc import Callable
from typing import cast

import structlog
from hypercorn.asyncio.task_group import TaskGroup
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp, Scope

from appliance.config import LimitsConfig
from appliance.fair_share import heaviest_first, load
from appliance.front.call import HttpCall
from appliance.front.http.http1 import MAX_UNREAD_BYTES, Http1, Http1Context
from appliance.front.tenancy.tenant import Tenant

KEEP_ALIVE_SECONDS = 75  # this is longer than clients and proxies keep an idle connection
HANDSHAKE_SECONDS = 10
LINGER_SECONDS = 10  # how long a refused upload is read and dropped, so that its status arrives
SPARE_CONNECTIONS = 128  # this many beyond the limit are still accepted, to get /health or a 429
SPARE_SECONDS = 2  # how long a spare connection may be idle
EVICTION_SECONDS = 5  # a connection that has been idle this long may be closed for a new one
UNSENT_BYTES = 64 << 10  # otherwise the kernel would buffer megabytes of an unread reply
_TCP_NOTSENT_LOWAT = 25  # Pythons that are built for old systems, as conda's is, lack the name
OPEN_FILES = 65_535
_OWN_FILES = 64  # these are kept from clients, so that the front can still start an engine
_SLICE_BYTES = 16 << 10
_PROBE_AFTER_SECONDS = 60  # TCP keep-alive finds a peer that vanished while it awaited a reply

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
    ) -> None:
        self.tls = tls  # replaced when the certificate is reloaded
        self.http1 = Http1Context(app, record)
        self.body_seconds = limits.body_seconds
        self._max_connections, self._descriptors = _raise_file_limit(limits.max_connections)
        self.connections: dict[ClientConnection, asyncio.Task[None]] = {}
        self.idle_since: dict[ClientConnection, float] = {}  # oldest first
        # A connection belongs to the tenant of its latest request, and they are in that order.
        self._by_tenant: defaultdict[str, dict[ClientConnection, None]] = defaultdict(dict)
        self._shares: dict[str, float] = {}
        # The connections beyond the limit, oldest first, and whether each has sent a valid key.
        self._spare: dict[ClientConnection, bool] = {}
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._listen()

    async def close(self, flush_seconds: float) -> None:
        """Stops listening, waits briefly for replies to be sent, and then aborts the rest."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await self.http1.worker.terminated.set()
        for connection in list(self.idle_since):
            connection.close()
        if self.connections:
            await asyncio.wait(self.connections.values(), timeout=flush_seconds)
        for connection in list(self.connections):
            connection.abort("server_stopped")
        if self.connections:
            await asyncio.wait(self.connections.values(), timeout=1)

    def claim(self, connection: "ClientConnection", tenant: Tenant, *, may_evict: bool) -> None:
        """Counts it as the tenant's. A spare one may replace a connection of a heavier tenant."""
        if connection.is_spare:
            self._spare[connection] = True
            if not may_evict:
                return
            if len(self.connections) - len(self._spare) >= self._max_connections:
                if (victim := self._victim_for(tenant)) is None:
                    return
                del self._by_tenant[victim.tenant][victim]
                victim.abort("evicted")
            connection.is_spare = False
            del self._spare[connection]
        self._by_tenant[connection.tenant].pop(connection, None)
        self._by_tenant[tenant.name][connection] = None
        connection.tenant, self._shares[tenant.name] = tenant.name, tenant.share

    def forget(self, connection: "ClientConnection") -> None:
        del self.connections[connection]
        self._spare.pop(connection, None)
        self._by_tenant[connection.tenant].pop(connection, None)

    def _victim_for(self, tenant: Tenant) -> "ClientConnection | None":
        """Picks a connection of the heaviest tenant, unless that would put it below `tenant`.

        It prefers an idle one, and otherwise the one with the newest request, which loses least.
        """
        left = {name: len(self._by_tenant[name]) - 1 for name in self._shares}
        heaviest = next(iter(heaviest_first(left, self._shares.__getitem__)), tenant.name)
        wanted = load(len(self._by_tenant[tenant.name]) + 1, tenant.share)
        if heaviest == tenant.name or load(left[heaviest], self._shares[heaviest]) < wanted:
            return None
        connections = self._by_tenant[heaviest]
        return next((c for c in connections if c in self.idle_since), next(reversed(connections)))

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
            excess = len(self.connections) - self._max_connections
            has_room = excess < SPARE_CONNECTIONS or self._evict_refused()
            if not has_room or len(self.connections) >= self._descriptors:
                client.close()
                continue
            connection = ClientConnection(self, is_spare=excess >= 0 and not self._evict_idle())
            task = self._loop.create_task(connection.serve(client))
            self.connections[connection] = task
            if connection.is_spare:
                self._spare[connection] = False

    def _evict_refused(self) -> bool:
        """Keeps a tenant's refused connections, which linger, from filling the spare places."""
        for connection, has_key in self._spare.items():
            if has_key:
                self._spare[connection] = False
                connection.abort("evicted")
                return True
        return False

    def _evict_idle(self) -> bool:
        for connection, since in self.idle_since.items():
            if time.monotonic() - since < EVICTION_SECONDS:
                break
            connection.abort("evicted")
            return True
        return False


class ClientConnection(asyncio.Protocol):
    """Serves one client. Reading never waits for the app, so a disconnect is always seen."""

    _transport: asyncio.Transport

    def __init__(self, server: HttpServer, is_spare: bool) -> None:
        self.server = server
        self.is_spare = is_spare  # it was accepted beyond `limits.max_connections`
        self.tenant = ""
        self._loop = asyncio.get_running_loop()
        self._http: Http1 | None = None
        self._input = bytearray()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._lost = asyncio.Event()
        self._at_eof = False
        self._lingering = False
        self.end_reason = "client_left"  # the error that is logged if it ends during a request
        self._timer: asyncio.TimerHandle | None = None  # limits idling, a slow head or lingering
        self._stall_timer: asyncio.TimerHandle | None = None

    async def serve(self, client: socket.socket) -> None:
        tls = self.server.tls
        handshake_seconds = HANDSHAKE_SECONDS if tls else None
        try:
            _tune(client)
            await self._loop.connect_accepted_socket(
                lambda: self, client, ssl=tls, ssl_handshake_timeout=handshake_seconds
            )
            await self._read_requests(secure=tls is not None)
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

    async def _read_requests(self, secure: bool) -> None:
        server = self.server
        state = ConnectionState({"connection": self})
        peer = self._transport.get_extra_info("peername")
        async with TaskGroup(self._loop) as tasks:
            self._http = http = Http1(
                server.http1,
                self,
                tasks,
                state,
                secure,
                peer[:2] if isinstance(peer, tuple) else None,
            )
            self._set_idle(True)
            while self._input or not self._at_eof:
                await self._readable.wait()
                data = bytes(self._input[:_SLICE_BYTES])
                del self._input[:_SLICE_BYTES]
                if not self._input and not self._at_eof:
                    self._readable.clear()
                    self._transport.resume_reading()
                if not self._lingering and not server.http1.worker.terminated.is_set():
                    await http.feed(data)
                if self._input or self._at_eof:
                    await asyncio.sleep(0)  # lets the app and the other connections run
            await http.handle(Closed())
        self._http = None

    async def handle(self, event: Event) -> None:
        """Carries out an event that hypercorn sends to its transport."""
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
        self.end_reason = reason
        self._set_idle(False)
        if hasattr(self, "_transport"):
            # This sends a reset. After a plain close, the kernel would keep the unsent data.
            with contextlib.suppress(OSError, AttributeError):
                client = self._transport.get_extra_info("socket")
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._transport.abort()
        else:
            self.server.connections[self].cancel()  # it is still in its TLS handshake

    def _linger(self) -> None:
        """Discards input before closing, since unread input causes a reset that loses the reply."""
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
        seconds = SPARE_SECONDS if self.is_spare else LINGER_SECONDS
        self._timer = self._loop.call_later(seconds, self.close)

    def _set_idle(self, idle: bool) -> None:
        self.server.idle_since.pop(self, None)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if idle:
            self.server.idle_since[self] = time.monotonic()
            seconds = SPARE_SECONDS if self.is_spare else KEEP_ALIVE_SECONDS
            self._timer = self._loop.call_later(seconds, self.close)

    def await_head(self) -> None:
        """Gives a head whose first bytes have come the same deadline as a body."""
        seconds = self.server.body_seconds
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
            seconds = self.server.body_seconds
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


def _raise_file_limit(max_connections: int) -> tuple[int, int]:
    """Returns the limit on connections that descriptors allow, and the limit with spare ones."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserve = SPARE_CONNECTIONS + _OWN_FILES
    wanted = max(OPEN_FILES, max_connections + reserve)
    soft = max(soft, min(wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    connections = min(max_connections, max(soft - reserve, soft // 4))
    if soft < wanted:
        _log.warning("open_file_limit_low", limit=soft, wanted=wanted, max_connections=connections)
    return connections, max(soft - _OWN_FILES, soft // 3)


def _tune(client: socket.socket) -> None:
    if client.family == socket.AF_UNIX:
        return
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):  # gVisor lacks some; the stall timer works without them
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
        client.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_BYTES)
