"""The interface between the engine core and the model runner."""

from collections.abc import Collection, Mapping
from typing import Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from appliance.capacity.devices import DeviceProperties
from appliance.capacity.pools import Capacity
from appliance.wire import ImageTile, Sampling, Score

# Bit t % 32 of word t // 32 is set if token t may be chosen.
Mask = NDArray[np.int32]

COMPILER_THREADS = 4  # how many grammars are compiled at once
UNDRAWN = -1  # stands in a draft for a token that the runner's draft model is to choose


class NewSequence(Struct, frozen=True, gc=False):
    """A sequence takes a row of the persistent batch, at its admission or after a preemption."""

    row: int
    tokens: list[int]  # the prompt and the output so far; the runner copies them in `forward`
    prompt_length: int
    sampling: Sampling
    choice: int
    logprobs: int | None
    images: tuple[ImageTile, ...] = ()


class TileEncoding(Struct, frozen=True, gc=False):
    """A slice of the encoder's work on one tile.

    One tile is in progress at a time: it is finished or released before the next one begins.
    """

    id: int
    rows: int
    columns: int
    pixels: bytes | None  # only in a tile's first slice, which also takes its room in the pool
    until: float  # the share of the tile's work that is done after this slice; 1.0 finishes it


class Step(Struct, frozen=True, gc=False):
    """One forward pass. The first four lists have an entry for each sequence in it.

    The runner keeps every row's tokens and appends those that it samples, so a step names positions
    only, and may be scheduled before the result of the previous one is known.

    A row is a sequence's slot in the persistent batch. A logit row is another thing: one row of the
    step's logits, of which a sequence has one for each position that is sampled or scored.

    The logits of position p give the token at p + 1. If that is a prompt token it is scored, else
    it is sampled, and replaces any drafted token there. A sequence with a draft keeps its first
    position, and one more for each leading drafted token that equals the sample.
    """

    rows: list[int]
    starts: list[int]  # the first position to compute
    counts: list[int]  # how many positions, drafts included
    logit_rows: list[int]  # how many of the last of them get logits
    new_sequences: list[NewSequence] = []
    # Changes to the block tables, as (kind, row, entry, block). No entry is named twice.
    tables: list[tuple[int, int, int, int]] = []
    drafts: dict[int, list[int]] = {}  # by row: tokens for the positions after `starts`
    # Copies of recurrent states, as (kind, from block, to block), before the pass and after it.
    restores: list[tuple[int, int, int]] = []
    snapshots: list[tuple[int, int, int]] = []
    # These rows have unverified drafts in the step in flight. Their `starts` leave that step out,
    # and the runner adds the number of its positions that were accepted.
    unsettled: list[int] = []
    # (row, start, count): the positions that a separate draft model computes before it drafts.
    catch_up: list[tuple[int, int, int]] = []
    # The runner first frees the released tiles, finished or not, and then runs the encoder. The
    # forward pass may read a tile that was finished just before it. A step may have no sequences.
    released_tiles: list[int] = []
    encodings: list[TileEncoding] = []
    # (row, index into its images, id) for each tile that a chunk of this step overlaps.
    tile_reads: list[tuple[int, int, int]] = []


class DraftModel(Struct, frozen=True):
    """Describes a runner's draft model or head to the scheduler."""

    cost: float  # the time of a pass as a fraction of the target model's, by the weights read
    # True for a separate model, which computes only the positions that it is asked to. To draft
    # after position p, it must have computed those before p - 1.
    lags: bool


class StepResult(Struct, frozen=True, gc=False):
    """The token of each logit row, in the order of its sequences and then of their positions."""

    tokens: list[int]  # with -1 where no token had a finite score
    scores: dict[int, Score]  # by logit row, for sequences that asked
    drafts: dict[int, list[int]] = {}  # the step's drafts, with every UNDRAWN filled in


class Transfer(Struct, frozen=True, gc=False):
    """Copies between the tiers. They start after every step and move enqueued before them."""

    id: int
    to_host: bool
    pages: list[tuple[int, int]]  # (on the device, on the host)


class Runner(Protocol):
    """Carries out steps in order. Only `collect` and `drafts` wait for the device.

    Each step gets `forward`, `sample` and `collect`, in that order. The next step's `forward` may
    come between a step's `sample` and its `collect`, and no earlier.
    """

    capacity: Capacity
    properties: DeviceProperties
    draft_model: DraftModel | None

    def forward(self, step: Step) -> None: ...

    def drafts(self) -> dict[int, list[int]]:
        """Returns the last step's drafts. It waits for them to be drawn, but not for the pass."""

    def sample(self, masks: Mapping[int, Mask], last_draws: Collection[int] = ()) -> None:
        """Samples from the last forward pass. Both arguments refer to logit rows.

        `last_draws` has the rows at which a mask has ruled the drafted token out, so that its
        sequence accepts no more of the draft.
        """

    def collect(self) -> StepResult:
        """Waits for the oldest step that has not been collected."""

    def move(self, pages: list[tuple[int, int]]) -> None:
        """Copies (from, to) pages within the device, after the last step and before the next.

        No page is both read and written. It is never called between `forward` and `sample`.
        """

    def host_pages(self) -> tuple[int, bool]:
        """Returns how many host pages are pinned and usable, and whether more may follow."""

    def transfer(self, transfer: Transfer) -> None: ...

    def finished_transfers(self) -> list[int]:
        """Returns the ids of the transfers that have finished since the last call."""


class Constraint(Protocol):
    """The state of one sequence's grammar. Its methods raise ConstraintError."""

    def fork(self) -> Self: ...

    def mask(self) -> Mask:
        """Returns the tokens that may come next. A complete grammar allows only end tokens."""

    def advance(self, token: int) -> None: ...

    def is_complete(self) -> bool:
        """Says whether nothing but an end token can follow."""


class ConstraintError(Exception):
    """A grammar does not compile, or has failed or run too long. It ends that request alone."""
