"""What the routes need from the server around them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from starlette.types import Scope

from appliance.config import Policy
from appliance.front.errors import ApiError
from appliance.front.tenancy.ratelimit import RateLimiter
from appliance.wire import Output, Ready, Request


def hold_nothing(size_bytes: int) -> None:
    """The `hold` of a call that counts against no limit."""


@dataclass(slots=True, eq=False)
class HttpCall:
    """One HTTP request, from the middleware to its log line. It never holds content."""

    request_id: str
    key_name: str = ""
    policy: Policy = field(default_factory=Policy)
    rate_limiter: RateLimiter = field(default_factory=RateLimiter)
    # Counts memory that the request makes the front hold, until it ends or a negative size gives
    # that back. Any thread may call it. It raises a 429 ApiError if the key has no room.
    hold: Callable[[int], None] = hold_nothing
    hold_tokens: Callable[[int], None] = hold_nothing  # the same for prompts and output, in bytes
    # What leniency has dropped, by its path in the body. Clients choose these names: they go into
    # the reply's X-Ignored header, and never into a log or a label.
    ignored: list[str] = field(default_factory=list)
    # The route fills these in, also when it ends early.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    error_code: str | None = None  # of an error sent inside a stream, after the 200
    error_param: str | None = None  # may be a client's text: see `loggable_param`
    bodies_ahead: int = 0  # that were planned while this one waited for a thread
    planning_seconds: float = 0  # of processor time, before the engine gets the request
    # The middleware and the backend fill these in.
    began: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    status: int = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    first_token_steps: int | None = None  # of the engine
    on_end: list[Callable[[], None]] = field(default_factory=list)  # the middleware calls these

    def note_failure(self, error: ApiError) -> None:
        """Records the error that ends the request, and lets go of what was being worked on.

        A traceback keeps the variables of its frames, bodies and histories among them, in a cycle
        that only a full garbage collection would free.
        """
        self.error_code, self.error_param = error.code, error.param
        error.__traceback__ = error.__context__ = None


def call_of(scope: Scope) -> HttpCall:
    call: HttpCall = scope["appliance.call"]
    return call


class Generation(Protocol):
    """The sequences of one HTTP request. An output's `sequence` counts from 0 among them."""

    async def read(self) -> list[Output]:
        """Waits for outputs and returns all that have come; none once every sequence has ended.

        Raises ApiError if the engine fails, the server stops or the request's deadline passes.
        """

    def stop(self, sequence: int) -> None:
        """Ends one sequence. No more of its outputs are returned."""

    def close(self) -> None:
        """Ends all that still run. Synchronous, so that it works in a cancelled task."""


class Backend(Protocol):
    def ready(self) -> Ready:
        """The running engine's limits. Raises a 503 ApiError if it would not serve."""

    def check_room(self, call: HttpCall) -> None:
        """Raises the 429 that `submit` would, where that is known before any costly work."""

    def submit(self, requests: Sequence[Request], call: HttpCall) -> Generation:
        """Admits all of the requests or raises ApiError (429, 503). It assigns their ids."""
