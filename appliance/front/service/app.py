"""The ASGI app, which adds /health, /metrics and /version to the API's routes."""

import time
from collections.abc import Callable, Sequence

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from appliance.front.api.decoding.redaction import loggable_param
from appliance.front.call import HttpCall, call_of
from appliance.front.errors import STARTING, ApiError, unavailable
from appliance.front.telemetry.metrics import CONTENT_TYPE, Metrics
from appliance.front.telemetry.request_log import log_request
from appliance.front.tenancy.executor import FairExecutor


class App:
    """`check_health` raises the ApiError that a request would get while the server is unhealthy."""

    def __init__(self, version: str, metrics: Metrics, check_health: Callable[[], None]) -> None:
        self._version = version
        self._metrics = metrics
        self._check_health = check_health
        self._rendering = FairExecutor(1, "metrics")
        self.has_api = False
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._scrape),
            Route("/version", self._tell_version),
        ]
        self._router = Router(routes, redirect_slashes=False, default=self._no_route)
        metrics.requests.add_routes([*self._paths(), "other"])

    def add_api(self, routes: Sequence[BaseRoute]) -> None:
        self._router.routes += routes
        self._metrics.requests.add_routes(self._paths())
        self.has_api = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # makes the router raise its 405, not answer it in plain text
        await self._router(scope, receive, send)

    def record(self, scope: Scope, call: HttpCall) -> None:
        """Counts and logs an ended request. A health probe is logged only if it has an id."""
        seconds = time.monotonic() - call.http.began
        route = self._route_name(scope)
        self._metrics.requests.count_request(route, call, seconds)
        is_probe = route == "/health" and call.http.status in (200, 503)
        if not is_probe or any(name == b"x-request-id" for name, _ in scope["headers"]):
            log_request(scope, call, route, loggable_param(call.http.error_param), seconds)

    def _paths(self) -> list[str]:
        return [route.path_format for route in self._router.routes if isinstance(route, Route)]

    def _route_name(self, scope: Scope) -> str:
        """Returns the route's pattern, because the path is unbounded and may hold anything."""
        for route in self._router.routes:
            if isinstance(route, Route) and route.path_regex.match(scope["path"]):
                return route.path_format
        return "other"

    async def _health(self, _: Request) -> Response:
        self._check_health()
        return JSONResponse({"status": "ok"})

    async def _scrape(self, request: Request) -> Response:
        tenant = call_of(request.scope).tenant
        # A scrape has no key only under `auth.public_metrics`.
        sees_all = not tenant.name or "metrics" in (tenant.policy.scopes or ())
        page = self._metrics.scrape(None if sees_all else tenant.name)
        return Response(
            await self._rendering.run(tenant, page.render), headers={"content-type": CONTENT_TYPE}
        )

    async def _tell_version(self, _: Request) -> Response:
        return JSONResponse({"version": self._version})

    async def _no_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.has_api:
            raise unavailable(*STARTING)
        advice = {
            0: "An OpenAI client's base URL ends in /v1.",
            1: f"This server has {', '.join(self._paths())}.",
            2: "The path has /v1 twice; this client adds it to the base URL itself.",
        }[min(scope["path"].split("/").count("v1"), 2)]
        raise ApiError(404, f"There is no such route. {advice}", code="not_found")
