"""Builds each kind of work that a model has, at its real shapes and with made-up values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.capacity.pools import Capacity
from appliance.config import CandidateKernel, Quantization
from appliance.model.loader.matrices import split_by_format
from appliance.ops.choices import (
    MATVEC_TOKENS_PER_EXPERT,
    ROUNDING_KERNELS,
    AttentionWork,
    DeltaNetWork,
    ExpertsWork,
    Form,
    KernelChoices,
    MatrixWork,
    Work,
)
from appliance.ops.interface import Attention, DeltaNet, Experts, Linear, Ops, Quantized
from appliance.runner.devices.interface import Device
from appliance.runner.kernel_checks.inputs import Inputs
from appliance.runner.kernel_checks.products import fp4_activations
from appliance.spec import ModelSpec
from appliance.spec.blocks import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    MatrixSpec,
    MlpActivation,
    parts,
)
from appliance.spec.kv_cache import blocks_for, kv_block_bytes

PRODUCT_TOKENS = (1, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 4096)
CHUNK_TOKENS = (32, 128, 512, 4096)
CACHED_TOKENS = 8192  # These precede a chunk of up to 512 tokens. A longer one begins its prompt.
MOST_HEAD_OUTPUTS = 32_768  # An output head is cut to this, as its time only grows with the rest.
# A run goes through copies of a matrix, so that it finds none of them in the GPU's cache.
COLD_BYTES = 160 << 20
MOST_COPIES = 64
# Values repeat after so many rows. These are primes, so no tile's size hides a wrong index.
_WEIGHT_ROWS, _TOKEN_ROWS, _DISTINCT_EXPERTS = 251, 61, 3


@dataclass(frozen=True, slots=True)
class Run:
    enqueue: Callable[[], None]
    result: Tensor
    repeats: int = 1  # One `enqueue` does the work this many times.
    capturable: bool = True


Runs = Callable[[int], Run]  # This makes the run for a number of tokens.


@dataclass(frozen=True, slots=True)
class TrialWorkload:
    work: Work
    ladder: tuple[int, ...]  # These are the numbers of tokens to time.
    allocate: Callable[[Inputs], Runs]
    # These are its matrices, if the checkpoint and the GPU allow their inputs to be rounded.
    roundable: tuple[MatrixWork, ...] = ()

    @property
    def rounding_kernel(self) -> CandidateKernel | None:
        return ROUNDING_KERNELS[self.roundable[0].form] if self.roundable else None

    def runs(self, ops: Ops, device: Device | None) -> Runs:
        """Allocates the weights. A run's values depend only on the seed and on its size."""
        given = Inputs(ops, device, ops.dtype, seed=0)
        make_run = self.allocate(given)

        def run(tokens: int) -> Run:
            given.reseed(tokens)
            return make_run(tokens)

        return run


class _MatrixShape(NamedTuple):
    work: MatrixWork
    groups: int
    rounds_inputs: bool


