"""The decoder of a draft, which shares its target's activation buffers and KV cache blocks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from appliance.model.decoder import Decoder
from appliance.model.drafts.coarse_head import RescoredHead
from appliance.model.workspace import Workspace
from appliance.ops.interface import Batch, Linear
from appliance.spec.drafts.models import Models
from appliance.spec.model import CachePlace


class DraftDecoder(Decoder):
    """Runs a smaller model, and is the base class for draft heads.

    Its logits cover the target's vocabulary. A token that the draft lacks gets minus infinity.
    """

    max_drafted_tokens = 0

    def __init__(self, models: Models, workspace: Workspace, x_name: str = "x") -> None:
        assert models.draft is not None
        self._models, self.cost = models, models.draft_cost()
        self._build(models.draft, workspace, None, x_name)
        self._columns: Tensor | None = None
        self._own_logits = torch.empty(0)

    def adapt_head(self, tokens: Tensor | None, coarse_head: Linear | None, max_rows: int) -> None:
        """Takes the token id of each of the draft's logits, and the int4 copy of its head."""
        if coarse_head is not None:
            self._head = RescoredHead(self.workspace, coarse_head)
        device, vocabulary = self._ops.device, self._models.target.vocab_size
        outputs = self.workspace.weights.head.outputs
        if tokens is None and outputs == vocabulary:
            return
        tokens = torch.arange(outputs) if tokens is None else tokens
        columns = torch.full((vocabulary,), -1, dtype=torch.int32)
        shared = tokens < vocabulary
        columns[tokens[shared]] = torch.arange(len(tokens), dtype=torch.int32)[shared]
        self._columns = columns.to(device)
        self._own_logits = torch.empty(max_rows, len(tokens), device=device)

    def run_head(self, batch: Batch, logits: Tensor) -> None:
        if self._columns is None or not len(logits):
            super().run_head(batch, logits)
            return
        own = self._own_logits[: len(logits)]
        super().run_head(batch, own)
        self._ops.take_columns(logits, own, self._columns)

    def _places(self) -> Mapping[int, CachePlace]:
        return self._models.draft_places()
