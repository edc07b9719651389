"""ModelSpec: a whole model, and the memory that its weights and its cache take."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.config import CacheType, Quantization
from appliance.errors import ConfigError
from appliance.spec.blocks import (
    AttentionSpec,
    BlockSpec,
    Body,
    DeltaNetSpec,
    ExpertsSpec,
    LayerEmbeddingSpec,
    MambaSpec,
    MatrixSpec,
    NormSpec,
    VectorSpec,
    parts,
)
from appliance.spec.encoder import VisionSpec
from appliance.spec.formats import Format, Formats
from appliance.spec.kv_cache import CacheKind, FullAttention, Recurrent, SlidingWindow
from appliance.spec.tensor_names import is_of_encoder

# These are the formats that `appliance.model.loader.quantize` produces.
_AT_LOAD = {
    "int8": Format("int8", 128),
    "int4": Format("int4", 32),
    "fp8": Format("fp8", rounds_inputs=True),
}


class CachePlace(Struct, frozen=True):
    """The bytes that one residual block's state takes within each cache block."""

    kind: int  # an index into `ModelSpec.cache_kinds()`
    offset: int
    size: int


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str = ""
    vocab_size: int
    hidden_size: int
    layers: int
    max_context: int
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    fits_float16: bool = True  # whether the activations stay within float16's range
    embedding: MatrixSpec
    embedding_scale: float = 1.0
    input_norm: NormSpec | None = None  # normalizes a token's embedding before the first block
    layer_embedding: LayerEmbeddingSpec | None = None
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    head: MatrixSpec | None  # None if the head is tied to the embedding
    logit_cap: float = 0.0  # 0 turns the soft cap off
    formats: Formats | None = None  # only a checkpoint that is already quantized has them
    mtp_prefix: str = "mtp."  # the tensors of the checkpoint's own draft head have this prefix
    # A draft's layers keep their KV in this model's cache blocks. They are numbered after `blocks`.
    draft_attention: tuple[AttentionSpec, ...] = ()
    vision: VisionSpec | None = None  # None unless `model.images` is on

    @property
    def is_bidirectional(self) -> bool:
        """Says whether an image's tokens attend to each other in both directions in any layer."""
        bodies = (block.body for block in self.blocks)
        return any(isinstance(body, AttentionSpec) and body.bidirectional for body in bodies)

    def accounts_for(self, tensor: str) -> bool:
        """Returns whether this spec must use the tensor, if the checkpoint has it."""
        if is_of_encoder(tensor):
            return self.vision is not None
        return not tensor.startswith(self.mtp_prefix)

    def with_cache(self, dtype: CacheType) -> "ModelSpec":
        blocks = (
            replace(block, body=replace(block.body, fp8_cache=dtype == "fp8"))
            if isinstance(block.body, AttentionSpec)
            else block
            for block in self.blocks
        )
        return replace(self, blocks=tuple(blocks))

    def cache_kinds(self) -> tuple[CacheKind, ...]:
        return self.cache_layout()[0]

    def cache_layout(self) -> tuple[tuple[CacheKind, ...], dict[int, CachePlace]]:
        """Returns the kinds, with full attention first, and the place of each block's state."""
        members: dict[CacheKind, dict[int, int]] = {}
        bodies = [*(block.body for block in self.blocks), *self.draft_attention]
        for index, body in enumerate(bodies):
            if own := own_state(body):
                members.setdefault(replace(own, block_bytes=0), {})[index] = own.block_bytes
        kinds: list[CacheKind] = []
        places = {}
        for kind in sorted(members, key=lambda kind: (not kind.per_token, kind.window)):
            offset = 0
            for index, size in members[kind].items():
                places[index] = CachePlace(len(kinds), offset, size)
                offset += size
            kinds.append(replace(kind, block_bytes=offset))
        for index, body in enumerate(bodies):
            if isinstance(body, AttentionSpec) and body.borrows is not None:
                places[index] = places[body.borrows]
        return tuple(kinds), places

    def precision(self, matrix: MatrixSpec, quantization: Quantization) -> Quantization:
        """Returns the precision that `model.quantization` gives to one matrix."""
        if quantization == "none":
            return "none"
        if self.formats is not None:
            raise ConfigError(
                f'model.quantization = "{quantization}" cannot be applied to a checkpoint that is '
                f'already quantized ({self.formats.method}); set it to "none"'
            )
        if matrix.role == "scores":
            return "none"
        # At int4, qkv alone would cause a third of the rise in perplexity.
        whole_way = matrix.role == "body" or (matrix.role == "qkv" and quantization == "fp8")
        return quantization if whole_way else "int8"

    def format_of(self, matrix: MatrixSpec, quantization: Quantization = "none") -> Format | None:
        """Returns the format that a matrix's first source is served in, or None for 16 bits."""
        precision = self.precision(matrix, quantization)
        if self.formats is None or matrix.role == "scores":
            return _AT_LOAD.get(precision)
        return self.formats.of(matrix.sources[0].module)

    def source_formats(self, matrix: MatrixSpec, quantization: Quantization) -> list[Format | None]:
        """Returns `format_of` for each of a matrix's sources."""
        alone = (replace(matrix, sources=(source,)) for source in matrix.sources)
        return [self.format_of(one, quantization) for one in alone]

    def weight_bytes(self, quantization: Quantization, cpu_dtype: str | None = None) -> int:
        """Returns the weights' size on a GPU, or on a CPU that serves them as `cpu_dtype`."""
        on_cpu = cpu_dtype is not None
        dense_bytes = 1.5 if cpu_dtype == "bfloat16" else 2  # see csrc/cpu/bf16.h

        def size(part: MatrixSpec | VectorSpec | ExpertsSpec) -> float:
            if isinstance(part, VectorSpec):
                return 4 * math.prod(part.shape)
            if isinstance(part, ExpertsSpec):
                return part.count * sum(map(size, parts(next(part.experts()))))
            total, inputs = 4.0 * part.outputs * part.bias, part.inputs
            formats = self.source_formats(part, quantization)
            for source, form in zip(part.sources, formats, strict=True):
                row = form.row_bytes(inputs, on_cpu=on_cpu) if form else dense_bytes * inputs
                total += source.height * row
            return total

        encoder_bytes = self.vision.weight_bytes(on_cpu=on_cpu) if self.vision else 0
        return round(sum(map(size, parts(self)))) + encoder_bytes


def own_state(body: Body) -> CacheKind | None:
    match body:
        case AttentionSpec(borrows=None, window=0):
            return FullAttention(body.block_bytes)
        case AttentionSpec(borrows=None):
            return SlidingWindow(body.block_bytes, body.window)
        case DeltaNetSpec() | MambaSpec():
            return Recurrent(body.block_bytes)
    return None
