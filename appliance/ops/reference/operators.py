"""The reference implementation of every operator except sampling, written for clarity.

Each operator computes in float32 and rounds once, when it stores. They read indices back to the
host, so they run on any device but cannot be captured.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from appliance.ops.activations import activate
from appliance.ops.interface import (
    Activation,
    Attention,
    Batch,
    Experts,
    Gate,
    LayerCache,
    Linear,
    Norm,
    Quantized,
    Recurrence,
    Span,
)
from appliance.ops.reference import recurrences, sampler
from appliance.ops.sampling import Draws, Result, RowSettings
from appliance.spec.kv_cache import BLOCK_TOKENS

# A matrix is widened to float32 this many values at a time, so that a head needs little memory.
_SLICE_VALUES = 1 << 22
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign


def dequantize(weight: Quantized, rows: slice | Tensor = slice(None)) -> Tensor:
    """Returns the float32 values of some rows of a low-bit matrix."""
    weight = weight.take(torch.arange(len(weight.codes), device=weight.codes.device)[rows])
    values, scales = weight.codes.float(), weight.scales.float()
    if weight.format in ("nvfp4", "mxfp4"):
        signed = [*_E2M1, *(-value for value in _E2M1)]
        values = torch.tensor(signed, device=values.device)[weight.codes.int()]
    values = torch.unflatten(values, 1, (scales.shape[1], -1))
    if weight.zeros is not None:
        values -= weight.zeros.unsqueeze(2)
    elif weight.format == "int4":
        values -= 8
    if weight.output_scales is not None:
        scales = scales * weight.output_scales.unsqueeze(1)
    return (values * scales.unsqueeze(2)).flatten(1)


@dataclass(frozen=True, slots=True)
class _Matrix:
    weight: Tensor | Quantized
    bias: Tensor | None
    outputs: int
    inputs: int

    def rows(self, rows: slice | Tensor) -> Tensor:
        if isinstance(self.weight, Quantized):
            return dequantize(self.weight, rows)
        return self.weight[rows].float()

    def apply(self, x: Tensor) -> Tensor:
        x, step = x.float(), max(1, _SLICE_VALUES // self.inputs)
        slices = (slice(first, first + step) for first in range(0, self.outputs, step))
        y = torch.cat([x @ self.rows(rows).T for rows in slices], dim=1)
        return y if self.bias is None else y + self.bias

    def apply_gated(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = self.apply(x).chunk(2, dim=1)
        if activation == "clamped_swiglu":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
        return activate(gate, activation) * up


@dataclass(frozen=True, slots=True)
class _Stack:
    matrices: tuple[_Matrix, ...]
    outputs: int
    inputs: int


class ReferenceOps:
    """Implements `appliance.ops.interface.Ops`. With float32 activations KV is float16."""

    name = "reference"

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32):
        self.device = torch.device(device)
        self.dtype = dtype
        self._kv_dtype = torch.float16 if dtype == torch.float32 else dtype

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> _Matrix:
        if isinstance(weight, Quantized):
            outputs, inputs = weight.codes.shape
            weight = weight.take(torch.arange(outputs, device=self.device))
        else:
            outputs, inputs = weight.shape
            weight = weight.to(self.device)
        bias = None if bias is None else bias.to(self.device, torch.float32)
        return _Matrix(weight, bias, outputs, inputs)

    def pack_stack(
        self,
        weights: Sequence[Tensor | Quantized],
        biases: Sequence[Tensor] | None = None,
        *,
        gated: bool = False,
    ) -> Linear:
        pairs = zip(weights, [None] * len(weights) if biases is None else biases, strict=True)
        matrices = tuple(self.pack(weight, bias) for weight, bias in pairs)
        return _Stack(matrices, matrices[0].outputs, matrices[0].inputs)

    def scratch_bytes(self, layer: Experts | Recurrence, tokens: int) -> int:
        return 0

    def embed(
        self, out: Tensor, table: Linear, history: Tensor, batch: Batch, scale: float
    ) -> None:
        assert isinstance(table, _Matrix)
        tokens = history[batch.token_rows, batch.positions]
        real = (batch.token_rows >= 0) & (tokens < table.outputs)
        out.zero_()
        out[real] = table.rows(tokens[real]) * scale

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        delta_norm: Norm | None = None,
        scale: float = 1.0,
        reader: Linear | None = None,
    ) -> None:
        if delta is not None:
            residual.add_(_normalize(delta.float(), delta_norm)).mul_(scale)
        out.copy_(_normalize(residual, norm))

    def linear(self, out: Tensor, x: Tensor, weight: Linear) -> None:
        assert isinstance(weight, _Matrix)
        out.copy_(weight.apply(x))

    def gated_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Linear,
        activation: Activation,
        scratch: Tensor,
        reader: Linear | None = None,
    ) -> None:
        assert isinstance(weight, _Matrix)
        out.copy_(weight.apply_gated(x, activation))

    def rope_store(self, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch) -> None:
        heads = torch.unflatten(qkv, 1, (-1, layer.head_size))
        queries = heads[:, : layer.heads]
        rope_rows = batch.positions if batch.rope_rows is None else batch.rope_rows
        rotated = _rotate(_normalize(queries.float(), layer.q_norm), layer, rope_rows)
        if layer.query_scales is not None:
            rotated = rotated * layer.query_scales[batch.positions, None, None]
        queries.copy_(rotated)
        if not layer.stores:
            return
        real = batch.token_rows >= 0
        rows, positions = batch.token_rows[real], batch.positions[real]
        keys, values = heads[real, layer.heads :].float().chunk(2, dim=1)
        keys = _rotate(_normalize(keys, layer.k_norm), layer, rope_rows[real])
        pairs = torch.stack([keys, _normalize(values, layer.v_norm)], dim=1)
        blocks = cache.table[rows, positions // BLOCK_TOKENS]
        self._kv(layer, cache)[blocks, positions % BLOCK_TOKENS] = self._narrow(pairs, layer)

    def attend(
        self, out: Tensor, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> None:
        out.zero_()
        for span in _spans(batch):
            start, tokens = span.length - span.count, slice(span.offset, span.offset + span.count)
            window = layer.window or span.length
            seen = torch.arange(max(0, start - window + 1), span.length, device=self.device)
            blocks = cache.table[span.row, seen // BLOCK_TOKENS]
            stored = self._kv(layer, cache)[blocks, seen % BLOCK_TOKENS]
            keys, values = self._widen(stored, layer).unbind(1)
            queries = qkv[tokens, : layer.heads * layer.head_size].float()
            queries = queries.view(span.count, layer.kv_heads, -1, layer.head_size)
            scores = torch.einsum("tkgd,skd->kgts", queries, keys) * layer.scale
            positions = torch.arange(start, span.length, device=self.device).unsqueeze(1)
            ends = positions + 1
            if layer.bidirectional and batch.visible_ends is not None:
                ends = batch.visible_ends[tokens].unsqueeze(1)
            scores.masked_fill_((seen >= ends) | (seen <= positions - window), -torch.inf)
            if layer.sinks is not None:
                sinks = layer.sinks.view(layer.kv_heads, -1, 1, 1).expand(-1, -1, span.count, 1)
                scores = torch.cat([scores, sinks], dim=3)
            weights = scores.softmax(3)[..., : len(seen)]
            out[tokens] = torch.einsum("kgts,skd->tkgd", weights, values).flatten(1)

    def recur(
        self,
        out: Tensor,
        x: Tensor,
        gates: Tensor,
        layer: Recurrence,
        cache: LayerCache,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        out.zero_()
        drafted = _drafted_rows(batch)
        for span in _spans(batch):
            state = _state(cache, span.row)
            if span.row in drafted:
                state = state.clone()
            elif span.length == span.count:
                state.zero_()
            tokens = slice(span.offset, span.offset + span.count)
            out[tokens] = recurrences.advance(x[tokens].float(), gates[tokens], layer, state)

    def keep(
        self,
        x: Tensor,
        gates: Tensor,
        layer: Recurrence,
        cache: LayerCache,
        batch: Batch,
        kept: Tensor,
        scratch: Tensor,
    ) -> None:
        drafted = _drafted_rows(batch)
        for span in _spans(batch):
            if span.row in drafted:
                tokens = slice(span.offset, span.offset + int(kept[span.row]))
                state = _state(cache, span.row)
                recurrences.advance(x[tokens].float(), gates[tokens], layer, state)

    def mix_experts(
        self,
        out: Tensor,
        x: Tensor,
        scores: Tensor,
        layer: Experts,
        shared: Tensor | None,
        batch: Batch,
        scratch: Tensor,
    ) -> None:
        assert isinstance(layer.gate_up, _Stack)
        assert isinstance(layer.down, _Stack)
        routing = scores[:, : layer.count]
        routing = routing.masked_fill(routing.isnan(), -torch.inf)
        ranking, shares = routing, routing.softmax(1)
        if layer.choice_bias is not None:
            shares = routing.sigmoid()
            ranking = (shares + layer.choice_bias).masked_fill(routing.isneginf(), -torch.inf)
        choices = ranking.argsort(dim=1, descending=True, stable=True)[:, : layer.chosen]
        weights = shares.gather(1, choices)
        if layer.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        if layer.scales is not None:
            weights *= layer.scales[choices]
        total = torch.zeros(out.shape, device=self.device)
        for expert in set(choices.flatten().tolist()):
            tokens, ranks = torch.where(choices == expert)
            first = layer.gate_up.matrices[expert]
            if layer.activation == "relu2":
                inner = first.apply(x[tokens]).relu().square()
            else:
                inner = first.apply_gated(x[tokens], layer.activation)
            total[tokens] += layer.down.matrices[expert].apply(inner) * weights[tokens, ranks, None]
        if shared is not None:
            is_gated = scores.shape[1] > layer.count
            total += scores[:, layer.count, None].sigmoid() * shared if is_gated else shared
        out.copy_(total.masked_fill(batch.token_rows.unsqueeze(1) < 0, 0))

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Gate) -> None:
        out.copy_(x * activate(gates.float(), activation))

    def rescore(self, logits: Tensor, x: Tensor, head: Linear, classes: int) -> None:
        assert isinstance(head, _Matrix)
        for first in range(classes):
            tokens = logits[:, first::classes].argmax(1) * classes + first
            logits[torch.arange(len(x)), tokens] = (head.rows(tokens) * x.float()).sum(1)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def clear(self, x: Tensor) -> None:
        x.zero_()

    def take_columns(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        out.copy_(x[:, index].masked_fill(index < 0, -torch.inf))

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        out.copy_(x[index])

    def put_rows(self, target: Tensor, index: Tensor, x: Tensor) -> None:
        target[index[index >= 0]] = x[index >= 0]

    def add_at(self, words: Tensor, table: Tensor, index: Tensor) -> None:
        words[index >= 0] += table[index[index >= 0]]

    def put(self, target: Tensor, index: Tensor, values: Tensor) -> None:
        target[index] = values

    def sample(self, logits: Tensor, history: Tensor, settings: RowSettings, draws: Draws) -> None:
        sampler.sample(logits, history, settings, draws)

    def accept(self, kept: Tensor, draws: Draws, drafts: Tensor) -> None:
        right = (draws.results[:, Result.TOKEN] == drafts) & (drafts >= 0)
        for row in set(draws.rows.tolist()):
            kept[row] = 1 + right[draws.rows == row].cumprod(0).sum()

    def _kv(self, layer: Attention, cache: LayerCache) -> Tensor:
        """Views the cache as `[blocks, tokens, key or value, kv_heads, a head's bytes]`."""
        return cache.blocks.view(len(cache.blocks), BLOCK_TOKENS, 2, layer.kv_heads, -1)

    def _narrow(self, pairs: Tensor, layer: Attention) -> Tensor:
        if layer.fp8_scales is None:
            return pairs.to(self._kv_dtype).view(torch.uint8)
        least = torch.tensor(layer.fp8_scales, device=self.device).view(2, 1, 1)
        scales = (pairs.abs().amax(3, keepdim=True).clamp(min=1e-20) / 448).maximum(least)
        codes = (pairs * (1 / scales)).to(torch.float8_e4m3fn)
        return torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], dim=3)

    def _widen(self, stored: Tensor, layer: Attention) -> Tensor:
        if layer.fp8_scales is None:
            return stored.view(self._kv_dtype).float()
        codes, scales = stored[..., :-4], stored[..., -4:].contiguous()
        return codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)


def _spans(batch: Batch) -> Iterator[Span]:
    """Reads the sequences from the batch's tensors, and leaves out the padding."""
    offsets, lengths = batch.offsets.tolist(), batch.lengths.tolist()
    for index, row in enumerate(batch.rows.tolist()):
        if count := offsets[index + 1] - offsets[index]:
            yield Span(row, offsets[index], count, lengths[index])


def _drafted_rows(batch: Batch) -> set[int]:
    return set() if batch.drafted is None else set(batch.rows[batch.drafted > 0].tolist())


def _state(cache: LayerCache, row: int) -> Tensor:
    return cache.blocks[int(cache.table[row, 0])].view(torch.float32)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else recurrences.unit_mean_square(x, norm.eps) * norm.weight


def _rotate(heads: Tensor, layer: Attention, positions: Tensor) -> Tensor:
    if layer.rope is None:
        return heads
    cos, sin = layer.rope[positions].unsqueeze(1).chunk(2, dim=2)
    low, high, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
