"""Hands each operator to our kernels, to cuBLAS or to flash attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.choices import CHUNK_TOKENS, DeltaNetWork, KernelChoices
from appliance.ops.cuda import arguments
from appliance.ops.cuda.arguments import address, matrix
from appliance.ops.cuda.attention import CudaAttention
from appliance.ops.cuda.products import Products, native_experts
from appliance.ops.cuda.triton import TritonKernels
from appliance.ops.cuda.weights import device_matrix, pack_experts, pack_matrix
from appliance.ops.interface import (
    Activation,
    Attention,
    Batch,
    Experts,
    Gate,
    LayerCache,
    Linear,
    Mamba,
    Norm,
    Quantized,
    Recurrence,
)
from appliance.ops.sampling import Draws, RowSettings

# The operators take turns with the workspace. They use it for partial sums, gathered keys and
# values, widened weights and rounded activations.
WORKSPACE_BYTES = 256 << 20


class CudaOps:
    """Implements `appliance.ops.interface.Ops` on `stream`, which must be torch's current one."""

    name = "cuda"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        stream: int,
        multiprocessors: int,
        target: int,
    ) -> None:
        """`target` is the GPU's compute capability as one number, such as 90."""
        self.device = device
        self.dtype = dtype
        # This is the most that a step of any size so far could take from torch's allocator.
        self.borrowed_bytes = 0
        size = max(WORKSPACE_BYTES, multiprocessors * _cuda.WORKSPACE_BYTES_PER_MULTIPROCESSOR)
        self._workspace = torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
        counters = multiprocessors * _cuda.COUNTERS_PER_MULTIPROCESSOR
        self._counters = torch.zeros(counters, dtype=torch.int32, device=device)
        self._context = _cuda.Context(
            stream, multiprocessors, address(self._workspace, dtype), size, address(self._counters)
        )
        self.triton = TritonKernels(self._context, target, dtype)
        self.choices = KernelChoices()
        self.choices.has_fp8 = target >= 89
        self._products = Products(
            self._context, self._workspace, self.choices, self.triton, multiprocessors
        )
        self._attention = CudaAttention(self._context, self._workspace, self.choices, self.triton)

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear:
        return pack_matrix(weight, bias, gated, self.device, self.dtype, self.choices)

    def pack_stack(
        self,
        weights: Sequence[Tensor | Quantized],
        biases: Sequence[Tensor] | None = None,
        *,
        gated: bool = False,
    ) -> Linear:
        return pack_experts(weights, biases, gated, self.device, self.dtype, self.choices)

    def scratch_bytes(self, layer: Experts | Recurrence, tokens: int) -> int:
        if isinstance(layer, Experts):
            return _cuda.experts_scratch_bytes(native_experts(layer), tokens)
        if isinstance(layer, Mamba):
            return _cuda.mamba_scratch_bytes(arguments.mamba(layer), tokens)
        return _cuda.delta_net_scratch_bytes(arguments.delta_net(layer), tokens)

    def embed(
        self, out: Tensor, table: Linear, history: Tensor, batch: Batch, scale: float
    ) -> None:
        _cuda.embed(
            self._context,
            matrix(out),
            device_matrix(table).native,
            arguments.TYPES[self.dtype],
            matrix(history),
            arguments.batch(batch),
            scale,
        )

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
        _cuda.add_norm(
            self._context,
            matrix(out),
            matrix(residual),
            matrix(delta),
            arguments.norm(norm),
            arguments.norm(delta_norm),
            scale,
            self._products.rounding_for(device_matrix(reader) if reader else None, out.shape[0]),
        )

    def linear(self, out: Tensor, x: Tensor, weight: Linear) -> None:
        self._products.linear(out, x, device_matrix(weight))

    def gated_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Linear,
        activation: Activation,
        scratch: Tensor,
        reader: Linear | None = None,
    ) -> None:
        function = _cuda.Activation[activation]
        own_reader = device_matrix(reader) if reader else None
        self._products.gated_linear(out, x, device_matrix(weight), function, scratch, own_reader)

    def rope_store(self, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch) -> None:
        _cuda.rope_store(
            self._context,
            matrix(qkv),
            arguments.attention(layer),
            matrix(layer.rope),
            address(layer.query_scales, torch.float32),
            arguments.norm(layer.q_norm),
            arguments.norm(layer.k_norm),
            arguments.norm(layer.v_norm),
            layer.stores,
            arguments.cache(cache),
            arguments.batch(batch),
        )

    def attend(
        self, out: Tensor, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> None:
        if batch.spans:  # Flash attention allocates its output, and a float for each head of it.
            flash_bytes = out.nbytes + 4 * out.shape[0] * layer.heads
            self.borrowed_bytes = max(self.borrowed_bytes, flash_bytes)
        self._attention.attend(out, qkv, layer, cache, batch)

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
        tensors = self._context, matrix(out), matrix(x), matrix(gates)
        states = arguments.cache(cache), arguments.batch(batch)
        room = address(scratch, torch.uint8), scratch.nbytes
        if isinstance(layer, Mamba):
            _cuda.mamba(*tensors, arguments.mamba(layer), *states, *room)
            return
        work = DeltaNetWork(layer.key_heads, layer.value_heads, layer.key_size, layer.value_size)
        chosen = self.choices.kernel(work, arguments.longest_chunk(batch))
        chunk_tokens = CHUNK_TOKENS if chosen == "chunked_delta_net" else 0
        _cuda.delta_net(*tensors, arguments.delta_net(layer), *states, *room, chunk_tokens)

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
        tensors = self._context, matrix(x), matrix(gates)
        states = arguments.cache(cache), arguments.batch(batch), address(kept)
        room = address(scratch, torch.uint8), scratch.nbytes
        if isinstance(layer, Mamba):
            _cuda.mamba_keep(*tensors, arguments.mamba(layer), *states, *room)
        else:
            _cuda.delta_net_keep(*tensors, arguments.delta_net(layer), *states, *room)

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
        self._products.mix_experts(out, x, scores, layer, shared, batch, scratch)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Gate) -> None:
        function = _cuda.Activation[activation]
        _cuda.gate(self._context, matrix(out), matrix(x), matrix(gates), function)

    def rescore(self, logits: Tensor, x: Tensor, head: Linear, classes: int) -> None:
        _cuda.rescore(self._context, matrix(logits), matrix(x), device_matrix(head).native, classes)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        _cuda.soft_cap(self._context, matrix(logits), cap)

    def clear(self, x: Tensor) -> None:
        x.zero_()

    def take_columns(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        _cuda.take_columns(self._context, matrix(out), matrix(x), address(index))

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        _cuda.take(self._context, matrix(out), matrix(x), address(index))

    def put_rows(self, target: Tensor, index: Tensor, x: Tensor) -> None:
        _cuda.put_rows(self._context, matrix(target), address(index), matrix(x))

    def add_at(self, words: Tensor, table: Tensor, index: Tensor) -> None:
        _cuda.add_at(self._context, address(words), address(table), address(index), index.numel())

    def put(self, target: Tensor, index: Tensor, values: Tensor) -> None:
        _cuda.put(self._context, address(target), address(index), address(values), index.numel())

    def sample(self, logits: Tensor, history: Tensor, settings: RowSettings, draws: Draws) -> None:
        native = arguments.draws(draws)
        _cuda.sample(self._context, matrix(logits), matrix(history), matrix(settings), native)

    def accept(self, kept: Tensor, draws: Draws, drafts: Tensor) -> None:
        native = arguments.draws(draws)
        _cuda.accept(self._context, address(kept), native, address(drafts), drafts.numel())
