"""A request in the engine, and the progress of each of its choices.

Only the state that several parts of the engine read is here. The KV cache, preemption, drafting and
grammars each keep their own record of a sequence.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from enum import Enum, auto

from appliance.engine.tenants import TenantState
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import ImageTile, Request, Score


class Status(Enum):
    COMPILING = auto()  # It waits for its grammar to compile.
    QUEUED = auto()  # It waits for admission, for the first time or after a preemption.
    FOLLOWING = auto()  # It waits for another sequence to compute a prefix that they share.
    LOADING = auto()  # It has been admitted, and waits for blocks from the host tier.
    PREFILL = auto()  # It computes its prompt, and after a preemption also its output so far.
    DECODE = auto()
    WITHDRAWN = auto()  # It was preempted during a step, and is queued when that is committed.
    DONE = auto()


@dataclass(slots=True, eq=False)
class SequenceGroup:
    """The state that all choices of a request share."""

    request: Request
    tenant: TenantState
    arrived_at: float
    arrived_step: int  # how many steps had been committed when it arrived
    stops: frozenset[int]
    live: int  # how many of its choices have not ended
    # Tokens in these tiles attend to each other in both directions, so no chunk may end in one.
    whole_tiles: tuple[ImageTile, ...]
    prompt_scores: list[Score] = field(default_factory=list)

    @property
    def needs_scores(self) -> bool:
        request = self.request
        return request.score_prompt and len(self.prompt_scores) < len(request.prompt) - 1

    def whole_tile_at(self, position: int) -> ImageTile | None:
        tiles = self.whole_tiles
        index = bisect_right(tiles, position, key=lambda tile: tile.end)
        return tiles[index] if index < len(tiles) and tiles[index].start <= position else None

    def last_chunk_end(self, position: int) -> int:
        """Returns the last position up to this one at which a chunk may end."""
        tile = self.whole_tile_at(position)
        return tile.start if tile else position


def least_chunk(whole_tiles: tuple[ImageTile, ...]) -> int:
    """Returns the tokens that a sequence needs blocks for at once. A tile may start mid-block."""
    return max(tile.tokens for tile in whole_tiles) + BLOCK_TOKENS - 1 if whole_tiles else 1


@dataclass(slots=True, eq=False)
class Sequence:
    """One choice of a request. While it runs, `computed <= scheduled <= mapped <= limit`."""

    id: int
    group: SequenceGroup
    arrival: int  # its order of arrival among all sequences
    limit: int  # how many positions it computes if it runs to `max_tokens`

    # The output processor advances these.
    tokens: list[int]  # the prompt and the committed output; the request's own list until admitted
    computed: int = 0  # how many positions committed steps have computed
    has_started: bool = False  # its first output has been made
    is_plain: bool = False  # its further tokens need neither masks nor logprobs

    # The scheduler advances these, with the help of the proposer and the encoder's scheduler.
    status: Status = Status.COMPILING
    row: int = -1  # its slot in the runner's persistent batch, or -1 if it is not running
    scheduled: int = 0  # `computed` plus the positions in flight, with all drafts taken as accepted
    mapped: int = 0  # how many positions the runner's block table covers
    admission_order: int = 0  # of its first admission among all sequences, or 0 before that
    cached_tokens: int = 0  # at its first admission
    queued_seconds: float = 0.0  # until its first admission
    load_seconds: float = 0.0  # how long it has waited for blocks from the host tier
    encoder_work_left: float = 0.0  # for the tiles that it has yet to prefill

    @property
    def least_end(self) -> int:
        """The first position at which its next chunk or decode may end."""
        tile = self.group.whole_tile_at(self.scheduled) if self.group.whole_tiles else None
        return tile.end if tile else self.scheduled + 1

    def start(self, row: int, cached_tokens: int) -> None:
        """Takes a row, and prepares to compute from the end of the cached prefix."""
        if self.tokens is self.group.request.prompt:
            self.tokens = self.tokens.copy()
        self.row, self.mapped = row, 0
        self.computed = self.scheduled = cached_tokens
