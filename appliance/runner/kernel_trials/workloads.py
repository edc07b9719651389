"""Each kind of work that a model has, on made-up values of its real shapes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from appliance.capacity.pools import Capacity
from appliance.config import Quantization
from appliance.model.loader.matrices import split_by_format
from appliance.ops.choices import (
    AttentionWork,
    DeltaNetWork,
    ExpertsWork,
    Form,
    KernelChoices,
    MatrixWork,
    Work,
)
from appliance.ops.interface import Attention, DeltaNet, Experts, Linear, Quantized
from appliance.runner.kernel_checks.inputs import Inputs
from appliance.spec import ModelSpec
from appliance.spec.blocks import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    MatrixSpec,
    MlpSpec,
    parts,
)
from appliance.spec.kv_cache import blocks_for, kv_block_bytes

PRODUCT_TOKENS = (1, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 4096)
CHUNK_TOKENS = (32, 128, 512, 4096)
CACHED_TOKENS = 8192  # before a chunk of up to 512; a longer one begins its prompt
MOST_HEAD_OUTPUTS = 32_768  # an output head is cut to this, as its time only grows with the rest
# A run goes through copies of a matrix, so that it finds none of them in the GPU's cache.
COLD_BYTES = 160 << 20
MOST_COPIES = 64
# Values repeat after so many rows. These are primes, so no tile's size hides a wrong index.
_WEIGHT_ROWS, _TOKEN_ROWS = 251, 61


@dataclass(frozen=True, slots=True)
class Run:
    enqueue: Callable[[], None]
    result: Tensor
    repeats: int = 1  # of the work, in one `enqueue`
    capturable: bool = True


Runs = Callable[[int], Run]  # by the number of tokens


@dataclass(frozen=True, slots=True)
class Workload:
    work: Work
    ladder: tuple[int, ...]  # the numbers of tokens to time
    allocate: Callable[[Inputs], Runs]
    in_fp8: MatrixWork | None = None  # the same work, if it may use FP8 arithmetic

    def runs(self, given: Inputs) -> Runs:
        """Allocates the weights. A run's values depend only on the seed and on its size."""
        make_run = self.allocate(given)

        def run(tokens: int) -> Run:
            given.reseed(tokens)
            return make_run(tokens)

        return run


def workloads_of(
    spec: ModelSpec, quantization: Quantization, limits: Capacity, choices: KernelChoices
) -> list[Workload]:
    """One for each shape."""
    max_tokens, max_context = limits.max_step_tokens, limits.max_context
    products = _up_to(PRODUCT_TOKENS, max_tokens)

    def form_of(matrix: MatrixSpec) -> tuple[Form, int]:
        """With its number of groups."""
        form = spec.format_of(matrix, quantization)
        if form is None:
            return "dense", 1
        return form.kind, matrix.inputs // form.loaded_group(matrix.inputs)

    def pieces_of(matrix: MatrixSpec) -> tuple[MatrixSpec, ...]:
        return split_by_format(matrix, spec.source_formats(matrix, quantization))

    def product(part: MatrixSpec) -> Workload:
        form, groups = form_of(part)
        matrix = MatrixWork(form, part.outputs, part.inputs, part.gated)
        fits = choices.can_multiply_in_fp8(part.outputs, part.inputs, groups)
        # Logits are float32, which FP8 arithmetic does not give.
        rounds = fits and spec.rounds_inputs(part, quantization) and part.role != "vocabulary"
        in_fp8 = matrix._replace(form="fp8 by rows") if rounds else None
        is_head = part.role == "vocabulary"
        timed = matrix._replace(outputs=min(part.outputs, MOST_HEAD_OUTPUTS)) if is_head else matrix
        return Workload(matrix, products, partial(_matrix, timed, groups, rounds), in_fp8)

    def each() -> Iterator[Workload]:
        context = min(max_context, max(CACHED_TOKENS + 512, *CHUNK_TOKENS))
        chunks = _up_to(CHUNK_TOKENS, min(max_tokens, max_context))
        for part in [*parts(spec.blocks), spec.head or spec.embedding]:
            if isinstance(part, MatrixSpec):
                yield from map(product, pieces_of(part))
            elif isinstance(part, ExpertsSpec):
                mlp = next(part.experts())
                forms = form_of(mlp.gate_up), form_of(mlp.down)
                sizes = part.count, part.chosen, mlp.down.outputs, mlp.down.inputs
                experts = ExpertsWork(forms[1][0], *sizes)
                yield Workload(experts, products, partial(_experts, experts, mlp, forms))
        for body in (block.body for block in spec.blocks):
            if isinstance(body, AttentionSpec):
                shape = body.heads, body.kv_heads, body.head_size
                heads = AttentionWork(*shape, body.window, body.fp8_cache)
                yield Workload(heads, chunks, partial(_attention, heads, context))
            elif isinstance(body, DeltaNetSpec):
                net = DeltaNetWork(body.key_heads, body.value_heads, body.key_size, body.value_size)
                yield Workload(net, chunks, partial(_delta_net, net))

    return list({(type(load.work), load.work): load for load in each()}.values())


