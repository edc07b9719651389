"""The table of the API's routes."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from appliance.config import Config
from appliance.front.api.endpoint import GeneratingEndpoint
from appliance.front.api.jobs.executors import Executors, Planner
from appliance.front.api.routes.chat import prepare_chat
from appliance.front.api.routes.completions import prepare_completion
from appliance.front.api.routes.models import Models
from appliance.front.api.routes.responses import Responses
from appliance.front.api.routes.stored import StoredResponses
from appliance.front.api.routes.tokens import detokenize, tokenize
from appliance.front.api.store.response_store import ResponseStore
from appliance.front.backend import Backend
from appliance.front.call import call_of
from appliance.front.helpers.pool import Helpers
from appliance.front.text.model import TextModel

# These are routes of OpenAI's that this server lacks, though they look like a response's id.
_ABSENT_PATHS = ("/v1/responses/compact", "/v1/responses/input_tokens")


class _StoredResponseRoute(Route):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return (Match.NONE, {}) if scope["path"] in _ABSENT_PATHS else super().matches(scope)


def build_routes(
    text: TextModel,
    backend: Backend,
    config: Config,
    store: ResponseStore | None = None,
    helpers: Helpers | None = None,
) -> list[Route]:
    helpers = helpers or Helpers(config.engine.sandbox, images=config.model.images)
    executors = Executors(text, backend, config.model.names, helpers)
    stored = StoredResponses(store or ResponseStore(config.responses))
    responses = Responses(stored)
    models = Models(config.model.names, backend)

    def answering(
        planner: Planner[bytes],
    ) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            reply = await executors.plan(request, planner)
            call_of(request.scope).memory.hold(len(reply))
            return Response(reply, media_type="application/json")

        return endpoint

    return [
        Route(
            "/v1/chat/completions", GeneratingEndpoint(executors, prepare_chat), methods=["POST"]
        ),
        Route(
            "/v1/completions", GeneratingEndpoint(executors, prepare_completion), methods=["POST"]
        ),
        Route(
            "/v1/responses",
            GeneratingEndpoint(executors, responses.prepare, keeps_streamed_output=True),
            methods=["POST"],
        ),
        _StoredResponseRoute("/v1/responses/{id}", stored.route, methods=["GET", "DELETE"]),
        Route("/v1/models", models.every, methods=["GET"]),
        Route("/v1/models/{name:path}", models.one, methods=["GET"]),
        Route("/tokenize", answering(tokenize), methods=["POST"]),
        Route("/detokenize", answering(detokenize), methods=["POST"]),
    ]
