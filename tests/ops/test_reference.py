"""The reference sampler follows its definition, and the operators' test harness finds faults.

The other reference operators are held against transformers in tests/model.
"""

import math
from collections import Counter

import pytest
import torch

from appliance.ops.reference import ReferenceOps
from appliance.ops.sampling import Draws, Result, Setting
from tests.ops.cases import check

FLOATS = {"temperature": 1, "top_p": 1, "min_p": 0, "presence": 0, "frequency": 0, "repetition": 1}
WORDS = {"top_k": 0, "key_low": 0, "key_high": 0, "prompt_length": 1, "logprobs": -1}


def draw(logits, *, count=1, history=(0,), position=None, mask=None, biases=(), **changes):
    """Draws for `count` rows that differ only in their key. Returns results and histories."""
    settings = torch.zeros(count, Setting.WORDS, dtype=torch.int32)
    floats = settings.view(torch.float32)
    for name, value in (FLOATS | WORDS | changes).items():
        (floats if name in FLOATS else settings)[:, Setting[name.upper()]] = value
    settings[:, Setting.KEY_LOW] += torch.arange(count, dtype=torch.int32)
    settings[:, Setting.BIAS_COUNT] = len(biases)
    for index, (token, bias) in enumerate(biases):
        settings[:, Setting.BIASES + 2 * index] = token
        floats[:, Setting.BIASES + 2 * index + 1] = bias
    draws = Draws(
        rows=torch.arange(count, dtype=torch.int32),
        positions=torch.full((count,), len(history) - 1 if position is None else position).int(),
        mask_rows=torch.full((count,), -1 if mask is None else 0).int(),
        masks=torch.tensor([[mask or 0]], dtype=torch.int32),
        results=torch.full((count, Result.WORDS), 7, dtype=torch.int32),
        scratch=torch.empty(count, len(logits)),
    )
    tokens = torch.tensor([[*history, 9]] * count, dtype=torch.int32)
    ReferenceOps().sample(torch.tensor([logits] * count).float(), tokens, settings, draws)
    return draws.results, tokens


def drawn(logits, **options):
    return draw(logits, **options)[0][:, Result.TOKEN].tolist()


def logs(*probabilities):
    return [math.log(probability) for probability in probabilities]


def test_the_noise_is_the_defined_hash():
    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    def winner(low, high, position):  # with equal logits, the lowest hash
        return min(
            range(500),
            key=lambda t: mix(
                (mix(t ^ mix((low + position) % 2**32)) + mix(high ^ position)) % 2**32
            ),
        )

    got = drawn([0] * 500, count=5, history=(0, 0, 0), key_low=-3, key_high=-77)
    assert got == [winner(2**32 - 3 + row, 2**32 - 77, 2) for row in range(5)]


def test_draws_follow_the_tempered_distribution():
    counts = Counter(drawn(logs(16, 9, 4, 1), count=2000, temperature=2))
    expected = [800, 600, 400, 200]
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected))
    assert chi_square < 16.3  # the 99.9th percentile for three degrees of freedom


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, {0, 1, 2, 3}),
        ({"temperature": 0}, {1}),
        ({"top_k": 1}, {1}),
        ({"top_k": 2}, {0, 1, 3}),  # equals stay together
        ({"top_p": 0}, {1}),
        ({"top_p": 0.39}, {1}),
        ({"top_p": 0.41}, {0, 1, 3}),
        ({"top_p": 0.91}, {0, 1, 2, 3}),
        ({"top_k": 3, "top_p": 0.43}, {1}),  # of the mass that top_k leaves
        ({"min_p": 0.3}, {0, 1, 3}),
        ({"min_p": 0.3, "temperature": 2}, {0, 1, 2, 3}),
        ({"mask": 0b1101, "top_k": 1}, {0, 3}),
        ({"mask": 0b1101, "temperature": 0}, {0}),
        ({"mask": 0}, {-1}),
        ({"biases": [(2, 100), (1, 100), (0, -1)]}, {1, 2}),
    ],
    ids=str,
)
def test_which_tokens_are_kept(options, kept):
    assert set(drawn(logs(0.25, 0.4, 0.1, 0.25), count=100, **options)) == kept


@pytest.mark.parametrize(
    ("logits", "options", "token"),
    [
        ([3, 0, 2], {"repetition": 2}, 2),  # the prompt counts
        ([-9, -1, -1.5], {"repetition": 2}, 2),
        ([3, 0, 2], {"presence": 2, "frequency": 2}, 0),  # here it does not
        ([0, 3, 2], {"presence": 0.9}, 1),
        ([0, 3, 2], {"frequency": 0.6}, 2),
        ([0, 3, 2], {"repetition": 2, "biases": [(1, 0.8)]}, 2),  # the bias comes first
        ([math.nan, -5, -math.inf], {}, 1),
    ],
)
def test_penalties(logits, options, token):
    assert drawn(logits, history=(0, 1, 1), temperature=0, **options) == [token]


def test_no_finite_score_gives_no_token():
    results, history = draw([math.nan, -math.inf])
    assert (results[0].tolist(), history.tolist()) == ([-1] + [7] * (Result.WORDS - 1), [[0, 0]])


def test_a_prompt_token_is_scored_from_the_untouched_logits():
    options = {"position": 0, "prompt_length": 2, "logprobs": 3, "temperature": 0.1, "mask": 1}
    (result,), history = draw(logs(0.25, 0.4, 0.1, 0.25), history=(0, 2), **options)
    assert (result[Result.TOKEN], history.tolist()) == (2, [[0, 2, 9]])
    assert result[Result.TOP_TOKENS :][:4].tolist() == [1, 0, 3, 7]
    reported = result.view(torch.float32)[
        [Result.LOGPROB, *range(Result.TOP_LOGPROBS, Result.WORDS)]
    ]
    assert reported[:4].tolist() == pytest.approx(logs(0.1, 0.4, 0.25, 0.25))


class ReadsStaleBlocks(ReferenceOps):
    def attend(self, out, qkv, layer, cache, batch):
        super().attend(out, qkv, layer, cache, batch)
        out += 0 * cache.blocks[0].view(torch.float16)[0]


class WritesPastItsRows(ReferenceOps):
    def take(self, out, x, index):
        out.as_strided((len(out), out.shape[1] + 1), out.stride()).zero_()
        super().take(out, x, index)


class SkipsPadding(ReferenceOps):
    def recur(self, out, x, gates, layer, cache, batch, scratch):
        super().recur(out[: batch.offsets[-1]], x, gates, layer, cache, batch, scratch)


@pytest.mark.parametrize(
    ("faulty", "name"),
    [
        (ReadsStaleBlocks, "attention-decode-64-window"),
        (WritesPastItsRows, "take"),
        (SkipsPadding, "delta_net-decode"),
    ],
)
def test_the_harness_sees_a_planted_fault(faulty, name):
    check(ReferenceOps(), name, 0)
    with pytest.raises(AssertionError):
        check(faulty(), name, 0)
