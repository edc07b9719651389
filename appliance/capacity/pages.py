"""Cuts the cache's memory into pages, the unit in which every kind of layer state is counted."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from operator import mul
from typing import Self

from msgspec import Struct

from appliance.spec.kv_cache import BLOCK_TOKENS, CacheKind

PAGE_ALIGNMENT = 128  # in bytes; no kernel needs more
TYPICAL_TOKENS = 8192  # padding is minimized for conversations of this length
LONGEST_CONTEXT = 1 << 24


class PageLayout(Struct, frozen=True):
    """Says how many pages a block of each kind of layer state takes.

    The smallest block takes one page, and each larger one takes a multiple of the next smaller.
    Free pages can therefore always be gathered into a block of any kind that they add up to.
    """

    kinds: tuple[CacheKind, ...]
    page_bytes: int
    block_pages: tuple[int, ...]

    @classmethod
    def of(cls, kinds: Sequence[CacheKind]) -> Self:
        """Rounds each ratio between two block sizes up or down, whichever needs less padding."""
        sizes = sorted({kind.block_bytes for kind in kinds})
        if len(sizes) == 1:
            return cls(tuple(kinds), sizes[0], (1,) * len(kinds))
        roundings = ((large // small, -(-large // small)) for small, large in pairwise(sizes))
        layouts = []
        for ratios in product(*roundings):
            pages = dict(zip(sizes, accumulate(ratios, mul, initial=1), strict=True))
            units = max(-(-size // (count * PAGE_ALIGNMENT)) for size, count in pages.items())
            block_pages = tuple(pages[kind.block_bytes] for kind in kinds)
            layouts.append(cls(tuple(kinds), units * PAGE_ALIGNMENT, block_pages))
        return min(layouts, key=lambda each: each.cached_pages(TYPICAL_TOKENS) * each.page_bytes)

    @property
    def growth_pages(self) -> int:
        """The pages that a running sequence takes for each further block of tokens."""
        return sum(pages for kind, pages in self._each() if kind.per_token)

    def running_pages(self, context: int, step_tokens: int = 1) -> int:
        """Returns what one sequence needs to reach `context` tokens, `step_tokens` at a time."""
        return sum(pages * kind.least_blocks(context, step_tokens) for kind, pages in self._each())

    def cached_pages(self, tokens: int) -> int:
        """Returns what a conversation of that length must keep cached for its next turn to hit."""
        end = tokens // BLOCK_TOKENS
        return sum(pages * (end - kind.first_needed(end)) for kind, pages in self._each())

    def longest_context(self, pages: int, step_tokens: int) -> int:
        """Returns the most tokens that one sequence can reach in so many pages, which may be 0."""
        contexts = range(BLOCK_TOKENS, LONGEST_CONTEXT + 1, BLOCK_TOKENS)
        needed_pages = partial(self.running_pages, step_tokens=step_tokens)
        return bisect_right(contexts, pages, key=needed_pages) * BLOCK_TOKENS

    def tokens_in(self, pages: int) -> int:
        """Returns how many tokens the pages hold if they all go to the first kind's layers."""
        first = self.kinds[0]
        each = sum(count for kind, count in self._each() if type(kind) is type(first))
        return pages // each * BLOCK_TOKENS if first.per_token else 0

    def _each(self) -> "zip[tuple[CacheKind, int]]":
        return zip(self.kinds, self.block_pages, strict=True)
