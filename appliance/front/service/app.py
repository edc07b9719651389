"""The ASGI app: the API's routes, /health, /metrics and /version, and each request's log line."""

import time
from collections.abc import Callable, Sequence

import structlog
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from appliance.front.api.decoding.redaction import loggable_param
from appliance.front.call import HttpCall, call_of
from appliance.front.errors import ApiError, unavailable
from appliance.front.telemetry.metrics import CONTENT_TYPE, Metrics

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

_log = structlog.get_logger()


class App:
    """`check_health` raises the ApiError that a request would get."""

    def __init__(self, version: str, metrics: Metrics, check_health: Callable[[], None]) -> None:
        self._version = version
        self._metrics = metrics
        self._check_health = check_health
        self.has_api = False
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            Route("/version", self._tell_version),
        ]
        self._router = Router(routes, redirect_slashes=False, default=self._no_route)

    def add_api(self, routes: Sequence[BaseRoute]) -> None:
        self._router.routes += routes
        self.has_api = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # makes the router raise its 405, not answer it in plain text
        await self._router(scope, receive, send)

    def record(self, scope: Scope, call: HttpCall) -> None:
        """Counts and logs a request. Of what the client sent, only its ids get this far."""
        seconds = time.monotonic() - call.http.began
        route = self._route_name(scope)
        self._metrics.count_request(route, call, seconds)
        is_probe = route == "/health" and call.http.status in (200, 503)
        if is_probe and all(name != b"x-request-id" for name, _ in scope["headers"]):
            return
        fields = {
            "request_id": call.http.request_id,
            "client": scope["client"] and scope["client"][0],
            "method": scope["method"] if scope["method"] in _METHODS else "other",
            "route": route,
            "key": call.tenant.name or None,
            "status": call.http.status,
            "error": call.http.error_code,
            "param": loggable_param(call.http.error_param),
            "seconds": round(seconds, 4),
            "bodies_ahead": call.planning.bodies_ahead or None,
        }
        if call.reply.prompt_tokens or call.engine.first_token_seconds is not None:
            fields |= {
                "prompt_tokens": call.reply.prompt_tokens,
                "cached_tokens": call.reply.cached_tokens,
                "completion_tokens": call.reply.completion_tokens,
                "queue_seconds": _rounded(call.engine.queue_seconds),
                "first_token_seconds": _rounded(call.engine.first_token_seconds),
                "first_token_steps": call.engine.first_token_steps,
            }
        _log.info("request", **{name: value for name, value in fields.items() if value is not None})

    def _route_name(self, scope: Scope) -> str:
        """The route's pattern, never the path: that is unbounded, and may hold anything."""
        for route in self._router.routes:
            if isinstance(route, Route) and route.path_regex.match(scope["path"]):
                return route.path_format
        return "other"

    async def _health(self, _: Request) -> Response:
        self._check_health()
        return JSONResponse({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        call = call_of(request.scope)
        # A scrape has no key only under `auth.public_metrics`.
        sees_all_keys = not call.tenant.name or "metrics" in (call.tenant.policy.scopes or ())
        page = self._metrics.render(None if sees_all_keys else call.tenant.name)
        return Response(page, headers={"content-type": CONTENT_TYPE})

    async def _tell_version(self, _: Request) -> Response:
        return JSONResponse({"version": self._version})

    async def _no_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.has_api:
            raise unavailable("The model is still loading.", "starting")
        raise ApiError(404, f"There is no such route. {self._advice(scope)}", code="not_found")

    def _advice(self, scope: Scope) -> str:
        parts = scope["path"].split("/")
        if "v1" not in parts:
            return "An OpenAI client's base URL ends in /v1."
        if parts.count("v1") > 1:
            return "The path has /v1 twice; this client adds it to the base URL itself."
        paths = [route.path_format for route in self._router.routes if isinstance(route, Route)]
        return f"This server has {', '.join(paths)}."


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 4)
