"""Counts the bytes and operations that a model's step needs at the least, and the time for them."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.bench.limits import Limits
from appliance.bench.workloads import Workload
from appliance.config import Quantization
from appliance.spec import ModelSpec
from appliance.spec.blocks import AttentionSpec, BlockSpec, ExpertsSpec, MatrixSpec, parts
from appliance.spec.kv_cache import blocks_for

Bottleneck = Literal["memory", "matmul", "host link"]


class Work(Struct, frozen=True):
    read_bytes: float
    operations: float  # in floating point of 16 bits or more
    narrow_operations: float  # in int8 on a CPU, and in FP8 on a GPU
    loaded_bytes: float = 0  # from the host tier

    def seconds(self, limits: Limits) -> dict[Bottleneck, float]:
        """Returns the time for which each resource would be busy at its limit."""
        narrow_seconds = self.narrow_operations / limits.narrow_matmul_rate
        return {
            "memory": self.read_bytes / limits.memory_bandwidth,
            "matmul": self.operations / limits.matmul_rate + narrow_seconds,
            "host link": self.loaded_bytes / limits.host_bandwidth,
        }

    def least_seconds(self, limits: Limits) -> float:
        """The resources can work at the same time, so the busiest one decides."""
        return max(self.seconds(limits).values())

    def busiest_resource(self, limits: Limits) -> Bottleneck:
        seconds = self.seconds(limits)
        return max(seconds, key=seconds.__getitem__)


class Roofline:
    """The least work for one model. `cpu_dtype` is the served dtype on a CPU, and None on a GPU.

    It counts the weights, the cache and attention. It assumes that tokens choose their experts
    uniformly, so a model with a few popular experts can read less.
    """

    def __init__(
        self, spec: ModelSpec, quantization: Quantization = "none", cpu_dtype: str | None = None
    ) -> None:
        self._spec, self._quantization, self._on_cpu = spec, quantization, cpu_dtype is not None
        # A step reads only a few rows of the embeddings, unless they are also the output head.
        embedding = replace(spec.embedding, borrowed=spec.head is not None)
        read = replace(spec, embedding=embedding, layer_embedding=None)

        def weight_bytes(*blocks: BlockSpec) -> int:
            return replace(read, blocks=blocks).weight_bytes(quantization, cpu_dtype)

        self._weight_bytes, head_bytes = weight_bytes(*spec.blocks), weight_bytes()
        self._expert_bytes = [
            (part, weight_bytes(BlockSpec(None, next(part.experts()))) - head_bytes)
            for part in parts(spec.blocks)
            if isinstance(part, ExpertsSpec)
        ]
        self._kinds = spec.cache_kinds()
        self._head_operations = self._operations([(spec.head or spec.embedding, 1)])
        self._token_operations = self._operations(list(_matrices(spec.blocks)))

    def step(self, streams: int, context: int, tokens: int = 1) -> Work:
        """Returns the work of adding `tokens` to each of `streams` sequences of that context."""
        total = streams * tokens
        unvisited_bytes = sum(
            size * experts.count * (1 - experts.chosen / experts.count) ** total
            for experts, size in self._expert_bytes
        )
        read_bytes = self._weight_bytes - unvisited_bytes + streams * self.cache_bytes(context)
        wide, narrow = (
            total * body + streams * head
            for body, head in zip(self._token_operations, self._head_operations, strict=True)
        )
        return Work(
            read_bytes, wide + streams * self._attention_operations(context, tokens), narrow
        )

    def prefill(self, workload: Workload) -> Work:
        return self.step(workload.streams, workload.cached_tokens, workload.prompt_tokens)

    def decode_step(self, workload: Workload) -> Work:
        """Returns the work of the workload's average decode step."""
        context = workload.cached_tokens + workload.prompt_tokens + workload.new_tokens // 2
        return self.step(workload.streams, context)

    def cache_bytes(self, context: int) -> int:
        """Returns the size of the KV and recurrent state that a sequence needs to continue."""
        end = blocks_for(context)
        return sum(kind.block_bytes * (end - kind.first_needed(end)) for kind in self._kinds)

    def _attention_operations(self, context: int, tokens: int) -> float:
        """Each pair of a query and a key that it sees takes two dot products for each head."""

        def pairs(length: int, window: int) -> float:
            growing = min(length, window or length)
            return growing * (growing + 1) / 2 + (length - growing) * window

        return sum(
            4
            * body.heads
            * body.head_size
            * (pairs(context + tokens, body.window) - pairs(context, body.window))
            for body in (block.body for block in self._spec.blocks)
            if isinstance(body, AttentionSpec)
        )

    def _operations(self, matrices: list[tuple[MatrixSpec, int]]) -> tuple[int, int]:
        """Returns the wide and the narrow operations that one token takes in these matrices."""
        totals = [0, 0]
        for matrix, uses in matrices:
            form = self._spec.format_of(matrix, self._quantization)
            is_narrow = bool(form and (form.kind != "fp8" if self._on_cpu else form.rounds_inputs))
            totals[is_narrow] += 2 * uses * matrix.inputs * matrix.outputs
        return totals[False], totals[True]


def _matrices(spec: object, uses: int = 1) -> Iterator[tuple[MatrixSpec, int]]:
    """Yields each matrix with the number of its kind that one token is multiplied by."""
    for part in parts(spec):
        if isinstance(part, ExpertsSpec):
            yield from _matrices(next(part.experts()), part.chosen)
        elif isinstance(part, MatrixSpec):
            yield part, uses
