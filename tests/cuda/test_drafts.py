"""On CUDA, each kind of draft has the right logits, replays graphs and never stalls the host."""

from functools import partial
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from appliance.model.decoder import Decoder
from appliance.model.drafts.head import HeadDecoder
from appliance.runner.devices.discovery import open_cuda
from appliance.wire import Sampling
from tests.cuda.serving import Client
from tests.model.drafts.heads import KNOWN, TOKENS
from tests.model.drafts.rig import (
    KINDS,
    assert_reference_logits,
    assert_rescored,
    draft_logits,
    runner_maker,
    use_coarse_heads,
)
from tests.support.checkpoints import random_tokens, reference_logprobs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_drawn_and_judged_on_the_device(gpu, tmp_path, kind, monkeypatch):
    pair = KINDS[kind](tmp_path)
    dtype, allowed = (torch.bfloat16, 0.2) if kind == "assistant" else (torch.float16, 0.03)
    if kind == "mtp":
        use_coarse_heads(monkeypatch)
    runner = runner_maker(pair, open_cuda("cuda", dtype), dtype)(rows=2, step_tokens=48, draws=16)
    if kind == "mtp":
        expected = torch.stack([pair.logits(TOKENS, known) for known in KNOWN])
        assert_rescored(draft_logits(runner), expected, allowed)
    else:
        assert_reference_logits(pair, runner, allowed)

    runner.draft_model = replace(runner.draft_model, cost=0.01)
    client, stalls = Client.of(runner, speculate=True), gpu and gpu.counts["stalls"]
    eager = AssertionError("it was no replay")
    with (
        mock.patch.object(Decoder, "run_blocks", side_effect=eager),
        mock.patch.object(HeadDecoder, "run_blocks", side_effect=eager),
        mock.patch.object(runner, "forward", wraps=runner.forward) as forward,
    ):
        few = Sampling(seed=3, logit_bias=dict.fromkeys(range(4), 30))
        client.generate([random_tokens(3, seed) for seed in range(2)], 24, few)
    assert client.errors(partial(reference_logprobs, pair.folder)).max() < allowed
    assert 0 < client.stats.accepted_tokens_total < client.stats.drafted_tokens_total
    assert any(step.drafts and step.unsettled for (step,), _ in forward.call_args_list)
    assert not gpu or gpu.counts["stalls"] == stalls, "a step made the host wait for the device"
