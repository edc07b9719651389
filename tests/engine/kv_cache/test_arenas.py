"""However fragmented the free pages are, they can serve as any block that they add up to."""

from random import Random

import pytest

from appliance.engine.kv_cache.arenas import DeviceArena, HostArena
from appliance.engine.kv_cache.block import Block

SIZES = [(1,), (1, 2), (1, 7), (1, 3, 12), (1, 2, 4, 12)]


def pages_of(block):
    return range(block.page, block.page + block.pages)


@pytest.mark.parametrize("pin_odds", [0, 0.2])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_the_device_gathers_free_pages_and_keeps_every_blocks_contents(sizes, pin_odds):
    random, memory, blocks, moves = Random(0), {}, [], []

    def move(moved):
        for block, was in moved:
            assert not block.pins
            moves.append(block)
            memory.update({block.page + at: memory[was + at] for at in range(block.pages)})

    arena = DeviceArena(83, sizes, move)
    for _ in range(1500):
        (pages,) = random.choices(sizes, [1 / size for size in sizes])
        while arena.free < pages:
            arena.deallocate(blocks.pop(random.randrange(len(blocks))))
        block = Block(0, pages, None, pins=random.random() < pin_odds)
        if arena.allocate(block):
            blocks.append(block)
            memory.update(dict.fromkeys(pages_of(block), block))
        else:
            assert any(other.pins for other in blocks)
        assert all(memory[page] is each for each in blocks for page in pages_of(each))
        assert all(each.page % each.pages == 0 and each.page + each.pages <= 83 for each in blocks)
        assert arena.free == 83 - sum(each.pages for each in blocks)
    assert bool(moves) == (len(sizes) > 1)


def test_the_emptiest_place_is_the_one_that_is_cleared():
    moves = []
    arena = DeviceArena(16, (1, 8), moves.extend)
    blocks = [Block(0, 1, None) for _ in range(16)]
    assert all(map(arena.allocate, blocks))
    for block in blocks[6:14]:
        arena.deallocate(block)
    assert arena.allocate(large := Block(1, 8, None))
    assert (large.page, [was for _, was in moves]) == (8, [14, 15])


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_the_host_gives_out_each_page_once_and_only_as_far_as_it_has_grown(sizes):
    random, arena, blocks = Random(0), HostArena(), []
    for turn in range(1000):
        arena.grow_to(min(12 + turn // 5, 83))
        block = Block(0, random.choice(sizes), None)
        while arena.free < block.pages:
            arena.deallocate(blocks.pop(random.randrange(len(blocks))))
        assert arena.allocate(block)
        blocks.append(block)
        used = [page for each in blocks for page in arena.pages_of(each)]
        assert len(set(used)) == sum(each.pages for each in blocks) == arena.size - arena.free
        assert max(used) < arena.size
