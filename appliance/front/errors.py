"""The errors that clients get, in the shape of OpenAI's."""

import math

import msgspec
from starlette.responses import Response

MAX_MESSAGE_CHARACTERS = 600
MAX_RETRY_SECONDS = 60  # OpenAI's SDK ignores a longer Retry-After
CLIENT_LEFT = 499  # as in nginx, the status that is logged if the client left before a reply
# Every code that a request can end with is listed under its status, so that its counter can exist
# before the first such error.
_CODES_BY_STATUS = {
    400: "ambiguous_headers context_length_exceeded invalid_image invalid_json invalid_request "
    "invalid_schema malformed_http unknown_parameter unsupported_parameter unsupported_value",
    401: "invalid_api_key",
    403: "insufficient_scope",
    404: "item_not_found model_not_found not_found previous_response_not_found response_not_found",
    405: "method_not_allowed",
    408: "body_timeout head_timeout request_timeout slow_reader",
    413: "body_too_large",
    415: "unsupported_encoding",
    429: "key_limit queue_full rate_limit_exceeded too_many_bodies too_many_connections",
    431: "head_too_large",
    CLIENT_LEFT: "client_left evicted pipelined_too_much server_stopped",
    500: "engine_error internal_error schema_violation",
    503: "draining helper_unavailable restarting starting",
    507: "store_failed",
}
STARTING = ("The model is still loading.", "starting")
DRAINING = ("The server is shutting down.", "draining")
STATUSES = (200, *_CODES_BY_STATUS)
ERROR_CODES = sorted(" ".join(_CODES_BY_STATUS.values()).split())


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


def overloaded(message: str, code: str, retry_seconds: float = 1) -> ApiError:
    return ApiError(
        429, f"{message} Retry shortly.", code=code, headers=_retry_after(retry_seconds)
    )


def unavailable(message: str, code: str, retry_seconds: float = 1) -> ApiError:
    return ApiError(503, message, code=code, headers=_retry_after(retry_seconds))


def internal_error() -> ApiError:
    return ApiError(500, "The server failed; its log has this request's id.", code="internal_error")


def engine_error(message: str) -> ApiError:
    """The engine failed on a request. OpenAI's SDKs retry a 500 unless this header says not to."""
    return ApiError(500, message, code="engine_error", headers={"x-should-retry": "false"})


def _retry_after(seconds: float) -> dict[str, str]:
    return {"Retry-After": str(math.ceil(min(max(seconds, 1), MAX_RETRY_SECONDS)))}


def _printable(text: str) -> str:
    if len(text) > MAX_MESSAGE_CHARACTERS:
        text = text[:MAX_MESSAGE_CHARACTERS] + "..."
    return text.encode(errors="replace").decode()
