"""The fake runner's image encoder, which checks every slice and every read of an embedding."""

from dataclasses import dataclass

from msgspec.structs import replace

from appliance.spec.vision.capacity import ImageCapacity
from appliance.wire import ImageTile
from tests.engine.model import TOKEN_BYTES, pixels_of


def image_capacity(largest, *, pool_tokens, bidirectional=False, token_work=8):
    """The fields that only the memory plan reads are zero."""
    return replace(
        ImageCapacity(**dict.fromkeys(ImageCapacity.__struct_fields__, 0)),
        max_tile_tokens=largest,
        pool_tokens=pool_tokens,
        token_bytes=TOKEN_BYTES,
        bidirectional=bidirectional,
        token_work=token_work,
    )


def tile_at(start, rows, columns, image):
    return ImageTile(start, rows, columns, bytes([image] * 32))


@dataclass
class Embedding:
    shape: tuple
    pixels: bytes
    done: float = 0


class FakeEncoder:
    work_seconds = 0.001  # what one unit of work takes

    def __init__(self, capacity):
        self.capacity = capacity
        self.pool = {}  # by id
        self.seconds = 0  # what the last step's slices took
        self.resumed = self.abandoned = self.evicted = 0

    def run(self, step):
        self.seconds = 0
        for id_ in step.released_tiles:
            assert id_ in self.pool, "a tile is released too early"
            is_finished = self.pool.pop(id_).done == 1
            self.evicted += is_finished
            self.abandoned += not is_finished
        for each in step.encodings:
            if each.pixels is not None:
                assert all(other.done == 1 for other in self.pool.values()), "two tiles at once"
                assert each.id not in self.pool
                self.pool[each.id] = Embedding((each.rows, each.columns), each.pixels)
                tokens = sum(other.shape[0] * other.shape[1] for other in self.pool.values())
                assert tokens <= self.capacity.pool_tokens, "outside the pool of embeddings"
            tile = self.pool[each.id]
            assert tile.done <= each.until <= 1
            assert tile.done < 1
            self.resumed += each.until == 1 and tile.done > 0
            work = (each.until - tile.done) * self.capacity.work(each.rows * each.columns)
            self.seconds += work * self.work_seconds
            tile.done = each.until

    def check_reads(self, step, spans):
        reads = {(row, index): id_ for row, index, id_ in step.tile_reads}
        for row, start, end in spans:
            for index, tile in enumerate(row.join.images):
                if start < tile.end and tile.start < end:
                    found = self.pool.get(reads.pop((row.join.row, index), None))
                    right = Embedding((tile.rows, tile.columns), pixels_of(row.stamps[0], tile), 1)
                    assert found == right, "wrong embedding read"
                    assert tile.end <= end or not self.capacity.bidirectional, "a tile is cut"
        assert not reads