def workloads_of(
    spec: ModelSpec, quantization: Quantization, limits: Capacity, choices: KernelChoices
) -> list[TrialWorkload]:
    """Returns one workload for each distinct shape of work in the model."""
    max_tokens, max_context = limits.max_step_tokens, limits.max_context

    def shape_of(matrix: MatrixSpec, *, in_experts: bool = False) -> _MatrixShape:
        form = spec.format_of(matrix, quantization)
        work = MatrixWork(
            form.kind if form else "dense", matrix.outputs, matrix.inputs, matrix.gated
        )
        if form is None:
            return _MatrixShape(work, 1, rounds_inputs=False)
        groups = matrix.inputs // form.loaded_group(matrix.inputs)
        rounds = form.rounds_inputs and matrix.role != "vocabulary"  # Logits stay precise.
        fits = choices.can_round(work, groups, in_experts=in_experts)
        return _MatrixShape(work, groups, rounds and fits)

    def product(matrix: MatrixSpec) -> TrialWorkload:
        shape, is_head = shape_of(matrix), matrix.role == "vocabulary"
        work, ladder = shape.work, _up_to(PRODUCT_TOKENS, max_tokens)
        if is_head:
            shape = shape._replace(work=work._replace(outputs=min(work.outputs, MOST_HEAD_OUTPUTS)))
        allocate = partial(_matrix, shape, is_head or matrix.role == "scores")
        return TrialWorkload(work, ladder, allocate, (work,) * shape.rounds_inputs)

    def mixture(layer: ExpertsSpec) -> TrialWorkload:
        mlp = next(layer.experts())
        gate_up, down = (shape_of(matrix, in_experts=True) for matrix in (mlp.gate_up, mlp.down))
        sizes = layer.count, layer.chosen, mlp.down.outputs, mlp.down.inputs
        work = ExpertsWork((gate_up.work.form, down.work.form), *sizes)
        last_matvec = MATVEC_TOKENS_PER_EXPERT * layer.count // layer.chosen
        ladder = _up_to((*PRODUCT_TOKENS, min(last_matvec, max(PRODUCT_TOKENS))), max_tokens)
        rounds = gate_up.rounds_inputs and down.rounds_inputs
        allocate = partial(_experts, work, gate_up, down, layer.activation)
        return TrialWorkload(work, ladder, allocate, (gate_up.work, down.work) * rounds)

    def each() -> Iterator[TrialWorkload]:
        context = min(max_context, max(CACHED_TOKENS + 512, *CHUNK_TOKENS))
        chunks = _up_to(CHUNK_TOKENS, min(max_tokens, max_context))
        for part in [*parts(spec.blocks), spec.head or spec.embedding]:
            if isinstance(part, MatrixSpec):
                pieces = split_by_format(part, spec.source_formats(part, quantization))
                yield from map(product, pieces)
            elif isinstance(part, ExpertsSpec):
                yield mixture(part)
        for body in (block.body for block in spec.blocks):
            if isinstance(body, AttentionSpec):
                shape = body.heads, body.kv_heads, body.head_size
                heads = AttentionWork(*shape, body.window, body.fp8_cache)
                yield TrialWorkload(heads, chunks, partial(attention_runs, heads, context))
            elif isinstance(body, DeltaNetSpec):
                net = DeltaNetWork(body.key_heads, body.value_heads, body.key_size, body.value_size)
                yield TrialWorkload(net, chunks, partial(_delta_net, net))

    return list({(type(load.work), load.work): load for load in each()}.values())


def _up_to(ladder: tuple[int, ...], most: int) -> tuple[int, ...]:
    return tuple(sorted({min(tokens, most) for tokens in ladder}))


def _cycle(given: Inputs, count: int, period: int) -> Tensor:
    return (torch.arange(count) % period).to(given.ops.device)


def _activations(given: Inputs, tokens: int, width: int, form: Form = "fp8") -> Tensor:
    """Returns values that lose nothing if a product of this form rounds them."""
    make = partial(fp4_activations, given) if form == "nvfp4" else given.fp8_activations
    pattern = make(_TOKEN_ROWS, width).to(given.ops.device, given.ops.dtype)
    return pattern[_cycle(given, tokens, _TOKEN_ROWS)]


def _weights(given: Inputs, shape: _MatrixShape) -> Callable[[], Tensor | Quantized]:
    """Returns a function that makes copies of one matrix, on the device."""
    form, outputs, inputs, *_ = shape.work
    rows = _cycle(given, outputs, _WEIGHT_ROWS)
    if form == "dense":
        values = given.normal(_WEIGHT_ROWS, inputs) * inputs**-0.5
        return partial(values.to(rows.device, given.ops.dtype).index_select, 0, rows)
    codes = given.quantized(_WEIGHT_ROWS, inputs, form, shape.groups)
    return partial(replace(codes, rounds_inputs=shape.rounds_inputs).take, rows)


