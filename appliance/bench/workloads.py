"""Describes a timed workload, and runs it on an engine in this process or on a server."""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

from msgspec import Struct

# A server that stays up has cached none of the prompts that the next process sends it.
_PROCESS_SEED = random.getrandbits(64)


class StreamTiming(Struct, frozen=True):
    """The timing of one request, by `time.perf_counter`."""

    sent: float
    arrivals: list[float]  # of each token, or of each chunk of an HTTP stream
    cached_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class Target(Protocol):
    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[StreamTiming]:
        """Sends all prompts at once, and waits until each has exactly `new_tokens` more.

        A prompt holds arbitrary natural numbers, which the target maps into its vocabulary.
        """


class Workload(Struct, frozen=True, kw_only=True):
    """Identical requests that arrive together, each with random tokens of its own."""

    streams: int = 1
    cached_tokens: int = 0  # the conversation so far, which is in the prefix cache
    prompt_tokens: int = 32  # these follow it, and are not cached
    new_tokens: int = 1


class Timing(Struct, frozen=True):
    workload: Workload
    streams: list[StreamTiming]

    @property
    def first_token_seconds(self) -> float:
        """The time until every stream has its first token."""
        return max(stream.arrivals[0] for stream in self.streams) - self._began

    @property
    def prefill_rate(self) -> float:
        """Uncached prompt tokens a second."""
        return self.workload.streams * self.workload.prompt_tokens / self.first_token_seconds

    @property
    def decode_rate(self) -> float:
        """Output tokens a second, in the time during which all streams were decoding."""
        firsts = [stream.arrivals[0] for stream in self.streams]
        lasts = [stream.arrivals[-1] for stream in self.streams]
        start, end = max(firsts), min(lasts)
        if start >= end:  # one stream ended before another began
            start, end = min(firsts), max(lasts)
        tokens = 0.0
        for stream in self.streams:
            share = sum(start < time <= end for time in stream.arrivals[1:]) / len(stream.gaps)
            tokens += share * (self.workload.new_tokens - 1)
        return tokens / (end - start)

    @property
    def output_rate(self) -> float:
        """Output tokens a second over the whole run, prefill included."""
        seconds = max(stream.arrivals[-1] for stream in self.streams) - self._began
        return self.workload.streams * self.workload.new_tokens / seconds

    @property
    def _began(self) -> float:
        return min(stream.sent for stream in self.streams)


def cache_history(target: Target, workload: Workload) -> None:
    """Puts the workload's conversations into the prefix cache. This is quick if they are there."""
    if workload.cached_tokens:
        target.generate(_histories(workload), 1)


def measure(target: Target, workload: Workload, seed: object) -> Timing:
    """Times one run, after `cache_history`. The seed chooses the tokens that are not cached."""
    prompts = [
        history + _random_tokens(workload.prompt_tokens, workload, seed, stream)
        for stream, history in enumerate(_histories(workload))
    ]
    return Timing(workload, target.generate(prompts, workload.new_tokens))


def run(target: Target, workload: Workload, seed: object) -> Timing:
    """Times one run. Every target gets the same prompts for the same seed."""
    cache_history(target, workload)
    return measure(target, workload, seed)


def _histories(workload: Workload) -> list[list[int]]:
    return [_random_tokens(workload.cached_tokens, stream) for stream in range(workload.streams)]


def _random_tokens(count: int, *seed: object) -> list[int]:
    return random.Random(repr((_PROCESS_SEED, count, *seed))).choices(range(1 << 30), k=count)
