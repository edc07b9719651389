"""Schedules the image encoder in slices, just ahead of the prefill chunks that read its output."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field

from appliance.engine.images.encoder_cache import EncodedTile, EncoderCache, tile_key
from appliance.engine.images.pixels import PixelBuffer
from appliance.engine.sequence import Sequence
from appliance.engine.step import Step, TileEncoding
from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.spec.vision.capacity import ImageCapacity


@dataclass(slots=True)
class _TileCursor:
    """A running sequence's place among its request's tiles."""

    first: int  # the index of the first tile that it has not prefilled to the end
    held: deque[EncodedTile] = field(default_factory=deque)  # that tile and those right after it

    @property
    def next(self) -> int:
        return self.first + len(self.held)


class EncoderScheduler:
    """Only the tiles after a sequence's cached prefix are encoded, one tile at a time.

    A sequence holds a run of tiles that begins at its next position, and releases each when its
    prefill has passed it. It can always get through those without more room in the pool, so a full
    pool cannot cause a deadlock.
    """

    def __init__(self, capacity: ImageCapacity) -> None:
        self.pixels = PixelBuffer(capacity.pool_tokens)
        self.encoded_tiles = 0
        self._capacity = capacity
        self._cache = EncoderCache(capacity.pool_tokens)
        self._cursors: dict[Sequence, _TileCursor] = {}  # the longest without pixels is first
        self._in_progress: EncodedTile | None = None
        # This sequence found no room for its next tile. Until it has, no other may hold a further
        # tile, because a stream of small tiles would otherwise keep a large one out for ever.
        self._awaits_room: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        """Begins to serve a sequence that has just been admitted."""
        tiles = sequence.group.request.images
        first = bisect_right(tiles, sequence.scheduled, key=lambda tile: tile.end)
        sequence.encoder_work_left = sum(self._capacity.work(tile.tokens) for tile in tiles[first:])
        if first < len(tiles):
            self._cursors[sequence] = _TileCursor(first)

    def forget(self, sequence: Sequence) -> None:
        """Drops the tiles and pixels of a sequence that has ended or been preempted."""
        if cursor := self._cursors.pop(sequence, None):
            for tile in cursor.held:
                self._cache.release(tile, is_needed_again=True)
            if self._in_progress and not self._in_progress.ref_count:
                self._in_progress = None
            if self._awaits_room is sequence:
                self._awaits_room = None
            self.pixels.forget(sequence)

    def ask_for_pixels(self) -> None:
        """Asks for the sequences' next tiles in turns, for as long as the buffer has room."""
        pixels, turns = self.pixels, deque(self._cursors)
        while turns:
            sequence = turns.popleft()
            request, index = sequence.group.request, self._cursors[sequence].next
            while pixels.has_asked(sequence, index):
                index += 1
            # It does not look past a cached tile. If that were evicted, the pixels of the later
            # tiles could leave no room to ask for it.
            if index == len(request.images) or self._is_cached(sequence, index):
                continue
            tokens = request.images[index].tokens
            if pixels.is_within_share(sequence.group.tenant, tokens):
                if not pixels.has_room(tokens):
                    return
                pixels.ask(sequence, index)
                self._cursors[sequence] = self._cursors.pop(sequence)
                turns.append(sequence)

    def is_blocked(self, sequence: Sequence) -> bool:
        """Says whether its prefill has to wait, for pixels or for another sequence's tile."""
        cursor = self._cursors.get(sequence)
        if cursor is None or cursor.held or sequence.scheduled < self.encoded_until(sequence):
            return False
        return not self._can_hold_next(sequence, cursor)

    def encoded_until(self, sequence: Sequence) -> int:
        """Returns the position at which a chunk must end, since the tile there is not encoded."""
        if cursor := self._cursors.get(sequence):
            tiles, index = sequence.group.request.images, cursor.next
            if cursor.held and cursor.held[-1].progress < 1:
                index -= 1
            if index < len(tiles):
                return max(tiles[index].start, sequence.scheduled)
        return len(sequence.tokens)

    def encode(self, sequence: Sequence, step: Step, end: int, most_work: float) -> float:
        """Adds encoder slices for the tiles that start before `end`, and returns their work."""
        cursor, work = self._cursors.get(sequence), 0.0
        while cursor and self.encoded_until(sequence) < min(end, len(sequence.tokens)):
            pixels = None
            if not cursor.held or cursor.held[-1].progress == 1:
                is_cached = self._is_cached(sequence, cursor.next)
                if not self._can_hold_next(sequence, cursor) or not (is_cached or work < most_work):
                    break
                pixels = self._hold_next(sequence, cursor, step)
                if self._awaits_room:
                    break
            if (encoded := cursor.held[-1]).progress < 1:
                work += self._add_slice(encoded, pixels, step, most_work - work)
                if encoded.progress < 1:
                    break
        return work

    def add_reads(self, sequence: Sequence, step: Step) -> None:
        """Names the tiles that a sequence's chunk reads, and releases those that it passes.

        Call this once the step's encoder slices are all known, so that none evicts such a tile.
        """
        if (cursor := self._cursors.get(sequence)) is None:
            return
        request = sequence.group.request
        # A next turn probably hits the KV cache up to here, and needs only later tiles again.
        last = len(request.prompt) - 1
        stable = last if request.stable_length is None else min(request.stable_length, last)
        while cursor.held and (tile := request.images[cursor.first]).start < sequence.scheduled:
            step.tile_reads.append((sequence.row, cursor.first, cursor.held[0].id))
            if tile.end > sequence.scheduled:
                break
            is_needed_again = tile.end > stable - stable % BLOCK_TOKENS
            self._cache.release(cursor.held.popleft(), is_needed_again=is_needed_again)
            sequence.encoder_work_left -= self._capacity.work(tile.tokens)
            cursor.first += 1
        if cursor.first == len(request.images):
            self.forget(sequence)

    def _is_cached(self, sequence: Sequence, index: int) -> bool:
        request = sequence.group.request
        return tile_key(request, request.images[index]) in self._cache

    def _can_hold_next(self, sequence: Sequence, cursor: _TileCursor) -> bool:
        if self._awaits_room not in (None, sequence):
            return False
        return self._is_cached(sequence, cursor.next) or (
            self._in_progress is None and self.pixels.has_arrived(sequence, cursor.next)
        )

    def _hold_next(self, sequence: Sequence, cursor: _TileCursor, step: Step) -> bytes | None:
        """Holds the sequence's next tile, or awaits room for it. Returns a new tile's pixels."""
        request, index = sequence.group.request, cursor.next
        key, tokens = tile_key(request, request.images[index]), request.images[index].tokens
        if key in self._cache:
            cursor.held.append(self._cache.hold(key))
            self.pixels.take(sequence, index)
            return None
        if not self._cache.can_allocate(tokens):
            self._awaits_room = sequence
            return None
        self._awaits_room = None
        self._in_progress = self._cache.allocate(key, tokens, step.released_tiles)
        cursor.held.append(self._in_progress)
        return self.pixels.take(sequence, index)

    def _add_slice(
        self, tile: EncodedTile, pixels: bytes | None, step: Step, most_work: float
    ) -> float:
        if most_work <= 0:
            return 0
        whole, before = self._capacity.work(tile.tokens), tile.progress
        tile.progress = min(before + most_work / whole, 1.0)
        *_, rows, columns = tile.key
        step.encodings.append(TileEncoding(tile.id, rows, columns, pixels, tile.progress))
        if tile.progress == 1:
            self._in_progress = None
            self.encoded_tiles += 1
        return (tile.progress - before) * whole
