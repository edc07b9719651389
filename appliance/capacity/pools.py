"""Holds the size of each tier's pool of pages, and the limits of a step."""

from msgspec import Struct

from appliance.capacity.pages import PageLayout
from appliance.spec.kv_cache import CacheKind, blocks_for
from appliance.spec.vision.capacity import ImageCapacity

MAX_DRAFTED_TOKENS = 256  # a larger step is compute-bound on any device, so drafts cannot help
CHECKPOINTS_PER_SEQUENCE = 1 / 8  # admission keeps room for so many recurrent checkpoints
# Some blocks are in both tiers, so that the device can reuse them without waiting for a copy.
USABLE_HOST_SHARE = 0.97
LAST_ANSWER_BLOCKS = 5  # these are kept besides the window at the end of the last prompt


class Capacity(Struct, frozen=True):
    """The result of the memory plan. All kinds of layer state share the pages of a tier."""

    layout: PageLayout
    device_pages: int
    host_pages: int
    vocab_size: int
    max_context: int
    max_rows: int
    max_step_tokens: int
    max_logit_rows: int  # the most positions that get logits in a step; at least `max_rows`
    speculates: bool = False
    images: ImageCapacity | None = None

    @property
    def kinds(self) -> tuple[CacheKind, ...]:
        return self.layout.kinds

    @property
    def device_tokens(self) -> int:
        return self.layout.tokens_in(self.device_pages)

    @property
    def host_tokens(self) -> int:
        return self.layout.tokens_in(self.host_pages)

    def fitting_sequences(self, tokens: int) -> int:
        """Returns how many sequences of that length the device tier has room to run at once.

        They share no prefix, and admission leaves each of them room to grow by a block.
        """
        each = spare = 0.0
        for kind, pages in zip(self.kinds, self.layout.block_pages, strict=True):
            if kind.per_token:
                each += (kind.least_blocks(tokens) + 1) * pages
            else:  # a live state for each, and a checkpoint for every few
                each += (1 + CHECKPOINTS_PER_SEQUENCE) * pages
                spare += pages
            if kind.window:  # a prefill chunk holds its blocks until the step ends
                spare += min(blocks_for(self.max_step_tokens) * pages, self.device_pages // 32)
        return max(int((self.device_pages - spare) / each), 1) if tokens <= self.max_context else 0

    def running_sequences(self, tokens: int) -> int:
        """Returns how many sequences of that length run at once, within the limits of a step."""
        return min(self.fitting_sequences(tokens), self.max_rows, self.max_step_tokens)

    def offloaded_conversations(self, tokens: int) -> int:
        """Returns about how many more conversations of that length the host tier keeps."""
        each = self.layout.cached_pages(tokens) + LAST_ANSWER_BLOCKS * self.layout.growth_pages
        return int(self.host_pages * USABLE_HOST_SHARE / each) if tokens <= self.max_context else 0

    @property
    def max_drafted_tokens(self) -> int:
        """The most tokens that a step with drafts may have in all."""
        most = min(MAX_DRAFTED_TOKENS, self.max_step_tokens, self.max_logit_rows)
        return most if self.speculates else 0

    @property
    def max_drafting_rows(self) -> int:
        return min(self.max_rows, self.max_drafted_tokens // 2)
