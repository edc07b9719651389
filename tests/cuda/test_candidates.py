"""Each candidate kernel equals the reference, where it is made to do the work."""

import pytest
import torch

from appliance.runner.devices.discovery import open_cuda
from tests.cuda.cases import CANDIDATE_CASES
from tests.ops.cases import check

pytestmark = pytest.mark.slow

CASES = [(kernel, name) for kernel, cases in CANDIDATE_CASES.items() for name in cases]


@pytest.mark.parametrize("gpu", [{"multiprocessors": 12}], indirect=True, ids=["12SMs"])
@pytest.mark.parametrize(("kernel", "name"), CASES)
def test_equals_the_reference(gpu, kernel, name):
    """In float16, whose tolerance is the tighter. The selftest's checks run in bfloat16 too."""
    device = open_cuda("cuda", torch.float16)
    # The recurrent kernel rounds only its result, and the chunked one each product's operands.
    tolerance = 1e-2 if kernel == "chunked_delta_net" else None
    with device.choices.forcing(kernel):
        check(device.ops, CANDIDATE_CASES[kernel][name], seed=1, tolerance=tolerance)
    if gpu:
        assert gpu.counts[name.partition("-")[0]] > 0
        assert not gpu.counts.keys() & {"mm", "addmm", "multiply", "_flash_attention_forward"}
        assert ("sort_experts" in gpu.counts) == ("experts" in name and "unsorted" not in name)
