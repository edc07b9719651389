"""The outermost ASGI layer, which checks a request's key and limits before any routing.

It extends ASGI in three ways. `http1.py` may deliver the message `http.malformed`, and accepts the
message `http.response.continue`. `connection.py` puts a `ClientConnection` in the scope's state.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import structlog
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from appliance.config import Config
from appliance.front.call import HttpCall
from appliance.front.errors import (
    CLIENT_LEFT,
    DRAINING,
    ApiError,
    internal_error,
    overloaded,
    unavailable,
)
from appliance.front.http.connection import ClientConnection
from appliance.front.http.reply import ReplySender
from appliance.front.http.request_ids import read_ids
from appliance.front.tenancy.keys import Key, KeyRing
from appliance.front.tenancy.memory import RequestMemory, memory_limits
from appliance.front.tenancy.tenant import Tenant, TenantDirectory

_SINGLE_HEADERS = (b"authorization", b"content-length", b"transfer-encoding")

_log = structlog.get_logger()


class _ClientLeftError(Exception):
    pass


class Middleware:
    """Passes a request to `app` only if it has a key and a whole body, and there is room for it.

    `record` is called for every request once it has ended, however it ended.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: KeyRing,
        tenants: TenantDirectory,
        config: Config,
        record: Callable[[Scope, HttpCall], None],
    ) -> None:
        self._app = app
        self._keys = keys
        self._tenants = tenants
        self._limits = config.limits
        self._root_path = config.server.root_path
        self._public = {"/health", "/metrics"} if config.auth.public_metrics else {"/health"}
        self._record = record
        self._open_posts: Counter[str] = Counter()
        self._memory_limits = memory_limits(config)
        self._max_body_bytes = config.max_body_bytes
        self.draining = False
        self.open_requests: set[HttpCall] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["appliance.call"] = call = HttpCall()
        context = read_ids(dict(scope["headers"]), call.http)
        # From ASGI 2.4 on, starlette leaves disconnects to the server instead of watching too.
        scope["asgi"] = {"version": "3.0", "spec_version": "2.4"}
        if scope["path"].startswith(self._root_path + "/"):  # a proxy may have removed it already
            scope["path"] = scope["path"].removeprefix(self._root_path)
        with structlog.contextvars.bound_contextvars(**context):
            try:
                await self._answer(scope, receive, ReplySender(send, call), call)
            finally:
                while call.on_end:
                    call.on_end.pop()()
                call.memory.release()
                call.http.status = call.http.status or CLIENT_LEFT
                self._record(scope, call)

    async def _answer(
        self, scope: Scope, receive: Receive, reply: ReplySender, call: HttpCall
    ) -> None:
        connection: ClientConnection = scope["state"]["connection"]
        headers = dict(scope["headers"])
        try:
            self._admit(scope, headers, connection, call)
            body = await self._read_body(headers, receive, reply, call)
            reply.closes = self.draining or connection.is_spare
            await self._run(scope, body, receive, reply, call)
            return
        except _ClientLeftError:
            call.http.error_code = connection.end_reason
            return
        except ApiError as error:
            failure = error
        except HTTPException as error:  # the router raises this only for a wrong method
            failure = ApiError(
                error.status_code,
                "This route does not take that method.",
                code="method_not_allowed",
                headers=dict(error.headers or {}),
            )
        except Exception:
            _log.exception("request_crashed")
            failure = internal_error()
        call.http.note_failure(failure)
        # A reply that has begun is left unfinished, so that the client sees it break.
        if not call.http.status:
            await failure.response()(scope, receive, reply)

    def _admit(
        self,
        scope: Scope,
        headers: dict[bytes, bytes],
        connection: ClientConnection,
        call: HttpCall,
    ) -> None:
        """Makes every check that needs only the request's head."""
        names = [name for name, _ in scope["headers"] if name in _SINGLE_HEADERS]
        if len(set(names)) < len(names) or {b"content-length", b"transfer-encoding"} <= set(names):
            raise ApiError(
                400,
                "Send one Authorization header, and Content-Length or Transfer-Encoding, not both.",
                code="ambiguous_headers",
            )
        method, path = scope["method"], scope["path"]
        is_api = path not in ("/health", "/metrics", "/version")
        if method not in ("GET", "HEAD") or path not in self._public:
            key = self._authenticate(headers.get(b"authorization", b""))
            call.tenant, call.http.key_id = self._tenants.get(key.name), key.id
            connection.server.claim(connection, call.tenant, may_evict=False)
            _check_scope(call.tenant, path, is_api)
        if not is_api:
            return
        if self.draining:
            raise unavailable(*DRAINING)
        tenant, cap = call.tenant, self._limits.max_requests_per_key
        if method == "POST":
            if cap and self._open_posts[tenant.name] >= cap:
                raise overloaded(f"This key already has {cap} open requests.", "key_limit")
            tenant.rate_limiter.check_requests()
        if connection.is_spare:  # this comes last, so that a refused request evicts nobody
            connection.server.claim(connection, tenant, may_evict=True)
        if connection.is_spare:
            raise overloaded("The server has too many connections.", "too_many_connections")
        self.open_requests.add(call)
        call.on_end.append(partial(self.open_requests.remove, call))
        if method == "POST":
            tenant.rate_limiter.count_request()
            self._open_posts[tenant.name] += 1
            call.on_end.append(partial(self._open_posts.subtract, [tenant.name]))

    def _authenticate(self, authorization: bytes) -> Key:
        scheme, _, secret = authorization.partition(b" ")
        key = self._keys.identify(secret.strip()) if scheme.lower() == b"bearer" else None
        if key is None:
            problem = "The API key is not valid." if secret else "No API key was sent."
            raise ApiError(
                401,
                f"{problem} Send one as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return key

    async def _read_body(
        self, headers: dict[bytes, bytes], receive: Receive, reply: ReplySender, call: HttpCall
    ) -> bytes:
        limits = self._limits
        max_bytes = self._max_body_bytes if call.tenant.name else 0
        if int(headers.get(b"content-length", 0)) > max_bytes:
            raise _too_large(max_bytes)
        if (encoding := headers.get(b"content-encoding")) and encoding.lower() != b"identity":
            raise ApiError(415, "Send the body uncompressed.", code="unsupported_encoding")
        if b"expect" in headers:  # this comes after the checks, so a refused body is never sent
            await reply({"type": "http.response.continue"})
        call.memory = RequestMemory(self._memory_limits, call.tenant)
        body = bytearray()
        try:
            async with asyncio.timeout(limits.body_seconds):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise _ClientLeftError
                    if message["type"] == "http.malformed":
                        raise ApiError(400, "The body's chunks are broken.", code="malformed_http")
                    if piece := message["body"]:
                        if len(body) + len(piece) > max_bytes:
                            raise _too_large(max_bytes)
                        call.memory.hold(len(piece))
                        body += piece
                    if not message["more_body"]:
                        return bytes(body)
        except TimeoutError:
            text = f"The request's body did not arrive within {limits.body_seconds:g} seconds."
            raise ApiError(408, text, code="body_timeout") from None
        finally:
            call.http.body_bytes = len(body)

    async def _run(
        self, scope: Scope, body: bytes, receive: Receive, reply: ReplySender, call: HttpCall
    ) -> None:
        """Runs the app, and cancels it if the client leaves or the request is long overdue."""
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body, "more_body": False})

        async def watch() -> None:
            await receive()  # this can only be a disconnect, which also follows a finished reply
            if not reply.finished and not deadline.expired():
                deadline.reschedule(0)

        # The backend ends a generation at `request_seconds`, with an error that can still be sent.
        seconds = self._limits.request_seconds + self._limits.body_seconds
        watcher = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(call.http.began + seconds - time.monotonic()) as deadline:
                await self._app(scope, unread.get, reply)
        except TimeoutError:
            if not deadline.expired():
                raise
            if watcher.done():
                raise _ClientLeftError from None
            raise ApiError(408, "The request took too long.", code="request_timeout") from None
        finally:
            watcher.cancel()


def _check_scope(tenant: Tenant, path: str, is_api: bool) -> None:
    needed = "metrics" if path == "/metrics" else "generate" if is_api else None
    scopes = tenant.policy.scopes
    if needed and scopes is not None and needed not in scopes:
        message = f'This key lacks the scope "{needed}". The operator grants it in policy.scopes.'
        raise ApiError(403, message, code="insufficient_scope")


def _too_large(max_bytes: int) -> ApiError:
    problem = f"is over the limit of {max_bytes >> 20} MiB (limits.max_body_mib)"
    message = f"The request's body {problem if max_bytes else 'is not expected here'}."
    return ApiError(413, message, code="body_too_large")
