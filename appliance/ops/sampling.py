"""The definition of sampling, and the tensors that the `sample` operator reads and writes.

A draw for row r at position p chooses `history[r, p + 1]`:

1. If p + 1 is inside the prompt, the token is the one that is there. Go to step 7.
2. Add the row's logit biases.
3. For each token among `history[r, : p + 1]`, divide a positive score by the repetition penalty and
   multiply any other by it. Then for each token that occurs c > 0 times there after the prompt,
   subtract `presence + c * frequency`.
4. Bar the tokens that the draw's mask does not allow, and those whose score is NaN.
5. At temperature 0, take the highest score, and the lowest token among equals. Else let
   `z = (score - highest) / temperature`, and keep only: the `top_k` highest; of those, each token
   for which the strictly higher ones hold less than `top_p` of their mass, and always the highest;
   of those, each with `exp(z) >= min_p`. Equal scores stay or go together.
6. Take the highest `z - log(-log1p(-u))`, where `u = min((h + 0.5) / 2**32, 1 - 2**-24)` and
   `h = mix(mix(token ^ mix(key_low + p)) + mix(key_high ^ p))` in unsigned 32-bit arithmetic, with
   `mix` as in MIX_STEPS. This is an exact draw (Gumbel-max) that depends on no other draw.
7. If the row asks, report the log-softmax of the untouched logits at the token and at the
   `logprobs` likeliest ones, by falling value and then rising token.

The token is -1 if no score is finite. `history` is written after all draws have read it, with 0 in
place of -1.
"""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from appliance.wire import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS

# For each (shift, factor): x ^= x >> shift; x *= factor. This is MurmurHash3's 32-bit finalizer.
MIX_STEPS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))


class Setting(IntEnum):
    """The 32-bit words of one row's settings. The words up to REPETITION are floats."""

    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    PRESENCE = 3
    FREQUENCY = 4
    REPETITION = 5
    TOP_K = 6  # 0 is off
    KEY_LOW = 7  # the key is a hash of the seed and the choice
    KEY_HIGH = 8
    PROMPT_LENGTH = 9
    LOGPROBS = 10  # -1 is off
    BIAS_COUNT = 11
    BIASES = 12  # from here on, pairs of a token and a float; no token repeats
    WORDS = BIASES + 2 * MAX_LOGIT_BIASES


class Result(IntEnum):
    """The 32-bit words of one draw's result. Words that the row does not ask for stay unchanged."""

    TOKEN = 0
    LOGPROB = 1  # a float
    TOP_TOKENS = 2
    TOP_LOGPROBS = TOP_TOKENS + MAX_TOP_LOGPROBS  # floats
    WORDS = TOP_LOGPROBS + MAX_TOP_LOGPROBS


RowSettings = Tensor  # [rows, Setting.WORDS] int32


@dataclass(frozen=True, slots=True)
class Draws:
    rows: Tensor  # [draws]
    positions: Tensor  # [draws]
    mask_rows: Tensor  # [draws]: an index into `masks`, or -1
    masks: Tensor  # [any, ceil(vocabulary / 32)]: bit t % 32 of word t // 32 allows token t
    results: Tensor  # [draws, Result.WORDS] int32
    scratch: Tensor  # [draws, vocabulary] float32, for the implementation
