"""The reference sampler, which follows the steps in `appliance.ops.sampling` for each draw."""

from typing import TypeVar

import torch
from torch import Tensor

from appliance.ops.sampling import MIX_STEPS, Draws, Result, RowSettings, Setting

_WORD = 0xFFFF_FFFF
_Words = TypeVar("_Words", int, Tensor)


def sample(logits: Tensor, history: Tensor, settings: RowSettings, draws: Draws) -> None:
    places = list(zip(draws.rows.tolist(), draws.positions.tolist(), strict=True))
    tokens = []
    for index, (row, position) in enumerate(places):
        words, mask_row = settings[row], int(draws.mask_rows[index])
        if position + 1 < int(words[Setting.PROMPT_LENGTH]):
            token = int(history[row, position + 1])
        else:
            mask = None if mask_row < 0 else draws.masks[mask_row]
            scores = _adjust(logits[index], history[row, : position + 1], words, mask)
            token = _choose(scores, words, position)
        _report(draws.results[index], logits[index], token, int(words[Setting.LOGPROBS]))
        tokens.append(token)
    for (row, position), token in zip(places, tokens, strict=True):
        history[row, position + 1] = max(token, 0)


def _adjust(logits: Tensor, seen: Tensor, words: Tensor, mask: Tensor | None) -> Tensor:
    """Applies the biases, the penalties and the mask (steps 2 to 4)."""
    floats, scores = words.view(torch.float32), logits.clone()
    biases = slice(Setting.BIASES, Setting.BIASES + 2 * int(words[Setting.BIAS_COUNT]))
    scores[words[biases][0::2]] += floats[biases][1::2]

    repetition = floats[Setting.REPETITION]
    repeated = torch.bincount(seen, minlength=len(scores)) > 0
    penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(repeated, penalized, scores)
    counts = torch.bincount(seen[int(words[Setting.PROMPT_LENGTH]) :], minlength=len(scores))
    penalty = floats[Setting.PRESENCE] + counts * floats[Setting.FREQUENCY]
    scores = torch.where(counts > 0, scores - penalty, scores)

    barred = scores.isnan()
    if mask is not None:
        tokens = torch.arange(len(scores), device=scores.device)
        barred |= (mask[tokens // 32] >> (tokens % 32)) & 1 == 0
    return scores.masked_fill(barred, -torch.inf)


def _choose(scores: Tensor, words: Tensor, position: int) -> int:
    """Filters the scores and draws a token (steps 5 and 6)."""
    if not scores.isfinite().any():
        return -1
    floats, highest = words.view(torch.float32), scores.max()
    if floats[Setting.TEMPERATURE] == 0:
        return int(scores.argmax())
    z = torch.where(scores == highest, 0, (scores - highest) / floats[Setting.TEMPERATURE]).double()

    kept = z.exp() >= floats[Setting.MIN_P]
    top_k, top_p = int(words[Setting.TOP_K]), float(floats[Setting.TOP_P])
    if 0 < top_k < len(scores):
        z = z.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        falling, order = scores.sort(descending=True)
        mass = z[order].exp()
        # Equal scores stay together: the first of them has only higher ones before it, and decides.
        within = int((mass.cumsum(0) - mass < top_p * mass.sum()).sum())
        kept &= scores >= falling[max(within, 1) - 1]

    low, high = (int(words[word]) & _WORD for word in (Setting.KEY_LOW, Setting.KEY_HIGH))
    tokens = torch.arange(len(scores), device=scores.device)
    hashes = _mix((_mix(tokens ^ _mix((low + position) & _WORD)) + _mix(high ^ position)) & _WORD)
    uniform = ((hashes.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return int((z - torch.log(-torch.log1p(-uniform))).masked_fill(~kept, -torch.inf).argmax())


def _mix(x: _Words) -> _Words:
    for shift, factor in MIX_STEPS:
        x = ((x ^ (x >> shift)) * factor) & _WORD  # int64 wraps, which leaves the low word right
    return x


def _report(result: Tensor, logits: Tensor, token: int, alternatives: int) -> None:
    """Writes the token and the logprobs that the row asks for (step 7)."""
    result[Result.TOKEN] = token
    if alternatives < 0:
        return
    floats, logprobs = result.view(torch.float32), logits.log_softmax(0)
    floats[Result.LOGPROB] = logprobs[max(token, 0)]
    likeliest = logits.argsort(descending=True, stable=True)[:alternatives]
    result[Result.TOP_TOKENS :][: len(likeliest)] = likeliest
    floats[Result.TOP_LOGPROBS :][: len(likeliest)] = logprobs[likeliest]
