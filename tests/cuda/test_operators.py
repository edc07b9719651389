"""Every CUDA operator equals the reference."""

import pytest
import torch

from appliance.worker.cuda_device import open_cuda
from tests.ops.cases import CASES, check


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_equals_the_reference(gpu, name, dtype):
    check(open_cuda("cuda", dtype).ops, name, seed=int(dtype == torch.float16))
