"""Estimates how long a decode step takes with drafts of a given depth, from measured steps.

A step's depth is its number of drafted tokens for each decoding sequence. It can be a fraction,
since n-gram drafts differ in length between the sequences.
"""

from dataclasses import dataclass
from math import log2

LEARNING_RATE = 0.15
TRUSTED_STEPS = 2  # The first step of a new shape may include the capture of its graph.
FRESH_STEPS = 48  # how long a timing counts as recent
STALE_STEPS = 1024  # how long a timing is kept without a new measurement
SUDDEN_SPEEDUP = 1.5  # A step this much faster than its timing shows that the load has changed.


@dataclass(slots=True)
class _Timing:
    depth: float
    seconds: float
    last_step: int
    steps: int = 1


class StepTimes:
    """The timings of the steps of one batch size."""

    def __init__(self) -> None:
        self._steps = 0
        self._timings: dict[float, _Timing] = {}  # by rounded depth

    @property
    def drafted_steps(self) -> int:
        return sum(timing.steps for depth, timing in self._timings.items() if depth)

    def is_trusted(self, depth: float) -> bool:
        timing = self._timings.get(_rounded(depth))
        return timing is not None and timing.steps >= TRUSTED_STEPS

    def is_fresh(self, depth: float) -> bool:
        if not self.is_trusted(depth):
            return False
        return self._steps - self._timings[_rounded(depth)].last_step < FRESH_STEPS

    def estimate(self, depth: float, slope: float = 0) -> float:
        """Interpolates between the timings. Past the deepest, a unit of depth adds `slope`."""
        below, above = self._timings[0], None
        for timing in self._timings.values():
            if timing.steps < TRUSTED_STEPS:
                continue
            if below.depth < timing.depth <= depth:
                below = timing
            elif timing.depth > depth and (above is None or timing.depth < above.depth):
                above = timing
        if above:
            slope = (above.seconds - below.seconds) / (above.depth - below.depth)
        return below.seconds + (depth - below.depth) * slope

    def observe(self, seconds: float, depth: float) -> None:
        self._steps += 1
        timings, key = self._timings, _rounded(depth)
        if timing := timings.get(key):
            if timing.steps >= TRUSTED_STEPS and SUDDEN_SPEEDUP * seconds < timing.seconds:
                timings = {key: timing}  # The others were taken at longer contexts, for example.
            # Noise only ever adds time, so a fast step is trusted at once and a slow one little.
            timing.seconds += (min(seconds, 2 * timing.seconds) - timing.seconds) * LEARNING_RATE
            timing.seconds = min(timing.seconds, seconds * 1.05)
            timing.depth += (depth - timing.depth) * LEARNING_RATE
            timing.steps, timing.last_step = timing.steps + 1, self._steps
        else:
            timings[key] = _Timing(depth, seconds, self._steps)
        oldest = self._steps - STALE_STEPS
        self._timings = {key: each for key, each in timings.items() if each.last_step >= oldest}


def _rounded(depth: float) -> float:
    """Rounds to a whole number, or below 1 to a power of two."""
    return 2.0 ** round(log2(depth)) if 0 < depth < 1 else round(depth)
