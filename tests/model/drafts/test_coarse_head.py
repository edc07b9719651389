"""A draft with an int4 copy of its output head still drafts the tokens of the head itself."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from appliance.model.drafts.build import load_draft
from appliance.model.drafts.coarse_head import round_coarsely
from appliance.ops.cpu import CpuOps
from appliance.ops.reference import dequantize
from appliance.runner.devices.cpu import CpuDevice
from appliance.spec.drafts.models import load_models
from tests.model.drafts.heads import save_assistant, save_eagle3, save_mtp, save_smaller
from tests.model.drafts.rig import (
    KINDS,
    assert_rescored,
    draft_logits,
    runner_maker,
    use_coarse_heads,
)
from tests.support.checkpoints import edit_config


def save_eagle3_without_a_head(base):
    pair = save_eagle3(base, "normed")
    tensors = load_file(pair.draft_folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, pair.draft_folder / "model.safetensors")
    return pair


PAIRS = KINDS | {
    "assistant with an untied head": partial(save_assistant, tie_word_embeddings=False),
    "eagle3 with the target's head": save_eagle3_without_a_head,
}


@pytest.mark.parametrize("save", PAIRS.values(), ids=PAIRS)
def test_the_likeliest_tokens_have_exact_logits(save, tmp_path, monkeypatch):
    pair, device = save(tmp_path), CpuDevice(CpuOps(1))
    exact = draft_logits(runner_maker(pair, device, torch.float16)())
    use_coarse_heads(monkeypatch)
    assert_rescored(draft_logits(runner_maker(pair, device, torch.float16)()), exact, 1e-4)


def test_the_plan_counts_the_copy_and_the_cost_counts_a_quarter_of_the_head(tmp_path, monkeypatch):
    pair = save_mtp(tmp_path)
    models = load_models(pair.folder, None, "mtp")
    plain_bytes, plain_cost = models.draft_weight_bytes("none", "float16"), models.draft_cost()
    use_coarse_heads(monkeypatch)
    copy = load_draft(pair.folder, models, CpuOps(1), torch.float16, "none").coarse_head
    added = models.draft_weight_bytes("none", "float16") - plain_bytes
    assert added == pytest.approx(copy.memory[0].nbytes, rel=0.06)  # the last strip is padded
    assert models.draft_cost() < plain_cost


def test_a_small_head_and_a_quantized_one_get_no_copy(tmp_path, monkeypatch):
    pair = save_smaller(tmp_path, draft_family="llama")
    assert load_models(pair.folder, pair.draft_folder, "draft").coarse_head() is None
    use_coarse_heads(monkeypatch)
    assert load_models(pair.folder, pair.draft_folder, "draft").coarse_head() is not None
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "lm_head": True}
    edit_config(pair.draft_folder, quantization_config=gptq)
    assert load_models(pair.folder, pair.draft_folder, "draft").coarse_head() is None


def test_rounding_is_within_half_a_step_and_keeps_rows_of_zeros():
    weight = torch.randn(3000, 192, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[5] = 0  # as in the padding of a vocabulary
    rounded = round_coarsely(weight)
    errors = (dequantize(rounded) - weight).view(3000, 3, 64).abs().amax(2)
    assert (errors <= 0.501 * rounded.scales).all()
    assert not dequantize(rounded)[5].any()
