"""An int4 copy of the output head finds a draft's likeliest tokens, and the head rescores them."""

from pathlib import Path

import torch
from torch import Tensor

from appliance.model.layers.linear import Matmul
from appliance.model.loader.matrices import read_matrix
from appliance.model.loader.quantize import SLICE_WEIGHTS
from appliance.model.workspace import Workspace
from appliance.ops.interface import Linear, Ops, Quantized
from appliance.spec import ModelSpec
from appliance.spec.checkpoint import Checkpoint
from appliance.spec.drafts.models import COARSE_FORMAT

LARGEST_LEVEL, ZERO_CODE = 7, 8
RESCORED_TOKENS = 32  # in each row of logits


class RescoredHead(Matmul):
    """Gives exact logits for the likeliest tokens, and approximate ones for all the others."""

    def __init__(self, workspace: Workspace, coarse: Linear) -> None:
        weights = workspace.weights
        super().__init__(workspace, weights.head)
        self._coarse, self._exact = coarse, weights.matrices[weights.head].packed

    def __call__(self, out: Tensor, x: Tensor) -> None:
        self._ops.linear(out, x, self._coarse)
        self._ops.rescore(out, x, self._exact, RESCORED_TOKENS)


def load_coarse_head(folder: Path, spec: ModelSpec, ops: Ops, dtype: torch.dtype) -> Linear | None:
    """Returns None if the checkpoint's head turns out to be quantized, whatever its config says."""
    checkpoint = Checkpoint(folder, spec)
    head = checkpoint.spare_head or spec.head or spec.embedding
    modules = checkpoint.modules(head)
    if any(module.format for module in modules):
        return None
    weight = read_matrix(head, modules, dtype).weight
    assert isinstance(weight, Tensor)
    return ops.pack(round_coarsely(weight))


def round_coarsely(weight: Tensor) -> Quantized:
    """Rounds to the nearest level, with no search for better scales.

    The search of `model.quantization` would add seconds to the start. It would gain nothing, since
    the likeliest tokens are scored again by the head itself.
    """
    groups = weight.view(-1, COARSE_FORMAT.loaded_group(weight.shape[1]))
    codes, scales = torch.empty_like(groups, dtype=torch.uint8), torch.empty(len(groups), 1)
    step = SLICE_WEIGHTS // groups.shape[1]
    for part, part_codes, part_scales in zip(
        *(torch.split(x, step) for x in (groups, codes, scales)), strict=True
    ):
        values = part.float()
        part_scales.copy_(values.abs().amax(1, keepdim=True) / LARGEST_LEVEL)
        part_codes.copy_(values.div_(part_scales.clamp(min=1e-30)).round_().add_(ZERO_CODE))
    return Quantized("int4", codes.view(weight.shape), scales.view(len(weight), -1))
