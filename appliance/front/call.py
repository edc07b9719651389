"""The state of one HTTP request, in parts that each have one writer.

No part holds a prompt or an output. The log line and the metrics are made from these parts.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.types import Scope

from appliance.front.errors import ApiError
from appliance.front.tenancy.memory import RequestMemory
from appliance.front.tenancy.tenant import Tenant


@dataclass(slots=True)
class HttpRecord:
    """The middleware records the request and its outcome here."""

    request_id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    client_request_id: str | None = None
    forwarded_for: str | None = None
    key_id: str | None = None  # tells the secrets of one tenant apart
    began: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    status: int = 0  # stays 0 until the reply has begun
    error_code: str | None = None  # also set for an error inside a stream whose status was 200
    error_param: str | None = None  # may be a client's text, so `loggable_param` must redact it

    def note_failure(self, error: ApiError) -> None:
        """Records the error that ends the request, and drops its traceback.

        A traceback keeps the variables of its frames, bodies and histories among them, in a cycle
        that only a full garbage collection would free.
        """
        self.error_code, self.error_param = error.code, error.param
        error.__traceback__ = error.__context__ = None


@dataclass(slots=True)
class PlanningRecord:
    """The API writes this record while it turns the body into requests for the engine."""

    # The paths of the fields that leniency dropped. Clients choose these names, so they go into
    # the X-Ignored header, and never into a log or a label.
    ignored: list[str] = field(default_factory=list)
    bodies_ahead: int = 0  # other bodies that were planned while this one waited for a thread
    seconds: float = 0  # processor time


@dataclass(slots=True)
class ReplyRecord:
    """The API keeps this record of the reply up to date, since a reply can end early."""

    id: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    images: int = 0
    finish_reasons: list[str] = field(default_factory=list)  # one for each choice that has ended


@dataclass(slots=True)
class EngineRecord:
    """The request's `Timeline` records its times here. Each is a field of the log line."""

    prepare_seconds: float | None = None  # from its arrival until it was sent to the engine
    sequences_ahead: int = 0  # the length of the engine's queue at that moment
    transit_seconds: float | None = None  # the engine reads its socket only between steps
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    host_tokens: int = 0
    host_wait_seconds: float = 0  # a part of `prefill_seconds`
    first_token_seconds: float | None = None
    first_token_steps: int | None = None
    decode_seconds: float | None = None
    longest_gap_seconds: float | None = None
    preemptions: int = 0
    # These describe all the steps that ran while the engine had the request.
    steps: int = 0
    batch_sequences: float | None = None  # the mean for a step
    batch_prefill_tokens: int = 0


@dataclass(slots=True, eq=False)
class HttpCall:
    """One HTTP request, from the middleware to its log line."""

    tenant: Tenant = field(default_factory=Tenant)
    memory: RequestMemory = field(default_factory=RequestMemory)
    http: HttpRecord = field(default_factory=HttpRecord)
    planning: PlanningRecord = field(default_factory=PlanningRecord)
    reply: ReplyRecord = field(default_factory=ReplyRecord)
    engine: EngineRecord = field(default_factory=EngineRecord)
    # The middleware calls these in reverse order when the request ends, however it ends.
    on_end: list[Callable[[], None]] = field(default_factory=list)


def call_of(scope: Scope) -> HttpCall:
    call: HttpCall = scope["appliance.call"]
    return call
