"""Samples a step's draft tokens on the device, before the target model's forward pass."""

import torch
from torch import Tensor

from appliance.capacity.pools import Capacity
from appliance.engine.step import DraftModel, Step
from appliance.model.drafts.decoder import DraftDecoder
from appliance.model.drafts.head import HeadDecoder
from appliance.runner.acceptance import Acceptance, unsettled_rows
from appliance.runner.devices.interface import Device
from appliance.runner.graphs import GraphRunner, token_offsets
from appliance.runner.sampler import Sampler


class DraftRunner:
    """Runs a draft model or head, and samples with the target's own settings and random noise.

    Wherever the two distributions roughly agree, the same noise picks the same token from both.
    """

    def __init__(
        self,
        device: Device,
        decoder: DraftDecoder,
        acceptance: Acceptance,
        sampler: Sampler,
        logits: Tensor,
        capacity: Capacity,
    ) -> None:
        self._ops, self._acceptance, self._sampler = device.ops, acceptance, sampler
        self._head = decoder if isinstance(decoder, HeadDecoder) else None
        self.model = DraftModel(decoder.cost, lags=self._head is None)
        self.follow = self._head.follow if self._head else None
        if self._head:
            self._head.read_tokens_at(sampler.positions)
            self._carried = torch.empty_like(self._head.carried)
            self._carry_indices = sampler.positions.new_empty(2 * capacity.max_rows)
        self._graphs = GraphRunner(
            device,
            decoder,
            acceptance,
            logits,
            max_rows=capacity.max_rows,
            max_tokens=capacity.max_step_tokens,
        )
        mixed_tokens = 0 if self._head else capacity.max_drafted_tokens
        self._graphs.capture_graphs(mixed_tokens, capacity.max_drafting_rows)

    def draw(self, step: Step) -> None:
        """Writes each sequence's draft tokens into its row of the persistent batch."""
        if step.catch_up:
            rows, starts, counts = map(list, zip(*step.catch_up, strict=True))
            self._graphs.forward(Step(rows, starts, counts, [0] * len(rows)))
        drafting = [
            (row, start, len(step.drafts[row]))
            for row, start in zip(step.rows, step.starts, strict=True)
            if row in step.drafts
        ]
        for depth in range(max(map(len, step.drafts.values()), default=0)):
            rows = [row for row, _, count in drafting if count > depth]
            positions = [start + depth for _, start, count in drafting if count > depth]
            self._sampler.aim(rows, positions, step.unsettled, {})
            self._graphs.forward(self._pass(step, rows, positions, depth))
            self._sampler.draw(len(rows))

    def carry(self, step: Step) -> None:
        """Hands a draft head the target's hidden state at each sequence's last accepted token."""
        if self._head is None:
            return
        last_tokens = [
            offset - 1 if row in step.drafts else offset + count - 1
            for row, offset, count in zip(step.rows, token_offsets(step), step.counts, strict=True)
        ]
        indices = self._carry_indices[: 2 * len(step.rows)]
        carried = self._carried[: len(step.rows)]
        drafted = unsettled_rows(step.rows, list(step.drafts))
        self._acceptance.send(indices, last_tokens + step.rows, drafted)
        tokens, rows = indices.chunk(2)
        self._ops.take(carried, self._head.target_states(sum(step.counts)), tokens)
        self._ops.put_rows(self._head.carried, rows, carried)

    def _pass(self, step: Step, rows: list[int], positions: list[int], depth: int) -> Step:
        """Returns the draft's pass whose logits predict the tokens after these positions."""
        if self._head is None:
            # A draft model has no KV for its own last draft, which may have been accepted, so its
            # first pass of a step starts one token early.
            count = 1 if depth else 2
            back = count - 1
        else:
            count, back = 1, 1 if self._head.has_own_cache else 1 + depth
        starts = [position - back for position in positions]
        return Step(rows, starts, [count] * len(rows), [1] * len(rows), unsettled=step.unsettled)