def _matrix(shape: _MatrixShape, gives_float32: bool, given: Inputs) -> Runs:
    ops, work, copy = given.ops, shape.work, _weights(given, shape)
    size_bytes = work.outputs * work.inputs * {"dense": 2, "int8": 1, "fp8": 1}.get(work.form, 0.5)
    count = min(int(COLD_BYTES / size_bytes) + 1, MOST_COPIES) if given.device else 1
    copies = [ops.pack(copy(), gated=work.gated) for _ in range(count)]
    normed, residual, norm = given.blank(1, 1024), given.floats(1, 1024), given.norm(1024)

    def run(tokens: int) -> Run:
        x = _activations(given, tokens, work.inputs, work.form)
        wide = given.blank(tokens, work.outputs, torch.float32 if gives_float32 else None)
        out = given.blank(tokens, work.outputs // 2) if work.gated else wide

        def enqueue() -> None:
            for weight in copies:
                ops.add_norm(
                    normed, residual, None, norm
                )  # In a step, too, a small kernel is first.
                if work.gated:
                    ops.gated_linear(out, x, weight, "silu", wide)
                else:
                    ops.linear(out, x, weight)

        return Run(enqueue, out, len(copies))

    return run


def _experts(
    work: ExpertsWork,
    gate_up: _MatrixShape,
    down: _MatrixShape,
    activation: MlpActivation,
    given: Inputs,
) -> Runs:
    ops, routings = given.ops, min(4, MOST_COPIES)

    def stack(shape: _MatrixShape) -> Linear:
        """The experts differ, so that a kernel which reads the wrong one is found out."""
        few = [_weights(given, shape)() for _ in range(min(_DISTINCT_EXPERTS, work.experts))]
        weights = [few[index % len(few)] for index in range(work.experts)]
        return ops.pack_stack(weights, gated=shape.work.gated)

    layer = Experts(stack(gate_up), stack(down), work.experts, work.chosen, activation)

    def run(tokens: int) -> Run:
        x, out = _activations(given, tokens, work.hidden), given.blank(tokens, work.hidden)
        batch, scratch = given.batch([(0, tokens)]), given.garbage(ops.scratch_bytes(layer, tokens))
        all_scores = [given.floats(tokens, work.experts) for _ in range(routings)]

        def enqueue() -> None:
            for scores in all_scores:
                ops.mix_experts(out, x, scores, layer, None, batch, scratch)

        return Run(enqueue, out, routings)

    return run


def attention_runs(
    work: AttentionWork, context: int, given: Inputs, cached_tokens: int = 0
) -> Runs:
    """Every chunk follows `cached_tokens`. Without them, only the shorter chunks have a past."""
    kv_heads, size, width = work.kv_heads, work.head_size, work.heads * work.head_size
    layer = Attention(work.heads, kv_heads, size, size**-0.5, work.window)
    layer = replace(layer, fp8_scales=(0, 0) if work.fp8 else None)
    cache = given.cache(1, blocks_for(context), kv_block_bytes(kv_heads, size, fp8=work.fp8))
    # No key repeats and each query attends to only a few, so that a key which is left out shows.
    past, everything = given.activations(context, 3 * kv_heads * size), given.batch([(0, context)])
    given.ops.rope_store(past, replace(layer, heads=kv_heads), cache, everything)

    def run(tokens: int) -> Run:
        cached = cached_tokens or (min(CACHED_TOKENS, context - tokens) if tokens <= 512 else 0)
        pattern = 3 * given.activations(_TOKEN_ROWS, width)
        queries, out = pattern[_cycle(given, tokens, _TOKEN_ROWS)], given.blank(tokens, width)
        attend = partial(
            given.ops.attend, out, queries, layer, cache, given.batch([(cached, tokens)])
        )
        return Run(attend, out, capturable=False)

    return run


def _delta_net(work: DeltaNetWork, given: Inputs) -> Runs:
    ops, width = given.ops, work.value_heads * work.value_size
    channels = 2 * work.key_heads * work.key_size + width
    decay = (-given.normal(work.value_heads).exp() / 16).to(ops.device)
    taps, norm = given.floats(4, channels), given.norm(work.value_size)
    layer = DeltaNet(*work, taps, decay, given.floats(work.value_heads), norm)
    cache = given.cache(1, 1, 4 * (width * work.key_size + 3 * channels))

    def run(tokens: int) -> Run:
        x, out = _activations(given, tokens, channels + width), given.blank(tokens, width)
        gates, batch = given.floats(tokens, 2 * work.value_heads), given.batch([(0, tokens)])
        scratch = given.garbage(ops.scratch_bytes(layer, tokens))
        return Run(partial(ops.recur, out, x, gates, layer, cache, batch, scratch), out)

    return run
