"""Runs the real listener, connections and middleware on loopback, with a few toy routes."""

import asyncio
import contextlib
import http.client
import socket
import threading
from concurrent.futures import Future

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from appliance.config import Config
from appliance.front.call import call_of
from appliance.front.errors import ApiError
from appliance.front.http.connection import HttpServer
from appliance.front.http.listener import load_tls, open_listener
from appliance.front.http.middleware import Middleware
from appliance.front.service.app import App
from appliance.front.telemetry.metrics import Metrics
from appliance.front.tenancy.keys import KeyRing
from appliance.front.tenancy.tenant import TenantDirectory
from tests.support.serving import KEY, OTHER_KEY, Client, Reply

AUTHORIZATION = f"Authorization: Bearer {KEY}"


class Rig(Client):
    """Keywords are config tables. `calls` has the ended requests, and `running` counts handlers."""

    def __init__(self, folder, **tables):
        keys_file = folder / "keys"
        keys_file.write_text(f"first:{KEY}\nsecond:{OTHER_KEY}\n")
        tables["auth"] = {"keys_file": str(keys_file), **tables.get("auth", {})}
        tables["server"] = {"port": 0, **tables.get("server", {})}
        self.config = msgspec.convert({"model": {"source": "none"}, **tables}, Config)
        self.keys = KeyRing(keys_file)
        self.tenants = TenantDirectory(self.config.policy)
        self.listener = open_listener(self.config.server)
        super().__init__(self.listener.getsockname()[1], self.config.server.host)
        self.calls = []
        self.running = 0
        self._started = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        self._loop, self._stop = self._started.result(30)
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(30)
        assert not self._thread.is_alive(), "the shutdown hangs"

    def connect(self):
        return socket.create_connection((self.host, self.port), timeout=30)

    def exchange(self, data):
        with self.connect() as client:
            client.sendall(data)
            return read_reply(client)

    async def _serve(self):
        metrics = Metrics("1.2.3", "toy")
        metrics.tenants.update(key.name for key in self.keys.keys)
        app = App("1.2.3", metrics, lambda: None)
        handlers = (self.echo, self.wait, self.flood, self.tick, self.crash, self.break_off)
        handlers += (self.ignore, self.refuse)
        app.add_api([Route(f"/{h.__name__}", h, methods=["POST"]) for h in handlers])

        def record(scope, call):
            app.record(scope, call)
            self.calls.append(call)

        self.middleware = Middleware(app, self.keys, self.tenants, self.config, record)
        tls = load_tls(self.config.server)
        self.http = HttpServer(self.listener, tls, self.middleware, self.config.limits, record)
        stop = asyncio.Event()
        self._started.set_result((asyncio.get_running_loop(), stop))
        await stop.wait()
        await self.http.close(0.1)

    @contextlib.contextmanager
    def _counted(self):
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    async def echo(self, request):
        return Response(await request.body())

    async def ignore(self, request):
        call_of(request.scope).planning.ignored += await request.json()
        return Response()

    async def refuse(self, request):
        raise ApiError(400, "canary", param=await request.json())

    async def wait(self, _):
        with self._counted():
            await asyncio.Event().wait()

    async def flood(self, _):
        async def pieces():
            while True:
                yield b"x" * 16_384
                await asyncio.sleep(0)

        return StreamingResponse(pieces())

    async def tick(self, _):
        async def pieces():
            for _ in range(10):
                yield b"tick "
                await asyncio.sleep(0.06)

        return StreamingResponse(pieces())

    async def crash(self, request):
        raise ValueError(await request.body())

    async def break_off(self, _):
        async def pieces():
            yield b"begun"
            raise ValueError

        return StreamingResponse(pieces())


def head(target, *headers):
    return "\r\n".join([f"{target} HTTP/1.1", "Host: test", *headers, "", ""]).encode()


def post(path, body=b"{}", key=KEY):
    return (
        head(f"POST {path}", f"Authorization: Bearer {key}", f"Content-Length: {len(body)}") + body
    )


def read_reply(client):
    with http.client.HTTPResponse(client) as reply:
        reply.begin()
        return Reply(reply.status, reply.headers, reply.read().decode())


def read_to_end(client):
    return b"".join(iter(lambda: client.recv(65_536), b""))
