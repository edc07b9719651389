"""The parts that a decoder is made of, each with the checkpoint's names for its tensors.

A model is a list of residual blocks. The checkpoint check, the memory plan and the loader all walk
this one description. Names lack the prefix of the text model, such as `model.language_model.`.
"""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.spec.kv_cache import kv_block_bytes

Activation = Literal["silu", "gelu_tanh"]
# "relu2" is `relu(up) ** 2`, with no gate. "clamped_swiglu" is only for experts.
MlpActivation = Activation | Literal["relu2", "clamped_swiglu"]


class Source(Struct, frozen=True):
    """A linear module of the checkpoint, or some of its rows."""

    module: str
    outputs: int
    rows: tuple[int, ...] = ()  # the rows to take, in order; if empty, all are taken

    @property
    def height(self) -> int:
        return len(self.rows) or self.outputs


class MatrixSpec(Struct, frozen=True):
    """A matrix as the kernels get it, which is its sources stacked by rows."""

    sources: tuple[Source, ...]
    inputs: int
    bias: bool = False
    gated: bool = False  # its rows are those of a gate, then of an up projection
    # The role limits how far `model.quantization` goes. "scores" always has 16 bits.
    role: Literal["body", "qkv", "vocabulary", "scores"] = "body"
    borrowed: bool = False  # a draft uses its target's copy, so the matrix is not loaded again

    @property
    def outputs(self) -> int:
        return sum(source.height for source in self.sources)


class VectorSpec(Struct, frozen=True):
    """A small tensor, which is kept in float32."""

    name: str
    shape: tuple[int, ...]


class NormSpec(Struct, frozen=True):
    """An RMSNorm whose weight is `(stored[order] + offset) * factor`, or `factor` with no name."""

    name: str | None
    width: int
    eps: float
    offset: float = 0.0
    factor: float = 1.0
    order: tuple[int, ...] = ()

    @property
    def stored(self) -> VectorSpec | None:
        return VectorSpec(self.name, (self.width,)) if self.name else None


class RopeSpec(Struct, frozen=True):
    frequencies: tuple[float, ...]  # in radians per position, for each pair that is rotated
    magnitude: float = 1.0
    # LongRoPE uses these frequencies instead if the context is longer than `short_context`.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0
    first_position: int = 0  # this offset is added to every position

    def frequencies_for(self, context: int) -> tuple[float, ...]:
        is_long = self.long_frequencies and context > self.short_context
        return self.long_frequencies if is_long else self.frequencies


class QueryGrowthSpec(Struct, frozen=True):
    """A query at position p is multiplied by `1 + rate * log(1 + p // period)`."""

    rate: float
    period: int


class AttentionSpec(Struct, frozen=True):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # 0 is no limit
    rope: RopeSpec | None
    qkv: MatrixSpec
    output: MatrixSpec
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    v_norm: NormSpec | None = None
    gated: bool = False  # `qkv` ends with a sigmoid gate for each value of the result
    borrows: int | None = None  # the block whose cache this one reads; `qkv` then has only queries
    fp8_cache: bool = False
    sinks: VectorSpec | None = None
    query_growth: QueryGrowthSpec | None = None
    bidirectional: bool = False  # an image token attends to all the tokens of its tile

    @property
    def module(self) -> str:
        return self.output.sources[0].module.removesuffix(".o_proj")

    @property
    def block_bytes(self) -> int:
        return kv_block_bytes(self.kv_heads, self.head_size, fp8=self.fp8_cache)


class DeltaNetSpec(Struct, frozen=True):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    qkvz: MatrixSpec
    gates: MatrixSpec
    output: MatrixSpec
    taps: VectorSpec  # [channels, 1, taps]
    log_decay: VectorSpec
    decay_bias: VectorSpec
    norm: NormSpec

    @property
    def block_bytes(self) -> int:
        channels, _, taps = self.taps.shape
        return 4 * (self.value_heads * self.key_size * self.value_size + (taps - 1) * channels)


class MambaSpec(Struct, frozen=True):
    heads: int
    groups: int
    head_size: int
    state_size: int
    xbcz: MatrixSpec
    steps: MatrixSpec
    output: MatrixSpec
    taps: VectorSpec  # [channels, 1, taps]
    taps_bias: VectorSpec | None
    log_decay: VectorSpec
    step_bias: VectorSpec
    skip: VectorSpec
    norm: NormSpec

    @property
    def block_bytes(self) -> int:
        channels, _, taps = self.taps.shape
        return 4 * (self.heads * self.head_size * self.state_size + (taps - 1) * channels)


