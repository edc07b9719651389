"""Runs torch's flash attention on long prompt chunks, after gathering their keys and values.

Flash attention's own paged form needs blocks of 256 tokens, and torch 2.11 lacks it.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.choices import FLASH_FROM_TOKENS
from appliance.ops.cuda import arguments
from appliance.ops.interface import Attention, Batch, LayerCache, Span

_MAX_SEQUENCES = 255  # One call takes at most this many.


class FlashAttention:
    def __init__(self, context: _cuda.Context, workspace: Tensor) -> None:
        """`workspace` is flat, and of the activations' type."""
        self._context = context
        self._halves = workspace.chunk(2)
        self._offsets = torch.zeros(
            2, _MAX_SEQUENCES + 1, dtype=torch.int32, device=workspace.device
        )
        self._available = torch.backends.cuda.is_flash_attention_available()

    def attend(
        self, out: Tensor, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> int:
        """Attends for the batch's last and longest chunks. Returns how many sequences are left."""
        assert batch.spans is not None
        first = len(batch.spans)
        while first > 0 and self._takes(layer, batch.spans[first - 1]):
            first -= 1
        for start, end in self._runs(layer, batch.spans, first):
            spans = batch.spans[start:end]
            keys = [_keys_seen(layer, span) for span in spans]
            tokens = slice(spans[0].offset, spans[-1].offset + spans[-1].count)
            query_offsets, key_offsets = self._offsets[:, : len(spans) + 1]
            # A context too long for the workspace is taken a few heads at a time.
            at_once = self._halves[0].numel() // (sum(keys) * layer.head_size)
            for head in range(0, layer.kv_heads, at_once):
                heads = min(at_once, layer.kv_heads - head)
                k, v = (
                    half[: sum(keys) * heads * layer.head_size].view(-1, heads, layer.head_size)
                    for half in self._halves
                )
                _cuda.gather(
                    self._context,
                    arguments.matrix(k.flatten(1)),
                    arguments.matrix(v.flatten(1)),
                    arguments.address(query_offsets),
                    arguments.address(key_offsets),
                    arguments.attention(layer),
                    arguments.cache(cache),
                    arguments.batch(batch, end),
                    start,
                    head,
                    max(keys),
                )
                group_width = layer.heads // layer.kv_heads * layer.head_size
                columns = slice(head * group_width, (head + heads) * group_width)
                # Causal masks align at the bottom right, as a chunk's queries do with its keys.
                attended, log_sums = torch.ops.aten._flash_attention_forward.default(
                    _by_head(qkv[tokens, columns], layer),
                    k,
                    v,
                    query_offsets,
                    key_offsets,
                    max(span.count for span in spans),
                    max(keys),
                    0.0,  # dropout
                    True,  # causal
                    False,  # a debugging mask
                    scale=layer.scale,
                    window_size_left=layer.window - 1,  # -1 is no limit
                    window_size_right=0,
                )[:2]
                target = _by_head(out[tokens, columns], layer)
                if layer.sinks is None:
                    target.copy_(attended)
                else:  # A sink takes a share of the softmax. `log_sums` is [heads, tokens].
                    sinks = layer.sinks.view(layer.kv_heads, -1)[head : head + heads]
                    shares = log_sums.sub_(sinks.view(-1, 1)).sigmoid_()
                    torch.mul(attended, shares.T.unsqueeze(2), out=target)
                del attended, log_sums  # They must be freed before the next ones are allocated.
        return first

    def _takes(self, layer: Attention, span: Span) -> bool:
        one_head_fits = _keys_seen(layer, span) * layer.head_size <= self._halves[0].numel()
        return self._available and span.count >= FLASH_FROM_TOKENS and one_head_fits

    def _runs(
        self, layer: Attention, spans: Sequence[Span], start: int
    ) -> Iterator[tuple[int, int]]:
        """Cuts the spans into runs whose keys fit the workspace together, or that are one span."""
        room = self._halves[0].numel() // (layer.kv_heads * layer.head_size)
        keys = 0
        for end in range(start, len(spans)):
            keys += _keys_seen(layer, spans[end])
            if end > start and (keys > room or end - start == _MAX_SEQUENCES):
                yield start, end
                start, keys = end, _keys_seen(layer, spans[end])
        if start < len(spans):
            yield start, len(spans)


def _by_head(x: Tensor, layer: Attention) -> Tensor:
    return x.view(x.shape[0], -1, layer.head_size)


def _keys_seen(layer: Attention, span: Span) -> int:
    return min(span.length, span.count + layer.window - 1) if layer.window else span.length