def _up_to(ladder: tuple[int, ...], most: int) -> tuple[int, ...]:
    return tuple(sorted({min(tokens, most) for tokens in ladder}))


def _cycle(given: Inputs, count: int, period: int) -> Tensor:
    return (torch.arange(count) % period).to(given.ops.device)


def _activations(given: Inputs, tokens: int, width: int) -> Tensor:
    pattern = given.fp8_activations(_TOKEN_ROWS, width).to(given.ops.device, given.ops.dtype)
    return pattern[_cycle(given, tokens, _TOKEN_ROWS)]


def _weights(
    given: Inputs, form: Form, outputs: int, inputs: int, groups: int
) -> Callable[[], Tensor | Quantized]:
    """Gives copies of one matrix, on the device."""
    rows = _cycle(given, outputs, _WEIGHT_ROWS)
    if form == "dense":
        values = (given.normal(_WEIGHT_ROWS, inputs) * inputs**-0.5).to(
            rows.device, given.ops.dtype
        )
        return lambda: values[rows]
    codes = given.quantized(_WEIGHT_ROWS, inputs, "fp8" if form == "fp8 by rows" else form, groups)
    return partial(codes.take, rows)


def _matrix(work: MatrixWork, groups: int, rounds_inputs: bool, given: Inputs) -> Runs:
    ops, outputs = given.ops, work.outputs
    copy = _weights(given, work.form, outputs, work.inputs, groups)
    size_bytes = outputs * work.inputs * {"dense": 2, "int8": 1, "fp8": 1}.get(work.form, 0.5)
    copies = []
    for _ in range(min(int(COLD_BYTES / size_bytes) + 1, MOST_COPIES) if given.device else 1):
        weight = copy()
        if isinstance(weight, Quantized):
            weight = replace(weight, rounds_inputs=rounds_inputs)
        copies.append(ops.pack(weight, gated=work.gated))
    normed, residual, norm = given.blank(1, 1024), given.floats(1, 1024), given.norm(1024)

    def run(tokens: int) -> Run:
        x = _activations(given, tokens, work.inputs)
        wide = given.blank(tokens, outputs, torch.float32 if outputs % 32 else None)
        out = given.blank(tokens, outputs // 2) if work.gated else wide

        def enqueue() -> None:
            for weight in copies:
                ops.add_norm(normed, residual, None, norm)  # as in a step, a small kernel is first
                if work.gated:
                    ops.gated_linear(out, x, weight, "silu", wide)
                else:
                    ops.linear(out, x, weight)

        return Run(enqueue, out, len(copies))

    return run


def _experts(
    work: ExpertsWork, mlp: MlpSpec, forms: Sequence[tuple[Form, int]], given: Inputs
) -> Runs:
    ops, routings = given.ops, min(4, MOST_COPIES)

    def stack(matrix: MatrixSpec, form: Form, groups: int) -> Linear:
        weight = _weights(given, form, matrix.outputs, matrix.inputs, groups)()
        return ops.pack_stack([weight] * work.experts, gated=matrix.gated)

    stacks = stack(mlp.gate_up, *forms[0]), stack(mlp.down, *forms[1])
    layer = Experts(*stacks, work.experts, work.chosen, mlp.activation)

    def run(tokens: int) -> Run:
        x, out = _activations(given, tokens, work.hidden), given.blank(tokens, work.hidden)
        batch, scratch = given.batch([(0, tokens)]), given.garbage(ops.scratch_bytes(layer, tokens))
        all_scores = [given.floats(tokens, work.experts) for _ in range(routings)]

        def enqueue() -> None:
            for scores in all_scores:
                ops.mix_experts(out, x, scores, layer, None, batch, scratch)

        return Run(enqueue, out, routings)

    return run


def _attention(work: AttentionWork, context: int, given: Inputs) -> Runs:
    kv_heads, size, width = work.kv_heads, work.head_size, work.heads * work.head_size
    layer = Attention(work.heads, kv_heads, size, size**-0.5, work.window)
    layer = replace(layer, fp8_scales=(0, 0) if work.fp8 else None)
    cache = given.cache(1, blocks_for(context), kv_block_bytes(kv_heads, size, fp8=work.fp8))
    # No key repeats, and each query singles out a few: else leaving some out would not show.
    past, everything = given.activations(context, 3 * kv_heads * size), given.batch([(0, context)])
    given.ops.rope_store(past, replace(layer, heads=kv_heads), cache, everything)

    def run(tokens: int) -> Run:
        cached = min(CACHED_TOKENS, context - tokens) if tokens <= 512 else 0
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