class MlpSpec(Struct, frozen=True):
    gate_up: MatrixSpec
    down: MatrixSpec
    activation: MlpActivation

    @classmethod
    def named(
        cls, module: str, hidden: int, width: int, activation: MlpActivation, bias: bool = False
    ) -> "MlpSpec":
        gated = activation != "relu2"
        gate, up = Source(f"{module}.gate_proj", width), Source(f"{module}.up_proj", width)
        gate_up = MatrixSpec((gate, up) if gated else (up,), hidden, bias, gated)
        down = MatrixSpec((Source(f"{module}.down_proj", hidden),), width, bias)
        return cls(gate_up, down, activation)

    def fused(self, module: str, rows: tuple[int, ...] = ()) -> "MlpSpec":
        """Returns this MLP with its gate and its up projection stored in one module."""
        source = Source(module, self.gate_up.outputs, rows)
        return replace(self, gate_up=replace(self.gate_up, sources=(source,)))


class LatentSpec(Struct, frozen=True):
    """Projections into the narrower space that experts work in, and out of it."""

    into: MatrixSpec
    output: MatrixSpec


class ExpertsSpec(Struct, frozen=True):
    """See `appliance.ops.interface.Experts`."""

    module: str
    count: int
    chosen: int
    width: int
    activation: MlpActivation
    router: MatrixSpec  # a row for each expert, then perhaps one that gates `shared`
    normalize: bool = True
    scales: VectorSpec | None = None
    factor: float = 1.0  # a scale that all experts have
    choice_bias: VectorSpec | None = None
    shared: MlpSpec | None = None
    latent: LatentSpec | None = None
    bias: bool = False
    interleaved: bool = False  # in a fused module, rows of the gate and the up projection alternate

    def experts(self, *, fused: bool = False) -> Iterator[MlpSpec]:
        hidden = self.latent.into.outputs if self.latent else self.router.inputs
        rows = range(2 * self.width if self.interleaved else 0)
        order = (*rows[0::2], *rows[1::2])
        for index in range(self.count):
            module = f"{self.module}.{index}"
            mlp = MlpSpec.named(module, hidden, self.width, self.activation, self.bias)
            yield mlp.fused(f"{module}.gate_up_proj", order) if fused else mlp


class ParallelSpec(Struct, frozen=True):
    """An MLP and experts that run in parallel, each with norms of its own before and after."""

    mlp: MlpSpec
    experts: ExpertsSpec
    router_norm: NormSpec
    experts_norm: NormSpec
    mlp_post_norm: NormSpec
    experts_post_norm: NormSpec


class LayerInputSpec(Struct, frozen=True):
    """Feeds a layer its slice of `LayerEmbeddingSpec`, through a gate."""

    index: int
    gate: MatrixSpec
    output: MatrixSpec
    activation: Activation


class LayerEmbeddingSpec(Struct, frozen=True):
    """Each layer's input: `(table[token] * table_scale + norm(projection(embedding))) / √2`."""

    table: MatrixSpec
    table_scale: float
    projection: MatrixSpec
    norm: NormSpec  # over each layer's slice


Body = (
    AttentionSpec | DeltaNetSpec | MambaSpec | MlpSpec | ExpertsSpec | ParallelSpec | LayerInputSpec
)


class BlockSpec(Struct, frozen=True):
    """`residual = (residual + post_norm(body(norm(residual)))) * scale`"""

    norm: NormSpec | None
    body: Body
    post_norm: NormSpec | None = None
    scale: VectorSpec | None = None


def parts(spec: object) -> Iterator[MatrixSpec | VectorSpec | ExpertsSpec]:
    """Yields the matrices, vectors and experts that a spec, or a part of one, has to load."""
    match spec:
        case MatrixSpec(borrowed=False) | VectorSpec():
            yield spec
        case NormSpec(stored=VectorSpec() as stored):
            yield stored
        case Struct():
            for field in spec.__struct_fields__:
                yield from parts(getattr(spec, field))
            if isinstance(spec, ExpertsSpec):
                yield spec
        case (AttentionSpec(), *_):
            pass  # `ModelSpec.draft_attention` only reserves cache for the layers of a draft
        case (Struct(), *_) | (tuple(), *_):
            for each in spec:
                yield from parts(each)


def count_weights(spec: object) -> int:
    return sum(
        math.prod(part.shape) if isinstance(part, VectorSpec) else part.outputs * part.inputs
        for part in tensors(spec)
    )


def active_weights(spec: object) -> int:
    """Returns how many weights of matrices one token is multiplied by in this part of a model."""
    return sum(
        part.chosen * active_weights(next(part.experts()))
        if isinstance(part, ExpertsSpec)
        else part.outputs * part.inputs
        for part in parts(spec)
        if not isinstance(part, VectorSpec)
    )


def tensors(spec: object) -> Iterator[MatrixSpec | VectorSpec]:
    """Yields what `parts` does, but with each expert's matrices in place of the experts."""
    for part in parts(spec):
        if isinstance(part, ExpertsSpec):
            for expert in part.experts():
                yield from (expert.gate_up, expert.down)
        else:
            yield part
