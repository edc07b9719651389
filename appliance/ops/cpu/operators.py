"""The CPU operators that every model uses. Each checks shapes, and then calls its kernel."""

import logging
import math
import timeit
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from appliance.ops.cpu.arena import Arena, huge_pages
from appliance.ops.cpu.families import FamilyOperators
from appliance.ops.cpu.native import best_build
from appliance.ops.cpu.recorder import Packed, Table, require
from appliance.ops.interface import (
    Activation,
    Attention,
    Batch,
    LayerCache,
    Linear,
    Norm,
    Quantized,
)
from appliance.ops.sampling import Draws, Result, RowSettings, Setting
from appliance.spec.kv_cache import kv_block_bytes

# For each FP4 format: the type of its scales, and how many inputs share one.
FP4_SCALES = {"nvfp4": (torch.float8_e4m3fn, 16), "mxfp4": (torch.float8_e8m0fnu, 32)}
PEAK_BYTES = 1 << 30  # this is more than a processor's last-level cache holds
PEAK_TASKS_PER_THREAD = 16
PEAK_REPEATS = 10

log = logging.getLogger(__name__)


class CpuOps(FamilyOperators):
    """Implements `Ops`. No result depends on the batch, on a prompt's chunks or on `threads`."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads: int, build: str | None = None) -> None:
        super().__init__(threads, build or _checked(best_build()))
        self._arena = Arena()

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Packed:
        scales = zeros = output_scales = None
        native, factor = self._native, 1.0
        if isinstance(weight, Quantized):
            _check_scales(weight, native.CHUNK)
            source, scales, zeros = weight.codes, weight.scales, weight.zeros
            output_scales = weight.output_scales
            layout = weight.format + ("" if zeros is None else "_zeros")
            if weight.format not in FP4_SCALES:
                # Scales are stored in float16, so they are divided until the largest is near 2**14.
                factor = 2.0 ** (math.frexp(scales.abs().max().item())[1] - 14)
        else:
            source, layout = weight, str(weight.dtype).removeprefix("torch.")
        outputs, inputs = source.shape
        groups = 1 if scales is None else scales.shape[1]
        require(inputs % native.CHUNK == 0, "inputs come in multiples of 32")
        require(inputs <= native.MAX_INPUTS, f"a matrix has at most {native.MAX_INPUTS} inputs")
        require(not gated or outputs % (2 * native.CHUNK) == 0, "gates come in multiples of 32")
        require(bias is None or bias.shape == (outputs,), "a bias has one value for each output")
        matrix = native.Matrix(
            native.Format[layout], outputs, inputs, inputs // groups, gated, factor
        )
        data = self._arena.take(matrix.size_bytes())
        by_output = [
            None if x is None else torch.empty(outputs, dtype=torch.float32).copy_(x)
            for x in (bias, output_scales)
        ]
        matrix.place(self._bytes(data), *map(self._floats, by_output))
        parts = (
            None if x is None else x.flatten().contiguous().view(torch.uint8).view(len(x), -1)
            for x in (source, scales, zeros)
        )
        self._run("pack", matrix, *map(self._bytes, parts))
        return Packed(outputs, inputs, gated, matrix, (data, *by_output))

    def pack_stack(
        self,
        weights: Sequence[Tensor | Quantized],
        biases: Sequence[Tensor] | None = None,
        *,
        gated: bool = False,
    ) -> Packed:
        pairs = zip(weights, [None] * len(weights) if biases is None else biases, strict=True)
        members = tuple(self.pack(weight, bias, gated=gated) for weight, bias in pairs)
        shapes = {(member.outputs, member.inputs) for member in members}
        require(len(shapes) == 1, "a stack has matrices of one shape")
        native = self._native.Stack()
        for member in members:
            native.append(member.native)
        return Packed(*shapes.pop(), gated, native, members, len(members))

    def embed(
        self, out: Tensor, table: Linear, history: Tensor, batch: Batch, scale: float
    ) -> None:
        require(out.shape == (len(batch.positions), table.inputs), "embed: shapes differ")
        matrix = self._matrix(table, gated=False)
        self._run(
            "embed", self._floats(out), matrix, self._ints(history), self._batch(batch), scale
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
        shape = out.shape
        require(
            shape == residual.shape and (delta is None or delta.shape == shape),
            "add_norm: shapes differ",
        )
        self._run(
            "add_norm",
            self._floats(out),
            self._floats(residual),
            self._floats(delta),
            self._norm(norm, shape[1]),
            self._norm(delta_norm, shape[1]),
            scale,
        )

    def linear(self, out: Tensor, x: Tensor, weight: Linear) -> None:
        self._multiply(out, x, weight, None)

    def gated_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Linear,
        activation: Activation,
        scratch: Tensor,
        reader: Linear | None = None,
    ) -> None:
        self._multiply(out, x, weight, activation)

    def rescore(self, logits: Tensor, x: Tensor, head: Linear, classes: int) -> None:
        require(
            logits.shape == (len(x), head.outputs)
            and x.shape[1] == head.inputs
            and classes % 16 == 0 < classes <= head.outputs,
            "rescore: shapes differ",
        )
        matrix = self._matrix(head, gated=False)
        self._run("rescore", self._floats(logits), self._floats(x), matrix, classes)

    def rope_store(self, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch) -> None:
        self._run("rope_store", *self._attention(qkv, layer, cache, batch))

    def attend(
        self, out: Tensor, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> None:
        require(out.shape == (len(qkv), layer.heads * layer.head_size), "attend: shapes differ")
        self._run("attend", self._floats(out), *self._attention(qkv, layer, cache, batch))

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        require(out.shape == (len(index), x.shape[1]), "take: shapes differ")
        self._run("take", self._floats(out), self._floats(x), self._ints(index))

    def put_rows(self, target: Tensor, index: Tensor, x: Tensor) -> None:
        require(x.shape == (len(index), target.shape[1]), "put_rows: shapes differ")
        self._run("put_rows", self._floats(target), self._ints(index), self._floats(x))

    def add_at(self, words: Tensor, table: Tensor, index: Tensor) -> None:
        require(words.shape == index.shape and words.dim() == 1, "add_at: shapes differ")
        self._run("add_at", self._ints(words), self._ints(table), self._ints(index))

    def put(self, target: Tensor, index: Tensor, values: Tensor) -> None:
        require(index.shape == values.shape, "put: shapes differ")
        self._run("put", self._ints(target), self._ints(index), self._ints(values))

    def sample(self, logits: Tensor, history: Tensor, settings: RowSettings, draws: Draws) -> None:
        count, vocabulary = logits.shape
        require(
            len(draws.rows) == len(draws.positions) == len(draws.mask_rows) == count
            and draws.results.shape == (count, Result.WORDS)
            and draws.results.is_contiguous()
            and settings.stride(0) == Setting.WORDS
            and draws.masks.shape[1] * 32 >= vocabulary,
            "sample: shapes differ",
        )
        tables = (history, settings, draws.rows, draws.positions, draws.mask_rows, draws.masks)
        self._run(
            "sample", self._floats(logits), *map(self._ints, tables), self._ints(draws.results)
        )

    def accept(self, kept: Tensor, draws: Draws, drafts: Tensor) -> None:
        require(
            drafts.shape == draws.rows.shape
            and draws.results.shape == (len(drafts), Result.WORDS)
            and draws.results.is_contiguous(),
            "accept: shapes differ",
        )
        self._run("accept", *map(self._ints, (kept, draws.rows, draws.results, drafts)))

    def measure_limits(self) -> tuple[float, float, float]:
        """Measures the peak bytes read, bfloat16 operations and int8 operations per second."""
        rows = 4 * PEAK_TASKS_PER_THREAD * self._threads
        row_bytes = PEAK_BYTES // rows // 4096 * 4096 + 320  # rows fall into different cache sets
        memory = huge_pages(rows * row_bytes).fill_(1).view(rows, row_bytes)
        bandwidths = []
        for streams in (1, 2, 4):
            self._program.peak_read(self._bytes(memory), streams)
            bandwidths.append(memory.numel() / self._best_seconds())
        tasks = PEAK_TASKS_PER_THREAD * self._threads
        bfloat16, int8 = (
            self._program.peak_multiply(tasks, is_int8) / self._best_seconds()
            for is_int8 in (False, True)
        )
        return max(bandwidths), bfloat16, int8

    def _best_seconds(self) -> float:
        return min(timeit.repeat(self._finish_program(), number=1, repeat=PEAK_REPEATS))

    def _multiply(
        self, out: Tensor, x: Tensor, weight: Linear, activation: Activation | None
    ) -> None:
        gated = activation is not None
        target, source = self._floats(out), self._floats(x)
        require(
            target[1:3] == (source[1], weight.outputs >> gated) and source[2] == weight.inputs,
            "linear: shapes differ",
        )
        code = self._native.Activation[activation or "none"]
        self._run("linear", target, source, self._matrix(weight, gated), code)

    def _attention(
        self, qkv: Tensor, layer: Attention, cache: LayerCache, batch: Batch
    ) -> tuple[Table, Any, Any, Any]:
        size, is_fp8 = layer.head_size, layer.fp8_scales is not None
        require(size % 32 == 0 and size <= self._native.MAX_HEAD_SIZE, "unsupported head size")
        require(
            len(qkv) == len(batch.positions)
            and qkv.shape[1] >= (layer.heads + 2 * layer.kv_heads * layer.stores) * size
            and (layer.sinks is None or layer.sinks.shape == (layer.heads,))
            and cache.blocks.shape[1] >= kv_block_bytes(layer.kv_heads, size, fp8=is_fp8),
            "attention: shapes differ",
        )
        native_layer = self._native.Attention(
            layer.heads,
            layer.kv_heads,
            size,
            layer.scale,
            layer.window,
            self._floats(layer.rope),
            *(self._norm(norm, size) for norm in (layer.q_norm, layer.k_norm, layer.v_norm)),
            layer.stores,
            is_fp8,
            *(layer.fp8_scales or (0, 0)),
            self._floats(layer.sinks),
            self._floats(layer.query_scales),
        )
        native_layer.bidirectional = layer.bidirectional
        return self._floats(qkv), native_layer, self._cache(cache), self._batch(batch)


def _checked(build: str) -> str:
    """Returns `build`, or plain AVX-512 in place of AMX kernels that fail a check."""
    if build != "avx512_amx" or multiplies_correctly(CpuOps(1, build)):
        return build
    log.warning("amx_unused", extra={"reason": "its matrix products differ from the reference"})
    return "avx512"


def multiplies_correctly(ops: CpuOps) -> bool:
    """Checks that bfloat16 products are right, and have the same bits in batches of every size."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 256, generator=generator).bfloat16() for rows in (200, 70))
    packed, inputs = ops.pack(weight), x.float()
    results = torch.empty(4, len(x), len(weight))
    for out, rows in zip(results, (70, 20, 16, 1), strict=True):
        for part, part_inputs in zip(
            torch.split(out, rows), torch.split(inputs, rows), strict=True
        ):
            ops.linear(part, part_inputs, packed)
    is_right = torch.allclose(results[0], inputs @ weight.float().T, rtol=0, atol=1e-3)
    return is_right and bool((results == results[0]).all())


def _check_scales(weight: Quantized, chunk: int) -> None:
    (outputs, inputs), groups = weight.codes.shape, weight.scales.shape[1]
    dtype, group = FP4_SCALES.get(weight.format, (torch.float32, inputs // groups // chunk * chunk))
    require(
        groups * group == inputs,
        "groups of inputs are 16 long in nvfp4, 32 in mxfp4, and otherwise a multiple of 32",
    )
    require(weight.scales.dtype == dtype, f"the scales of {weight.format} are {dtype}")
    require(
        len(weight.scales) == outputs
        and (weight.zeros is None or weight.zeros.shape == weight.scales.shape)
        and (weight.output_scales is None or weight.output_scales.shape == (outputs,)),
        "scales and zeros have a row for each output",
    )
