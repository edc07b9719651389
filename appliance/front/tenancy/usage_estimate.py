"""Predicts the tokens that a tenant's next request will use, from what its last ones used."""

import math

from appliance.wire import Request

NEWEST_WEIGHT = 0.25  # the weight of the newest request in each moving average
# Until one of a tenant's requests has ended, a sequence is expected to generate a hundredth of the
# tenant's limit for a minute, but no more than this.
FIRST_OUTPUT_TOKENS = 256


class UsageEstimate:
    """The output limit predicts little, since most clients set none or a very high one."""

    def __init__(self) -> None:
        self.tokens_per_request = 0.0  # uncached prompt tokens and output tokens
        self.cached_ratio = 0.0
        self._output_per_sequence: float | None = None

    def output_tokens(self, request: Request, tokens_per_minute: int) -> int:
        """Returns the output that is expected of all the request's choices together."""
        typical = self._output_per_sequence
        if not request.stop_tokens and request.grammar is None:  # as under `ignore_eos`
            typical = request.max_tokens
        elif typical is None:
            typical = min(FIRST_OUTPUT_TOKENS, tokens_per_minute / 100)
        expected = min(request.max_tokens, max(request.min_tokens, math.ceil(typical)))
        return request.choices * expected

    def observe(self, prompt: int, cached: int, output: int, sequences: int) -> None:
        """Learns from the token counts of a request that has ended."""
        self.tokens_per_request = _average(self.tokens_per_request, prompt - cached + output)
        self.cached_ratio = _average(self.cached_ratio, cached / prompt)
        self._output_per_sequence = _average(self._output_per_sequence, output / sequences)


def _average(average: float | None, newest: float) -> float:
    return newest if average is None else average + NEWEST_WEIGHT * (newest - average)
