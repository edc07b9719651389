"""The kinds of layer state, and how each is cut into the blocks of a paged cache.

A boundary is a count of whole blocks: boundary b lies before position 16b. A sequence's block
hash i stands for the KV of its block i, and for the recurrent state at boundary i + 1.
"""

from typing import ClassVar

from msgspec import Struct

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def kv_block_bytes(kv_heads: int, head_size: int, *, fp8: bool) -> int:
    """Of one layer. In FP8 each key and each value has a float32 scale."""
    return 2 * kv_heads * BLOCK_TOKENS * (head_size + 4 if fp8 else 2 * head_size)


class CacheKind(Struct, frozen=True):
    """The layers whose state is kept by one rule. A block is contiguous across all of them."""

    state: ClassVar[str]  # its name
    # Whether a block holds each position apart. If not, no rejected draft can be taken back.
    per_token: ClassVar[bool] = True

    block_bytes: int
    window: int = 0

    def first_needed(self, boundary: int) -> int:
        """To go on from a boundary takes the blocks from this one up to the boundary."""
        raise NotImplementedError

    def least_blocks(self, context: int, step_tokens: int = 1) -> int:
        """What one sequence needs to reach `context` tokens, `step_tokens` at a time."""
        raise NotImplementedError


class FullAttention(CacheKind, frozen=True):
    """Entry i of a row's block table holds the KV of positions 16i to 16i + 15."""

    state = "full"

    def first_needed(self, boundary: int) -> int:
        return 0

    def least_blocks(self, context: int, step_tokens: int = 1) -> int:
        return blocks_for(context)


class SlidingWindow(CacheKind, frozen=True):
    """The same, but the token at position p sees only p - window + 1 to p.

    Entries wholly before the window of a step's first token are stale, and no kernel reads them.
    """

    state = "window"

    def first_needed(self, boundary: int) -> int:
        return max(0, boundary * BLOCK_TOKENS - self.window + 1) // BLOCK_TOKENS

    def least_blocks(self, context: int, step_tokens: int = 1) -> int:
        return min(blocks_for(context), blocks_for(self.window - 1) + blocks_for(step_tokens))


class Recurrent(CacheKind, frozen=True):
    """Entry 0 is the row's live state. A step updates it in place, and at position 0 it is zero.

    A checkpoint is a copy of it in another block.
    """

    state = "recurrent"
    per_token = False

    def first_needed(self, boundary: int) -> int:
        return max(0, boundary - 1)

    def least_blocks(self, context: int, step_tokens: int = 1) -> int:
        return 2  # the live state, and the checkpoint that it starts from
