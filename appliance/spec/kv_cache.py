"""The kinds of layer state, and how each is cut into the blocks of a paged cache.

A boundary is a count of whole blocks: boundary b lies before position 16b. A sequence's block
hash i identifies the KV of its block i, and for the recurrent state at boundary i + 1.
"""

from typing import ClassVar

from msgspec import Struct

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def kv_block_bytes(kv_heads: int, head_size: int, *, fp8: bool) -> int:
    """Returns the size of one layer's block. In FP8 each key and each value has a float32 scale."""
    return 2 * kv_heads * BLOCK_TOKENS * (head_size + 4 if fp8 else 2 * head_size)


class CacheKind(Struct, frozen=True):
    """A group of layers that keep their state alike. One block holds the state of all of them."""

    state: ClassVar[str]  # the name of the kind
    # Whether a block stores each position separately. If not, rejected drafts cannot be undone.
    per_token: ClassVar[bool] = True

    block_bytes: int
    window: int = 0

    def first_needed(self, boundary: int) -> int:
        """Returns the first block that a sequence needs in order to resume at the boundary."""
        raise NotImplementedError

    def least_blocks(self, context: int, step_tokens: int = 1) -> int:
        """Returns the blocks that one sequence needs to reach `context` in steps of that size."""
        raise NotImplementedError


class FullAttention(CacheKind, frozen=True):
    """Entry i of a row's block table holds the KV of positions 16i to 16i + 15."""

    state = "full"

    def first_needed(self, boundary: int) -> int:
        return 0

    def least_blocks(self, context: int, step_tokens: int = 1) -> int:
        return blocks_for(context)


class SlidingWindow(CacheKind, frozen=True):
    """The table is as for full attention, but position p sees only p - window + 1 to p.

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
