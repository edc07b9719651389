"""GET /v1/models and /v1/models/{name}"""

import time
from collections.abc import Sequence
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from appliance.front.api.jobs.context import unknown_model
from appliance.front.backend import Backend
from appliance.front.errors import ApiError


class ModelList:
    """Lists each of the model's names as a model of its own."""

    def __init__(self, names: Sequence[str], backend: Backend) -> None:
        self._names = names
        self._backend = backend
        self._created = int(time.time())
        self._max_context: int | None = None  # This is unknown until the first engine is ready.

    async def every(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(name) for name in self._names]})

    async def one(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in self._names:
            raise unknown_model(name, self._names)
        return JSONResponse(self._card(name))

    def _card(self, name: str) -> dict[str, object]:
        with suppress(ApiError):
            self._max_context = self._backend.ready().max_context
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "appliance",
            "max_model_len": self._max_context,
        }
