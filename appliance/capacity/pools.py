"""Capacity: the size of each tier's pool of pages, and the limits of a step."""

from msgspec import Struct

from appliance.capacity.pages import PageLayout
from appliance.spec.kv_cache import CacheKind

MAX_DRAFTED_TOKENS = 256  # past this a step is bound by arithmetic on any device


class Capacity(Struct, frozen=True):
    """What the runner has room for. All kinds of layer state share the pages of a tier."""

    layout: PageLayout
    device_pages: int
    host_pages: int
    vocab_size: int
    max_context: int
    max_rows: int
    max_step_tokens: int
    max_logit_rows: int  # positions that may get logits in one step; at least `max_rows`
    speculates: bool = False

    @property
    def kinds(self) -> tuple[CacheKind, ...]:
        return self.layout.kinds

    @property
    def device_tokens(self) -> int:
        return self.layout.tokens_in(self.device_pages)

    @property
    def host_tokens(self) -> int:
        return self.layout.tokens_in(self.host_pages)

    @property
    def max_drafted_tokens(self) -> int:
        """The most tokens that a step with drafts may have in all."""
        most = min(MAX_DRAFTED_TOKENS, self.max_step_tokens, self.max_logit_rows)
        return most if self.speculates else 0

    @property
    def max_drafting_rows(self) -> int:
        return min(self.max_rows, self.max_drafted_tokens // 2)
