"""Runs workloads on an engine core in this process, with no HTTP in between."""

import itertools
import time
from collections.abc import Sequence

from msgspec.structs import replace

from appliance.bench.workloads import StreamTiming
from appliance.engine.core import EngineCore
from appliance.wire import Output, Request, Sampling, Stats

GREEDY = Sampling(temperature=0)


class EngineTarget:
    def __init__(self, engine: EngineCore, vocab_size: int, sampling: Sampling = GREEDY) -> None:
        self._engine, self._vocab_size, self._sampling = engine, vocab_size, sampling
        self._ids = itertools.count()
        self.stats = Stats()

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[StreamTiming]:
        requests = [
            Request(
                number,
                [token % self._vocab_size for token in prompt],
                new_tokens,
                replace(self._sampling, seed=number),
                stable_length=len(prompt),  # as in a chat, the next turn continues the whole prompt
            )
            for prompt, number in zip(prompts, self._ids, strict=False)
        ]
        sent = time.perf_counter()
        streams = {request.id: StreamTiming(sent, []) for request in requests}
        for request in requests:
            self._engine.receive(request)
        while self._engine.busy:
            outputs, now = self._step(), time.perf_counter()
            for output in outputs:
                stream = streams[output.sequence]
                stream.arrivals.extend([now] * len(output.tokens))
                if output.start:
                    cached_tokens = output.start.cached_tokens
                    streams[output.sequence] = replace(stream, cached_tokens=cached_tokens)
        return list(streams.values())

    def offload_cache(self) -> None:
        """Moves the whole prefix cache to the host tier, as far as there is room."""
        self._engine.offload_cache()
        while self._engine.busy:
            self._step()

    def _step(self) -> list[Output]:
        report = self._engine.step()
        self.stats = report.stats
        for output in report.outputs:
            if output.error:
                raise ChildProcessError(f"the engine failed a request: {output.error}")
        return report.outputs
