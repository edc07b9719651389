"""The table of the API's routes."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from appliance.config import Config
from appliance.front.api.endpoint import GeneratingEndpoint
from appliance.front.api.jobs.executors import Executors, Planner
from appliance.front.api.routes.chat import prepare_chat
from appliance.front.api.routes.completions import prepare_completion
from appliance.front.api.routes.models import ModelList
from appliance.front.api.routes.responses import prepare_response
from appliance.front.api.routes.stored import StoredResponses
from appliance.front.api.routes.tokens import detokenize, tokenize
from appliance.front.api.store.response_store import ResponseStore
from appliance.front.backend import Backend
from appliance.front.call import call_of
from appliance.front.helpers.pool import Helpers
from appliance.front.text.model import TextModel

# These OpenAI routes do not exist here, and must not be taken for the id of a response.
_ABSENT_PATHS = ("/v1/responses/compact", "/v1/responses/input_tokens")


class _StoredResponseRoute(Route):
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return (Match.NONE, {}) if scope["path"] in _ABSENT_PATHS else super().matches(scope)


def build_routes(
    text: TextModel, backend: Backend, config: Config, store: ResponseStore, helpers: Helpers
) -> list[Route]:
    executors = Executors(text, backend, config.model.names, helpers)
    stored, models = StoredResponses(store), ModelList(config.model.names, backend)
    generating = partial(GeneratingEndpoint, executors)

    def answering(planner: Planner[bytes]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            reply = await executors.plan(request, planner)
            call_of(request.scope).memory.hold(len(reply))
            return Response(reply, media_type="application/json")

        return endpoint

    responses = generating(partial(prepare_response, stored), keeps_streamed_output=True)
    return [
        Route("/v1/chat/completions", generating(prepare_chat), methods=["POST"]),
        Route("/v1/completions", generating(prepare_completion), methods=["POST"]),
        Route("/v1/responses", responses, methods=["POST"]),
        _StoredResponseRoute("/v1/responses/{id}", stored.route, methods=["GET", "DELETE"]),
        Route("/v1/models", models.every, methods=["GET"]),
        Route("/v1/models/{name:path}", models.one, methods=["GET"]),
        Route("/tokenize", answering(tokenize), methods=["POST"]),
        Route("/detokenize", answering(detokenize), methods=["POST"]),
    ]
