"""The interface through which the API's routes use the engine."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from appliance.front.call import HttpCall
from appliance.wire import Output, Ready, Request

# Returns the pixels of the tile that has this index in `Request.images`, or raises ApiError.
PixelSource = Callable[[int], Awaitable[bytes]]


class Generation(Protocol):
    """The sequences of one HTTP request. An output's `sequence` is its index among them."""

    async def read(self) -> list[Output]:
        """Waits for outputs and returns all that have come, or none once every sequence has ended.

        Raises ApiError if the engine fails, the server stops or the request's deadline passes.
        """

    def stop(self, sequence: int) -> None:
        """Ends one sequence, as at a stop string. No more of its outputs are returned."""

    def close(self) -> None:
        """Aborts the sequences that still run. It is synchronous, to work in a cancelled task."""


class Backend(Protocol):
    def ready(self) -> Ready:
        """Returns the running engine's limits. Raises a 503 ApiError if no engine is ready."""

    def check_room(self, call: HttpCall) -> None:
        """Raises the 429 that `submit` would raise, if that is known before tokenizing."""

    def submit(
        self, requests: Sequence[Request], call: HttpCall, pixels: PixelSource | None = None
    ) -> Generation:
        """Gives the requests their ids and admits them all, or raises a 429 or 503 ApiError."""
