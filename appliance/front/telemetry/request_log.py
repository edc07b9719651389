"""Writes the log line of a request that has ended. It holds no prompt, output, path or secret."""

import structlog
from starlette.types import Scope

from appliance.front.call import HttpCall

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

_log = structlog.get_logger()


def log_request(
    scope: Scope, call: HttpCall, route: str, param: str | None, seconds: float
) -> None:
    """`param` is the field at fault, which the caller has redacted."""
    http, reply, engine = call.http, call.reply, call.engine
    fields: dict[str, object] = {
        "request_id": http.request_id,
        "client_request_id": http.client_request_id,
        "reply_id": reply.id,
        "client": scope["client"] and scope["client"][0],
        "forwarded_for": http.forwarded_for,
        "method": scope["method"] if scope["method"] in _METHODS else "other",
        "route": route,
        "key": call.tenant.name or None,
        "key_id": http.key_id,
        "status": http.status,
        "error": http.error_code,
        "param": param,
        "seconds": seconds,
        "bodies_ahead": call.planning.bodies_ahead or None,
    }
    if engine.prepare_seconds is not None:  # the request has reached the engine
        fields |= {
            "finish_reason": ",".join(sorted(set(reply.finish_reasons))) or None,
            "prompt_tokens": reply.prompt_tokens,
            "cached_tokens": reply.cached_tokens,
            "completion_tokens": reply.completion_tokens,
            "reasoning_tokens": reply.reasoning_tokens,
            "images": reply.images or None,
        }
        fields |= {name: getattr(engine, name) for name in engine.__dataclass_fields__}
    _log.info(
        "request",
        **{
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in fields.items()
            if value is not None
        },
    )
