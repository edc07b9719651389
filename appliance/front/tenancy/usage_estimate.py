"""Predicts the tokens that a key's next request will use, from what its last ones used."""

import math

from appliance.wire import Request

NEWEST_WEIGHT = 0.25  # of the newest request in each moving average
# Until one of a key's requests has ended, a sequence is expected to generate a hundredth of the
# key's limit for a minute, but no more than this.
FIRST_OUTPUT_TOKENS = 256


class UsageEstimate:
    """An output limit says little: most clients set none, or one far above any of their replies."""

    def __init__(self) -> None:
        self.tokens_a_request = 0.0  # uncached prompt tokens and output tokens
        self.cached_ratio = 0.0
        self._output_a_sequence: float | None = None

    def output_tokens(self, request: Request, tokens_per_minute: int) -> int:
        """Returns the output that is expected of all the request's choices together."""
        typical = self._output_a_sequence
        if not request.stop_tokens and request.grammar is None:  # as under `ignore_eos`
            typical = request.max_tokens
        elif typical is None:
            typical = min(FIRST_OUTPUT_TOKENS, tokens_per_minute / 100)
        expected = min(request.max_tokens, max(request.min_tokens, math.ceil(typical)))
        return request.choices * expected

    def observe(self, prompt: int, cached: int, output: int, sequences: int) -> None:
        """Learns from the token counts of a request that has ended."""
        self.tokens_a_request = _average(self.tokens_a_request, prompt - cached + output)
        self.cached_ratio = _average(self.cached_ratio, cached / prompt)
        self._output_a_sequence = _average(self._output_a_sequence, output / sequences)


def _average(average: float | None, newest: float) -> float:
    return newest if average is None else average + NEWEST_WEIGHT * (newest - average)
