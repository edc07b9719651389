"""A wrongly wired draft still gives the right tokens, so its own logits are checked."""

from functools import partial

import pytest
import torch

from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.spec.drafts.models import load_models
from tests.model.drafts.heads import (
    KNOWN,
    TOKENS,
    save_assistant,
    save_eagle3,
    save_mtp,
    save_smaller,
)
from tests.model.drafts.rig import KINDS, assert_reference_logits, draft_logits, runner_maker
from tests.support.checkpoints import VOCAB_SIZE, edit_config

PAIRS = KINDS | {
    "smaller with a window": partial(save_smaller, family="gemma3", draft_family="gemma3", seed=1),
    "smaller with shared KV": partial(save_smaller, family="qwen3_5", draft_family="gemma4_edge"),
    "smaller with more logits": partial(save_smaller, family="mistral", vocab_size=VOCAB_SIZE + 32),
    "mtp with experts": partial(save_mtp, family="qwen3_5_moe"),
    "mtp of Qwen3-Next": partial(save_mtp, family="qwen3_next"),
    "mtp of GLM": partial(save_mtp, family="glm4_moe"),
    "assistant of an edge model": partial(save_assistant, family="gemma4_edge"),
    "assistant with its own head": partial(save_assistant, tie_word_embeddings=False),
    "eagle3 as its authors save it": partial(save_eagle3, authors_layout=True),
    "eagle3 with more norms": partial(save_eagle3, variant="normed"),
    "eagle3 with two layers": partial(save_eagle3, variant="deep"),
}


def cpu_runner(pair):
    """Uses float16 weights, for which no CPU build rounds activations."""
    return runner_maker(pair, CpuDevice(CpuOps(1)), torch.float16)()


@pytest.mark.parametrize("save", PAIRS.values(), ids=PAIRS)
def test_each_draft_has_the_logits_of_its_reference(save, tmp_path):
    pair = save(tmp_path)
    assert_reference_logits(pair, cpu_runner(pair), allowed=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"eagle_aux_hidden_state_layer_ids": [2, 3, 4]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}},
        *({"model_type": name} for name in ("qwen2", "qwen3", "phi3")),
    ],
    ids=str,
)
def test_each_way_in_which_an_eagle_config_describes_the_same_head(changes, tmp_path):
    pair = save_eagle3(tmp_path, authors_layout=True)
    edit_config(pair.draft_folder, **changes)
    assert_reference_logits(pair, cpu_runner(pair), allowed=0.02)


@pytest.mark.parametrize(("named", "inputs"), [([2, 3, 6], [3, 4, 7]), ([2, 3, 7], [2, 3, 7])])
def test_a_list_in_eagle_config_names_outputs_unless_it_ends_at_the_count(named, inputs, tmp_path):
    pair = save_eagle3(tmp_path, authors_layout=True)
    edit_config(pair.draft_folder, eagle_config={"eagle_aux_hidden_state_layer_ids": named})
    taps = load_models(pair.folder, pair.draft_folder, "draft").draft.taps
    assert taps.blocks == tuple(2 * layer for layer in inputs)


def test_an_assistant_with_centroids_has_the_logits_that_they_choose(tmp_path):
    options = {"num_centroids": 16, "centroid_intermediate_top_k": 16}
    pair = save_assistant(tmp_path, use_ordered_embeddings=True, **options)
    assert_reference_logits(pair, cpu_runner(pair), allowed=0.02)


def test_tokens_that_a_smaller_model_lacks_are_never_drafted(tmp_path):
    pair = save_smaller(tmp_path, vocab_size=VOCAB_SIZE - 8)
    assert max(TOKENS) < VOCAB_SIZE - 8
    found = draft_logits(cpu_runner(pair))[0]
    assert found[:, -8:].eq(-torch.inf).all()
    torch.testing.assert_close(found[:, :-8], pair.logits(TOKENS, KNOWN[0]), atol=0.02, rtol=0)
