"""Each family against transformers, on the reference operators."""

import pytest
import torch

from tests.checkpoints import FAMILIES, random_tokens, reference_logprobs, save_checkpoint
from tests.model.driver import Driver

# The cache holds 16-bit KV, and transformers float32.
TOLERANCE = {"atol": 1.5e-2, "rtol": 0}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_equals_transformers(family, tmp_path):
    folder, tokens = save_checkpoint(tmp_path, family), random_tokens(100)
    got = Driver(folder).logprobs(tokens, cuts=(33, 34, 97, 98, 99))
    torch.testing.assert_close(got, reference_logprobs(folder, tokens), **TOLERANCE)
