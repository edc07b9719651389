"""The memory and the work that a model's vision encoder takes."""

from msgspec import Struct

from appliance.spec.blocks import active_weights, count_weights
from appliance.spec.encoder import EncoderSpec
from appliance.spec.model import ModelSpec

SPARE_POOL_TOKENS = 4096  # the pool has room for this many beside the largest tile
MAX_CHUNK_PATCHES = 4096  # no operator of the encoder handles more patches at once
_TEMPORARY_BYTES = 48  # per patch of a chunk and unit of width; about half of it is live at once


class ImageCapacity(Struct, frozen=True):
    """Describes the vision encoder to the scheduler and the memory plan."""

    max_tile_tokens: int
    pool_tokens: int  # the tiles that have not been released may have this many tokens in all
    chunk_tokens: int  # the encoder handles at most this many tokens' patches at once
    token_bytes: int  # the pixels of one token take this many bytes
    bidirectional: bool  # a prefill chunk must not end inside a tile
    buffer_bytes: int  # the pool and the encoder's activations take this much, temporaries included
    temporary_bytes: int  # this part of `buffer_bytes` is allocated only while the encoder runs
    token_work: float  # each token of a tile takes this much work
    pair_work: float  # attention adds this much for each pair of a tile's tokens

    def work(self, tokens: int) -> float:
        """Returns the arithmetic of encoding a tile, in units of one prompt token's prefill."""
        return tokens * (self.token_work + tokens * self.pair_work)


def image_capacity(spec: ModelSpec, max_context: int) -> ImageCapacity | None:
    if spec.vision is None:
        return None
    encoder, processor = spec.vision.encoder, spec.vision.processor
    tokens, patches_per_token = min(processor.max_tile_tokens, max_context), encoder.merge**2
    patches, token_bytes = tokens * patches_per_token, 3 * processor.token_side**2
    pool_tokens = tokens + min(SPARE_POOL_TOKENS, max_context)
    # Activations have two bytes on a GPU. The residual, RoPE's values and indices have four.
    patch_bytes = 4 * encoder.width + (6 * encoder.heads + 8) * encoder.head_size + 12
    widest = max(encoder.width, 3 * encoder.patch_size**2)
    temporary_bytes = _TEMPORARY_BYTES * min(patches, MAX_CHUNK_PATCHES) * widest
    pool_bytes = 2 * pool_tokens * encoder.embeddings * spec.hidden_size
    decoder_weights = active_weights(spec.blocks)
    linear, quadratic = multiplications(encoder)
    return ImageCapacity(
        max_tile_tokens=tokens,
        pool_tokens=pool_tokens,
        chunk_tokens=MAX_CHUNK_PATCHES // patches_per_token,
        token_bytes=token_bytes,
        bidirectional=spec.is_bidirectional,
        buffer_bytes=pool_bytes + patches * patch_bytes + tokens * token_bytes + temporary_bytes,
        temporary_bytes=temporary_bytes,
        token_work=linear / decoder_weights,
        pair_work=quadratic / decoder_weights,
    )


def multiplications(encoder: EncoderSpec) -> tuple[int, int]:
    """Returns the encoder's multiplications for each token, and for each pair of tokens."""
    patches = encoder.merge**2
    embedding = 3 * encoder.patch_size**2 * encoder.width
    layers = sum(count_weights((each.qkv, each.output, each.mlp)) for each in encoder.layers)
    full_layers = sum(not layer.windowed for layer in encoder.layers)
    attention = 2 * full_layers * encoder.heads * encoder.head_size
    return patches * (embedding + layers) + count_weights(encoder.head), patches**2 * attention
