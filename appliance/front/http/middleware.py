"""The outermost ASGI layer: request ids, keys, limits and disconnects, before any routing.

Beyond ASGI it shares with `server.http1` the messages `http.malformed` (received) and
`http.response.continue` (sent). From `server.connection` it gets, in the scope's state, a
`ClientConnection`.
"""

import asyncio
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

import structlog
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from appliance.config import Config
from appliance.front.backend import HttpCall, hold_nothing
from appliance.front.errors import ApiError
from appliance.front.http.reply import ignored_header
from appliance.front.tenancy.keys import KeyRing
from appliance.front.tenancy.memory import MemoryLimit
from appliance.front.tenancy.policy import Policies

CLIENT_LEFT = 499  # the status that is logged, as in nginx, when there was nobody to send one to
# All open requests together may hold the memory of this many bodies of the largest size.
BODIES_HELD = 64
BODIES_RESERVED = 16  # and of this many more, for keys below their share
# Prompts and output have a limit of their own, since they do not shrink with limits.max_body_mib.
TOKEN_BYTES_HELD = 1 << 30  # or 64 bytes for each of limits.max_waiting_tokens, if that is more
SLICE_BYTES = 64 << 10  # a reply leaves in slices, so that no layer below copies all of it
_SANE_ID = re.compile(rb"[\w.:;|=+/@-]{1,128}")
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_SINGLE_HEADERS = (b"authorization", b"content-length", b"transfer-encoding")

_log = structlog.get_logger()


def new_request_id() -> str:
    return f"req_{secrets.token_hex(12)}"


def overloaded(message: str, code: str) -> ApiError:
    return ApiError(429, f"{message} Retry shortly.", code=code, headers={"Retry-After": "1"})


def unavailable(message: str, code: str) -> ApiError:
    return ApiError(503, message, code=code, headers={"Retry-After": "1"})


class ClientConnection(Protocol):
    crowded: bool  # it is past the cap on connections
    ending: str  # why it ended, once it has

    def claim(self, key_name: str, share: float, *, may_evict: bool) -> None:
        """Counts it as this key's. A crowded one may get the place of a heavier key's."""


class _ClientLeftError(Exception):
    pass


class _Reply:
    """The sending side of one request."""

    def __init__(self, send: Send, call: HttpCall) -> None:
        self._send = send
        self._call = call
        self.closes = True  # the connection cannot be reused while the body is unread
        self.finished = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._call.status = message["status"]
            headers = [
                *message.get("headers", ()),
                (b"x-request-id", self._call.request_id.encode()),
                (b"x-content-type-options", b"nosniff"),
                *self._call.rate_limiter.headers(),
            ]
            if self._call.ignored:
                headers.append((b"x-ignored", ignored_header(self._call.ignored)))
            if self.closes:
                headers.append((b"connection", b"close"))
            message = {**message, "headers": headers}
        elif message["type"] == "http.response.body":
            if len(message.get("body", b"")) > SLICE_BYTES:
                message = await self._send_all_but_the_last_slice(message)
            self.finished = not message.get("more_body")
        await self._send(message)

    async def _send_all_but_the_last_slice(self, message: Message) -> Message:
        body = message["body"]
        *starts, last_start = range(0, len(body), SLICE_BYTES)
        for start in starts:
            piece = body[start : start + SLICE_BYTES]
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        return {**message, "body": body[last_start:]}


