"""The errors that clients get, in the shape of OpenAI's."""

import msgspec
from starlette.responses import Response

MAX_MESSAGE_CHARACTERS = 600


class ApiError(Exception):
    """An error for the client. Its message may quote the request, so it is never logged."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str = "invalid_request",
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(code)
        self.status = status
        self.message = _printable(message)
        self.code = code
        self.param = param and _printable(param)
        self.headers = headers or {}

    def body(self) -> dict[str, str | None]:
        """Returns the value of `error`, for a reply or for an event in a stream."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "message": self.message,
            "type": kinds.get(self.status, kind),
            "param": self.param,
            "code": self.code,
        }

    def response(self) -> Response:
        content = msgspec.json.encode({"error": self.body()})
        return Response(content, self.status, self.headers, media_type="application/json")


def overloaded(message: str, code: str) -> ApiError:
    return ApiError(429, f"{message} Retry shortly.", code=code, headers={"Retry-After": "1"})


def unavailable(message: str, code: str, retry_seconds: int = 1) -> ApiError:
    return ApiError(503, message, code=code, headers={"Retry-After": str(retry_seconds)})


def internal_error() -> ApiError:
    return ApiError(500, "The server failed; its log has this request's id.", code="internal_error")


def engine_error(message: str) -> ApiError:
    """The engine failed on a request. OpenAI's SDKs retry a 500 unless this header says not to."""
    return ApiError(500, message, code="engine_error", headers={"x-should-retry": "false"})


def _printable(text: str) -> str:
    if len(text) > MAX_MESSAGE_CHARACTERS:
        text = text[:MAX_MESSAGE_CHARACTERS] + "..."
    return text.encode(errors="replace").decode()
