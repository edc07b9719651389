"""Hands each sequence of a batch to one of the three attention kernels."""

from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.choices import CHUNK_TOKENS, AttentionWork, KernelChoices
from appliance.ops.cuda import arguments
from appliance.ops.cuda.flash import FlashAttention
from appliance.ops.cuda.triton import TritonKernel, TritonKernels
from appliance.ops.interface import Attention, Batch, LayerCache

_NO_CHUNKS = _cuda.ChunkTiles(0, 0, 0, 0, 0)


class CudaAttention:
    """Prompt chunks go to the Triton kernel or to flash attention, and the rest to attention.cu."""

    def __init__(
        self,
        context: _cuda.Context,
        workspace: Tensor,
        choices: KernelChoices,
        triton: TritonKernels,
    ) -> None:
        self._context, self._choices, self._triton = context, choices, triton
        self._flash = FlashAttention(context, workspace)

    def attend(
        self, out: Tensor, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> None:
        sizes, fp8 = (layer.heads, layer.kv_heads, layer.head_size), layer.fp8_scales is not None
        longest = arguments.longest_chunk(batch)
        if not batch.spans:
            longest = min(longest, self._choices.longest_replayed_chunk)
        chosen = self._choices.kernel(AttentionWork(*sizes, layer.window, fp8), longest)
        visible_ends = batch.visible_ends if layer.bidirectional else None
        width = 1 << (layer.head_size - 1).bit_length()

        sequences, tokens, tiles = None, out.shape[0], _NO_CHUNKS
        if chosen == "flash" and batch.spans and visible_ends is None:  # Its mask is causal.
            first = self._flash.attend(out, qkv, layer, cache, batch)
            if first < len(batch.spans):
                sequences, tokens = first, batch.spans[first].offset
        native = (
            arguments.attention(layer),
            arguments.cache(cache),
            arguments.batch(batch, sequences, visible_ends),
        )
        if chosen == "chunked_attention":
            kernel = self._triton.find(
                "attend_chunks", DTYPE=self._triton.dtype, WIDTH=width, FP8=fp8
            )
            if kernel is None:
                raise ValueError(
                    f"this build has no chunked_attention for heads of {layer.head_size}"
                )
            tiles = chunk_tiles(kernel)
            plan = _cuda.plan_chunks(self._context, *native, tokens, tiles)
            _attend_chunks(kernel, plan, out, qkv, layer, cache, visible_ends)
        _cuda.attend(
            self._context, arguments.matrix(out), arguments.matrix(qkv), *native, tokens, tiles
        )


def chunk_tiles(kernel: TritonKernel) -> _cuda.ChunkTiles:
    sizes = (kernel.constants[name] for name in ("ROWS", "KEYS", "SLICES", "RESIDENT"))
    return _cuda.ChunkTiles(CHUNK_TOKENS, *sizes)


def _attend_chunks(
    kernel: TritonKernel,
    plan: _cuda.ChunkPlan,
    out: Tensor,
    qkv: Tensor,
    layer: Attention,
    cache: LayerCache,
    visible_ends: Tensor | None,
) -> None:
    kernel.launch(
        (layer.kv_heads * kernel.constants["SLICES"], plan.item_count),
        out=out,
        out_stride=out.stride(0),
        queries=qkv,
        query_stride=qkv.stride(0),
        blocks=cache.blocks,
        block_stride=cache.blocks.stride(0),
        table=cache.table,
        table_stride=cache.table.stride(0),
        items=plan.items,
        partial_outputs=plan.partial_outputs,
        partial_log_sums=plan.partial_log_sums,
        visible_ends=visible_ends,
        sinks=layer.sinks,
        kv_heads=layer.kv_heads,
        group=layer.heads // layer.kv_heads,
        head_size=layer.head_size,
        window=layer.window,
        scale=layer.scale,
    )
