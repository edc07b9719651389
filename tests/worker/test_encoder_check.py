"""The start's check of the vision encoder's operators passes sound ones, and stops wrong ones."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from appliance.ops.vision import VisionOps
from appliance.runner.kernel_checks.compare import SelftestError
from appliance.worker.encoder_check import check_encoder_operators

SPEC = SimpleNamespace(width=1152, head_size=72, layers=[None])
CPU = torch.device("cpu")


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_sound_operators_pass(half):
    assert 0 < check_encoder_operators(VisionOps(CPU, half), SPEC) < 0.03


@pytest.mark.parametrize(
    ("operator", "named"), [("linear", "linear layer"), ("attend", "attention")]
)
def test_one_wrong_row_stops_the_start(operator, named):
    ops = VisionOps(CPU, torch.bfloat16)
    sound = getattr(ops, operator)

    def faulty(*arguments):
        result = sound(*arguments)
        result[..., -1, :] = 0
        return result

    with mock.patch.object(ops, operator, faulty), pytest.raises(SelftestError, match=named):
        check_encoder_operators(ops, SPEC)


def test_large_attention_scores_keep_their_precision():
    """Scores near 60 are a quarter apart in bfloat16, which would move their weights by 13%."""
    ops, generator = VisionOps(CPU, torch.bfloat16), torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 1, 300, 2, 64, generator=generator)
    qkv[:2, ..., 0] = 22
    queries, keys, values = qkv.bfloat16().to(ops.dtype)
    scores = torch.einsum("sqhd,skhd->shqk", queries.double(), keys.double()) / 8
    expected = torch.einsum("shqk,skhd->sqhd", scores.softmax(3), values.double())
    error = ops.attend(queries, keys, values, 1 / 8) - expected
    assert error.std() < 0.015 * expected.std()
