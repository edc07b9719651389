"""Checks the layers that have a cache: attention and the recurrences."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.ops.interface import Attention, DeltaNet, LayerCache, Mamba, Recurrence
from appliance.runner.kernel_checks.inputs import Inputs
from appliance.spec.kv_cache import blocks_for, kv_block_bytes

CONTEXT = 520  # This is long enough for both attention kernels to split it.


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    fp8: bool = False
    sinks: bool = False  # With sinks, the layer also has query scales.
    images: bool = False  # Some tokens have their own rows of RoPE, and attend in both directions.

    def __str__(self) -> str:
        extras = ", window" * bool(self.window) + ", fp8" * self.fp8 + ", sinks" * self.sinks
        extras += ", images" * self.images
        return f"{self.heads} over {self.kv_heads} heads of {self.head_size}{extras}"


def filled_cache(given: Inputs, shape: AttentionShape) -> tuple[Attention, LayerCache, int]:
    """Returns a layer, a cache in which two rows have CONTEXT tokens, and the width of its qkv."""
    query_heads, kv_heads, size, window, fp8, *_ = shape
    angles = given.normal(2 * CONTEXT, size // 4) * 3
    rope = torch.cat([angles.cos(), angles.sin()], 1).to(given.ops.device)
    layer = Attention(*shape[:3], size**-0.5, window, rope, given.norm(size), given.norm(size))
    # About half of the values have a scale below this floor.
    layer = replace(layer, fp8_scales=(0, 0.006) if fp8 else None, bidirectional=shape.images)
    if (
        shape.sinks
    ):  # With larger ones, one FP8 code rounded the other way would near the tolerance.
        sinks = given.floats(query_heads) / 2 + 2
        layer = replace(layer, sinks=sinks, query_scales=given.floats(2 * CONTEXT) / 8 + 0.75)
    cache = given.cache(2, blocks_for(2 * CONTEXT), kv_block_bytes(kv_heads, size, fp8=fp8))
    width = (query_heads + 2 * kv_heads) * size
    past = given.batch([(0, CONTEXT)] * 2)
    given.ops.rope_store(given.activations(2 * CONTEXT, width), layer, cache, past)
    return layer, cache, width


def attend(given: Inputs, shape: AttentionShape) -> list[Tensor]:
    """Runs a few tokens for the paged kernel, and then chunks, one of them for flash attention."""
    layer, cache, width = filled_cache(given, shape)
    results = []
    for chunks in ([(CONTEXT, 1), (20, 3)], [(CONTEXT + 1, 16), (23, 65)]):
        batch, tokens = given.batch(chunks), sum(count for _, count in chunks)
        if shape.images and tokens > 64:  # The last chunk ends in an image of 40 tokens.
            ends = [position + 1 for start, n in chunks for position in range(start, start + n)]
            rows = given.integers(given.below(CONTEXT, tokens))
            ends = ends[:-40] + ends[-1:] * 40
            batch = replace(batch, rope_rows=rows, visible_ends=given.integers(ends))
        qkv = given.activations(tokens, width)
        out = given.blank(tokens, layer.heads * layer.head_size)
        given.ops.rope_store(qkv, layer, cache, batch)
        given.ops.attend(out, qkv, layer, cache, batch)
        results.append(out)
    return results


def delta_net(given: Inputs, sizes: tuple[int, int]) -> list[Tensor]:
    key_size, value_size = sizes
    taps, norm = given.floats(4, 2 * key_size + 2 * value_size), given.norm(value_size)
    layer = DeltaNet(1, 2, key_size, value_size, taps, _decay(given, 2), given.floats(2), norm)
    return _recur(given, layer, 2 * value_size, key_size)


def mamba(given: Inputs, sizes: tuple[int, int]) -> list[Tensor]:
    head_size, state_size = sizes
    width = 4 * head_size
    channels = width + 4 * state_size
    layer = Mamba(
        4,
        2,
        head_size,
        state_size,
        taps=given.floats(4, channels) / 2,
        taps_bias=given.floats(channels) / 2,
        decay=_decay(given, 4),
        step_bias=given.floats(4) - 2,
        skip=given.floats(4),
        norm=given.norm(width),
    )
    return _recur(given, layer, width, state_size)


def _decay(given: Inputs, heads: int) -> Tensor:
    return (-given.normal(heads).exp() / 4).to(given.ops.device)


def _recur(given: Inputs, layer: Recurrence, width: int, depth: int) -> list[Tensor]:
    """Runs prompts, partly accepted drafts, and one token each. The state is `width` by `depth`."""
    channels, results = layer.taps.shape[1], []
    cache = given.cache(2, 1, 4 * (width * depth + 3 * channels))
    for chunks in ([(0, 2), (0, 37)], [(2, 1), (37, 16)], [(3, 1), (39, 1)]):
        batch, tokens = given.batch(chunks, padding=1), 1 + sum(count for _, count in chunks)
        if chunks[1] == (37, 16):
            batch = replace(batch, drafted=given.integers([0, 1, 0]))
        x, gates = given.activations(tokens, channels + width), given.floats(tokens, 4)
        out = given.blank(tokens, width)
        scratch = given.garbage(given.ops.scratch_bytes(layer, tokens))
        given.ops.recur(out, x, gates, layer, cache, batch, scratch)
        if batch.drafted is not None:
            given.ops.keep(x, gates, layer, cache, batch, given.integers([0, 2]), scratch)
        results.append(out)
    return results
