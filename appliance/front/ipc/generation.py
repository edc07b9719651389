"""The sequences of one HTTP request, and the outputs that wait for its route to read them."""

import asyncio
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.telemetry.timeline import Timeline
from appliance.front.tenancy.memory import Accumulation
from appliance.wire import Output, Request

MAX_UNREAD_OUTPUTS = 1 << 16


class EngineGeneration:
    """Implements `appliance.front.backend.Generation`.

    `abort` ends the sequences with the given ids, and counts them under the given finish reason.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        call: HttpCall,
        timeline: Timeline,
        seconds: float,
        abort: Callable[[list[int], str], None],
    ) -> None:
        self.call = call
        self.timeline = timeline
        self.charge = call.tenant.rate_limiter.charge(requests)
        self.open_ids: dict[int, int] = {}  # the engine's id of each unfinished sequence, by index
        self._abort = abort
        self._unread: list[Output] = []
        self._unread_count = 0  # counts outputs as they came, before any were joined
        self._unread_scores = Accumulation(call.memory)
        self._failure: ApiError | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        remaining = call.http.began + seconds - time.monotonic()
        self._deadline = self._loop.call_later(remaining, self._time_out, seconds)
        # Even a route that is cancelled before its stream begins leaves nothing running.
        call.on_end.append(self.close)

    async def read(self) -> list[Output]:
        while not self._unread:
            if self._failure is not None:
                raise self._failure
            if not self.open_ids:
                return []
            self._reader = self._loop.create_future()
            await self._reader
        outputs, self._unread, self._unread_count = self._unread, [], 0
        if self._unread_scores.entries:
            self._unread_scores.clear()
        return outputs

    def stop(self, sequence: int) -> None:
        self._unread = [output for output in self._unread if output.sequence != sequence]
        if sequence in self.open_ids:
            self._abort([self.open_ids[sequence]], "stop")
            self.wake()

    def close(self) -> None:
        self._deadline.cancel()
        charge, self.charge = self.charge, None
        is_our_fault = self._failure is not None and self._failure.status >= 500
        if charge is not None:
            if is_our_fault:
                charge.cancel()
            else:
                charge.settle()
        if self.open_ids:
            self._abort(list(self.open_ids.values()), "error" if is_our_fault else "abort")
            self.wake()

    def put(self, index: int, output: Output) -> None:
        """Queues an output until `wake`. One that has only tokens is joined to the one before."""
        unread = self._unread
        is_bare = output.scores is None and output.start is None and output.finish is None
        if is_bare and unread and unread[-1].sequence == index and unread[-1].tokens:
            unread[-1].tokens.extend(output.tokens)
        else:
            unread.append(replace(output, sequence=index, tokens=output.tokens.copy()))
        if not is_bare:
            self._count_scores(output)
        if self.charge is not None:
            self.charge.add_output(len(output.tokens))
        self._unread_count += 1
        if self._unread_count > MAX_UNREAD_OUTPUTS and self._reader is None:
            self.fail(ApiError(408, "The client reads its reply too slowly.", code="slow_reader"))

    def fail(self, failure: ApiError) -> None:
        """Aborts the open sequences. The reader gets the queued outputs, and then the failure."""
        if self.open_ids:
            self._failure = failure
            self.close()

    def _count_scores(self, output: Output) -> None:
        """Log-probabilities that wait for their reader count against the tenant's memory."""
        try:
            for scores in (output.scores, output.start and output.start.prompt_scores):
                if scores:
                    self._unread_scores.add(len(scores) * (1 + len(scores[0].top)))
        except ApiError as error:
            self.fail(error)

    def _time_out(self, seconds: float) -> None:
        message = f"The request did not finish within {seconds:g} seconds."
        self.fail(ApiError(408, message, code="request_timeout"))

    def wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and not reader.done():
            reader.set_result(None)
