"""A draft's decoder: it lives in its target's buffers and cache, and speaks its vocabulary."""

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
    """On its own, that of a smaller model. A token that it lacks gets a logit of minus infinity."""

    max_drafted_tokens = 0

    def __init__(self, models: Models, workspace: Workspace, x_name: str = "x") -> None:
        assert models.draft is not None
        self._models, self.cost = models, models.draft_cost()
        self._build(models.draft, workspace, None, x_name)
        self._columns: Tensor | None = None
        self._own_logits = torch.empty(0)

    def use_coarse_head(self, coarse: Linear) -> None:
        """Makes the decoder score tokens with this low-bit copy of its output head."""
        self._head = RescoredHead(self.workspace, coarse)

    def map_tokens(self, tokens: Tensor, max_rows: int) -> None:
        """Takes the token of each of its own logits, if they are not simply the target's."""
        device, vocabulary = self._ops.device, self._models.target.vocab_size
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
