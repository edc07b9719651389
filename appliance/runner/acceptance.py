"""Keeps each row's count of accepted tokens on the device, so that the host need not wait."""

from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.ops.interface import Ops
from appliance.runner.uploads import Uploader


class Acceptance:
    def __init__(self, ops: Ops, uploader: Uploader, *, rows: int, most_words: int) -> None:
        self._ops, self._uploader = ops, uploader
        # For each row, how many positions of its last step with drafts were kept.
        self.kept = torch.ones(rows, dtype=torch.int32, device=ops.device)
        self._rows = torch.empty(most_words, dtype=torch.int32, device=ops.device)

    def send(self, target: Tensor, words: Sequence[int], rows: Sequence[int]) -> None:
        """Uploads positions, and adds to each on the device what its entry of `rows` has kept.

        A row of -1 adds nothing, and `rows` may end early.
        """
        self._uploader.send(target, words)
        if max(rows, default=-1) >= 0:
            index = self._rows[: len(rows)]
            self._uploader.send(index, rows)
            self._ops.add_at(target[: len(rows)], self.kept, index)


def unsettled_rows(rows: Sequence[int], unsettled: Sequence[int]) -> list[int]:
    """Returns `rows` for `Acceptance.send`, with -1 for each whose position the host knows."""
    if not unsettled:
        return []
    waiting = set(unsettled)
    return [row if row in waiting else -1 for row in rows]