class Middleware:
    """Lets a request through to `app` only with a key, a whole body and room to serve it.

    `record` gets every request once it has ended, however it ended.
    """

    def __init__(
        self,
        app: ASGIApp,
        keys: KeyRing,
        policies: Policies,
        config: Config,
        record: Callable[[Scope, HttpCall], None],
    ) -> None:
        self._app = app
        self._keys = keys
        self._policies = policies
        self._limits = config.limits
        self._root_path = config.server.root_path
        self._public = {"/health", "/metrics"} if config.auth.public_metrics else {"/health"}
        self._record = record
        self._posts_by_key: Counter[str] = Counter()
        max_bytes = config.limits.max_body_mib << 20
        self._memory = MemoryLimit(BODIES_HELD * max_bytes, BODIES_RESERVED * max_bytes)
        token_bytes = max(TOKEN_BYTES_HELD, 64 * config.limits.max_waiting_tokens)
        self._token_memory = MemoryLimit(token_bytes, token_bytes // 4)
        self.draining = False
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"")
        call = HttpCall(given_id.decode() if _SANE_ID.fullmatch(given_id) else new_request_id())
        context = {"request_id": call.request_id}
        if trace := _TRACEPARENT.match(headers.get(b"traceparent", b"")):
            context["trace_id"] = trace[1].decode()
        scope["appliance.call"] = call
        # From ASGI 2.4 on, starlette leaves disconnects to the server instead of watching too.
        scope["asgi"] = {"version": "3.0", "spec_version": "2.4"}
        if scope["path"].startswith(self._root_path + "/"):  # a proxy may have cut it already
            scope["path"] = scope["path"].removeprefix(self._root_path)
        reply = _Reply(send, call)
        with structlog.contextvars.bound_contextvars(**context):
            try:
                await self._answer(scope, headers, receive, reply, call)
            finally:
                while call.on_end:
                    call.on_end.pop()()
                call.hold = call.hold_tokens = hold_nothing  # they refer back to the call
                call.status = call.status or CLIENT_LEFT
                self._record(scope, call)

    async def _answer(
        self,
        scope: Scope,
        headers: dict[bytes, bytes],
        receive: Receive,
        reply: _Reply,
        call: HttpCall,
    ) -> None:
        connection: ClientConnection = scope["state"]["connection"]
        try:
            with ExitStack() as held:
                self._admit(scope, headers, call, held)
                body = await self._read_body(headers, receive, reply, call)
                reply.closes = self.draining or connection.crowded
                await self._run(scope, body, receive, reply, call)
            return
        except _ClientLeftError:
            call.error_code = connection.ending
            return
        except ApiError as error:
            failure = error
        except HTTPException as error:  # the router's only one: a known path, another method
            failure = ApiError(
                error.status_code,
                "This route does not take that method.",
                code="method_not_allowed",
                headers=dict(error.headers or {}),
            )
        except Exception:
            _log.exception("request_crashed")
            failure = ApiError(
                500, "The server failed; its log has this request's id.", code="internal_error"
            )
        call.note_failure(failure)
        # A reply that has begun is left unfinished, so that the client sees it break.
        if not call.status:
            await failure.response()(scope, receive, reply)

    def _admit(
        self, scope: Scope, headers: dict[bytes, bytes], call: HttpCall, held: ExitStack
    ) -> None:
        """Everything that can be decided from the request's head."""
        names = [name for name, _ in scope["headers"] if name in _SINGLE_HEADERS]
        if len(set(names)) < len(names) or {b"content-length", b"transfer-encoding"} <= set(names):
            raise ApiError(
                400,
                "Send one Authorization header, and Content-Length or Transfer-Encoding, not both.",
                code="ambiguous_headers",
            )
        method, path = scope["method"], scope["path"]
        connection: ClientConnection = scope["state"]["connection"]
        is_api = path not in ("/health", "/metrics", "/version")
        if method not in ("GET", "HEAD") or path not in self._public:
            call.key_name = self._authenticate(headers.get(b"authorization", b""))
            call.policy = self._policies.of(call.key_name)
            call.rate_limiter = self._policies.rate_limiter(call.key_name)
            connection.claim(call.key_name, call.policy.share, may_evict=False)
            _check_scope(call, path, is_api)
        if not is_api:
            return
        if self.draining:
            raise unavailable("The server is shutting down.", "draining")
        cap = self._limits.max_requests_per_key
        if method == "POST":
            if cap and self._posts_by_key[call.key_name] >= cap:
                raise overloaded(f"This key already has {cap} open requests.", "key_limit")
            call.rate_limiter.check_requests()
        if connection.crowded:  # last, so that a refused request costs no other its connection
            connection.claim(call.key_name, call.policy.share, may_evict=True)
        if connection.crowded:
            raise overloaded("The server has too many connections.", "too_many_connections")
        self.open_requests += 1
        held.callback(self._leave)
        if method == "POST":
            call.rate_limiter.count_request()
            self._posts_by_key[call.key_name] += 1
            held.callback(self._posts_by_key.subtract, [call.key_name])

    def _leave(self) -> None:
        self.open_requests -= 1

    def _authenticate(self, authorization: bytes) -> str:
        scheme, _, secret = authorization.partition(b" ")
        name = self._keys.identify(secret.strip()) if scheme.lower() == b"bearer" else None
        if name is None:
            problem = "The API key is not valid." if secret else "No API key was sent."
            raise ApiError(
                401,
                f"{problem} Send one as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return name

    async def _read_body(
        self, headers: dict[bytes, bytes], receive: Receive, reply: _Reply, call: HttpCall
    ) -> bytes:
        limits = self._limits
        max_bytes = limits.max_body_mib << 20 if call.key_name else 0
        if int(headers.get(b"content-length", 0)) > max_bytes:
            raise _too_large(max_bytes)
        if (encoding := headers.get(b"content-encoding")) and encoding.lower() != b"identity":
            raise ApiError(415, "Send the body uncompressed.", code="unsupported_encoding")
        if b"expect" in headers:  # only now, so that a refused body is never uploaded
            await reply({"type": "http.response.continue"})
        call.hold, call.hold_tokens = self._memory.open(call), self._token_memory.open(call)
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
                        call.hold(len(piece))
                        body += piece
                    if not message["more_body"]:
                        return bytes(body)
        except TimeoutError:
            text = f"The request's body did not arrive within {limits.body_seconds:g} seconds."
            raise ApiError(408, text, code="body_timeout") from None
        finally:
            call.body_bytes = len(body)

    async def _run(
        self, scope: Scope, body: bytes, receive: Receive, reply: _Reply, call: HttpCall
    ) -> None:
        """Runs the app, and cancels it if the client leaves or the request is long overdue."""
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body, "more_body": False})

        async def watch() -> None:
            await receive()  # after the body only a disconnect can come; it also follows a reply
            if not reply.finished and not deadline.expired():
                deadline.reschedule(0)

        # The backend ends a generation at `request_seconds`, with an error that can still be sent.
        seconds = self._limits.request_seconds + self._limits.body_seconds
        watcher = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(call.began + seconds - time.monotonic()) as deadline:
                await self._app(scope, unread.get, reply)
        except TimeoutError:
            if not deadline.expired():
                raise
            if watcher.done():
                raise _ClientLeftError from None
            raise ApiError(408, "The request took too long.", code="request_timeout") from None
        finally:
            watcher.cancel()


def _check_scope(call: HttpCall, path: str, is_api: bool) -> None:
    needed = "metrics" if path == "/metrics" else "generate" if is_api else None
    scopes = call.policy.scopes
    if needed and scopes is not None and needed not in scopes:
        message = f'This key lacks the scope "{needed}". The operator grants it in policy.scopes.'
        raise ApiError(403, message, code="insufficient_scope")


def _too_large(max_bytes: int) -> ApiError:
    limit = f"is over the limit of {max_bytes >> 20} MiB" if max_bytes else "is not expected here"
    return ApiError(413, f"The request's body {limit}.", code="body_too_large")
