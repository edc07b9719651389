"""Builds the real runner for a model and its draft, and reads the draft's logits from it."""

from functools import partial
from itertools import count
from unittest import mock

import torch

from appliance.engine.step import UNDRAWN, NewSequence, Step
from appliance.model.drafts.build import build_decoders, load_draft
from appliance.model.loader.weights import load_weights
from appliance.runner.model_runner import ModelRunner
from appliance.spec.drafts.models import check_checkpoints, load_models
from appliance.spec.kv_cache import blocks_for
from appliance.wire import Sampling
from tests.engine.rig import tight_capacity
from tests.model.drafts.heads import (
    DEPTH,
    KNOWN,
    TOKENS,
    save_assistant,
    save_eagle3,
    save_mtp,
    save_smaller,
)

CONTEXT = 256
KINDS = {
    "smaller": save_smaller,
    "mtp": save_mtp,
    "assistant": save_assistant,
    "eagle3": save_eagle3,
}


def runner_maker(pair, device, dtype, cache="auto"):
    """Returns a function that makes a runner with empty caches."""
    folders = pair.folder, pair.draft_folder
    models = load_models(*folders, "draft" if pair.draft_folder else "mtp", cache)
    check_checkpoints(*folders, models)
    loading = device.ops, dtype, "none"
    weights = load_weights(pair.folder, models.target, *loading)
    draft = load_draft(
        pair.draft_folder or pair.folder, models, *loading, target_folder=pair.folder
    )

    def make(*, spare=100, states=8, host=0, rows=4, step_tokens=128, draws=32, **options):
        limits = models.target.vocab_size, CONTEXT, rows, step_tokens, draws, True
        capacity = tight_capacity(models.target.cache_kinds(), spare, states, host, *limits)
        decoder, drafter = build_decoders(models.target, weights, draft, device.ops, capacity)
        return ModelRunner(device, decoder, capacity, drafter, **options)

    return make


def draft_logits(runner):
    """Returns the drafts' logits for each of KNOWN. TOKENS is the prompt, so no draw leaves it."""
    step = partial(Step, rows=[1])
    # The kinds share the pages, so each block gets an extent of the largest size to itself.
    layout, extents = runner.capacity.layout, count(1)
    tables = [
        (number, 1, entry, next(extents) * max(layout.block_pages) // layout.block_pages[number])
        for number, kind in enumerate(layout.kinds)
        for entry in range(blocks_for(len(TOKENS)) if kind.per_token else 1)
    ]
    join, first = NewSequence(1, TOKENS, len(TOKENS), Sampling(0), 0, None), KNOWN[0] - 1
    drafting = partial(
        step, counts=[DEPTH + 1], logit_rows=[DEPTH + 1], drafts={1: [UNDRAWN] * DEPTH}
    )
    steps = [
        step(starts=[0], counts=[20], logit_rows=[0], new_sequences=[join], tables=tables),
        step(starts=[20], counts=[first - 20], logit_rows=[1]),
        drafting(starts=[first], catch_up=[(1, 0, first - 1)] * runner.draft_model.lags),
        drafting(starts=[first], unsettled=[1]),
    ]
    found, sampler = [], runner._sampler
    draw = sampler.draw

    def noting(rows):
        found.append(sampler._logits[0].cpu().clone())
        draw(rows)

    with mock.patch.object(sampler, "draw", noting):
        for each in steps:
            runner.forward(each)
            runner.sample({})
            result = runner.collect()
    assert result.drafts == {1: TOKENS[KNOWN[1] :][:DEPTH]}
    return torch.stack(found).view(len(KNOWN), DEPTH, -1)


def assert_reference_logits(pair, runner, allowed):
    for known, found in zip(KNOWN, draft_logits(runner), strict=True):
        expected = pair.logits(TOKENS, known)
        assert expected[expected.isfinite()].std() > 0.3
        torch.testing.assert_close(found[:, pair.columns], expected, atol=allowed, rtol=0)


def use_coarse_heads(monkeypatch):
    """Gives the tests' tiny vocabularies an int4 copy of the head, as a real one gets."""
    monkeypatch.setattr("appliance.spec.drafts.models.MIN_COARSE_OUTPUTS", 32)


def assert_rescored(found, exact, allowed):
    """Checks that each row's highest logit is exact, and that the others are only close."""
    errors = (found - exact).nan_to_num(0).abs()
    assert errors.gather(-1, exact.argmax(-1, keepdim=True)).max() < allowed
    assert 2 * allowed < errors.max() < 1
