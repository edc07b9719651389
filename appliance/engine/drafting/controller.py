"""Chooses how much to draft in a step: the amount that should give the most tokens a second."""

from collections import defaultdict
from math import inf
from typing import NamedTuple

from appliance.engine.drafting.step_times import StepTimes

# A batch of up to TRIAL_DECODES sequences drafts at least TRIAL_DEPTH in its first TRIAL_STEPS.
TRIAL_DECODES, TRIAL_DEPTH, TRIAL_STEPS = 4, 3, 12
GAIN_TO_GO_ON = 1.05  # Drafting stops when it should gain less than this over a plain step.


class DraftOption(NamedTuple):
    depth: float  # the drafted tokens for each decoding sequence
    accepted: float  # how many drafted tokens of the whole step should be accepted


class DraftController:
    """Drafted tokens are nearly free while a step is bound by memory, and costly once it is not.

    A depth beyond the deepest that has been timed is estimated pessimistically: each further token
    takes as long as a token of the most efficient step so far. So a large batch that is bound by
    arithmetic never tries drafts. A batch that gains from them also tries the options next to its
    best one from time to time, which keeps their timings fresh.
    """

    def __init__(self, pass_cost: float, gain_to_begin: float) -> None:
        """`pass_cost` is the time of a draft model's pass, as a fraction of a plain step's."""
        self._pass_cost = pass_cost
        self._gain_to_begin = gain_to_begin
        self._token_seconds = inf
        self._times: dict[int, StepTimes] = defaultdict(StepTimes)  # by batch class
        self._is_drafting: dict[int, bool] = {}  # by batch class

    def choose(self, decodes: int, options: list[DraftOption]) -> int:
        """Returns the number of an option, counted from 1 by rising depth, or 0 for no drafts."""
        batch = _batch_class(decodes)
        times = self._times[batch]
        if not options or not times.is_trusted(0):
            return 0
        plain_seconds, gain = times.estimate(0), self._gain_to_begin
        slope = decodes * self._token_seconds + self._pass_cost * plain_seconds
        if self._is_drafting.get(batch):
            gain = min(gain, GAIN_TO_GO_ON)
        rates = [gain * decodes / plain_seconds]
        rates += ((decodes + each.accepted) / times.estimate(each.depth, slope) for each in options)
        best = rates.index(max(rates))
        if decodes <= TRIAL_DECODES and times.drafted_steps < TRIAL_STEPS:
            best = max(best, sum(option.depth <= TRIAL_DEPTH for option in options), 1)
        self._is_drafting[batch] = bool(best)
        for number in (best, best + 1, best - 1) if best else ():
            if 0 < number <= len(options) and not times.is_fresh(options[number - 1].depth):
                return number
        return best

    def observe(self, seconds: float, tokens: int, decodes: int, depth: float | None) -> None:
        """Learns from any step. `depth` is None if it did more than decode and verify drafts."""
        seconds = max(seconds, 1e-9)
        if tokens:
            self._token_seconds = min(self._token_seconds, seconds / tokens)
        if depth is not None:
            self._times[_batch_class(decodes)].observe(seconds, depth)


def _batch_class(decodes: int) -> int:
    """Batch sizes that agree in their three leading bits share their timings."""
    shift = max(decodes.bit_length() - 3, 0)
    return decodes >> shift << shift
