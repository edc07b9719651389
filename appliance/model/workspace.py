"""The operators, weights, RoPE tables and activation buffers that a decoder's layers share."""

from collections.abc import Callable

import torch
from torch import Tensor

from appliance.model.loader.weights import Weights
from appliance.ops.interface import Experts, Norm, Ops, Recurrence
from appliance.spec.blocks import NormSpec, QueryGrowthSpec, RopeSpec

# A buffer is a function that returns its `[tokens, width]` view for a number of tokens.
Buffer = Callable[[int], Tensor]

_ROPE_CHUNK = 4096  # this many positions are computed at once, to keep temporaries small


class Workspace:
    """Blocks reserve buffers by name while they are built, and `allocate` then makes them all.

    Buffers of one name and type are the same memory, since blocks run one after the other.
    """

    def __init__(
        self,
        weights: Weights,
        ops: Ops,
        max_tokens: int,
        max_context: int,
        max_drafted_tokens: int = 0,
        spare_rope_rows: int = 0,
    ) -> None:
        self.weights, self.ops = weights, ops
        self.max_tokens, self.max_context = max_tokens, max_context
        self._spare_rope_rows = spare_rope_rows
        self._max_drafted_tokens = max_drafted_tokens
        self._sizes: dict[tuple[str, torch.dtype], int] = {}
        self._memory: dict[tuple[str, torch.dtype], Tensor] = {}
        self._ropes: dict[RopeSpec, Tensor] = {}
        self._query_scales: dict[QueryGrowthSpec, Tensor] = {}

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Buffer:
        key = self._reserve(name, dtype or self.ops.dtype, self.max_tokens * width)
        return lambda tokens: self._memory[key].as_strided((tokens, width), (width, 1))

    def draft_buffer(self, width: int, dtype: torch.dtype | None = None) -> Buffer:
        """Returns a buffer that no other layer shares, so it lasts until drafts are verified."""
        shape, dtype = (self._max_drafted_tokens, width), dtype or self.ops.dtype
        memory = torch.empty(shape, dtype=dtype, device=self.ops.device)
        return lambda tokens: memory.narrow(0, 0, tokens)

    def scratch(self, layer: Experts | Recurrence) -> Callable[[], Tensor]:
        key = self._reserve("scratch", torch.uint8, self.ops.scratch_bytes(layer, self.max_tokens))
        return lambda: self._memory[key]

    def allocate(self) -> None:
        for (name, dtype), size in self._sizes.items():
            if len(self._memory.get((name, dtype), ())) < max(size, 1):
                self._memory[name, dtype] = torch.empty(size, dtype=dtype, device=self.ops.device)

    def beside(self, weights: Weights) -> "Workspace":
        """Returns a draft's workspace, which reuses these buffers wherever they are big enough."""
        other = Workspace(weights, self.ops, self.max_tokens, self.max_context)
        other._memory, other._ropes = dict(self._memory), dict(self._ropes)
        return other

    def norm(self, spec: NormSpec | None) -> Norm | None:
        return None if spec is None else self.weights.norm(spec)

    def rope(self, spec: RopeSpec) -> Tensor:
        if spec not in self._ropes:
            frequencies = torch.tensor(spec.frequencies_for(self.max_context), dtype=torch.float32)
            rows = self.max_context + self._spare_rope_rows
            table = torch.empty(rows, 2 * len(frequencies), device=self.ops.device)
            for first in range(0, self.max_context, _ROPE_CHUNK):
                positions = torch.arange(first, min(first + _ROPE_CHUNK, self.max_context))
                positions += spec.first_position
                angles = positions.unsqueeze(1) * frequencies  # float32, as in training
                values = torch.cat([angles.cos(), angles.sin()], dim=1) * spec.magnitude
                table[first : first + len(values)].copy_(values)
            self._ropes[spec] = table
        return self._ropes[spec]

    def rope_tables(self) -> list[Tensor]:
        return list(self._ropes.values())

    def query_scales(self, spec: QueryGrowthSpec) -> Tensor:
        if spec not in self._query_scales:
            periods = (torch.arange(self.max_context) // spec.period).float()
            self._query_scales[spec] = (1 + spec.rate * periods.log1p()).to(self.ops.device)
        return self._query_scales[spec]

    def _reserve(self, name: str, dtype: torch.dtype, size: int) -> tuple[str, torch.dtype]:
        self._sizes[name, dtype] = max(size, self._sizes.get((name, dtype), 0))
        return name, dtype
