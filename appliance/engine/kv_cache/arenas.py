"""Allocates each block's pages: contiguous on the device, and anywhere on the host."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

from appliance.engine.kv_cache.block import Block


class DeviceArena:
    """Kernels address a block by its number, so it must start at a multiple of its own size.

    This is a buddy allocator. A free extent, or gap, splits into gaps of the next smaller block
    size, and those merge again once they are all free. If the free pages are too fragmented for a
    large block, the arena compacts: it moves the small blocks of the emptiest extent into other
    gaps, and calls `move` with each of them and its former page.
    """

    def __init__(
        self,
        size: int,
        block_pages: Iterable[int],
        move: Callable[[list[tuple[Block, int]]], None],
    ) -> None:
        sizes = sorted(set(block_pages))
        self.size = self.free = size
        self._move = move
        self._largest = sizes[-1]
        self._next_size = dict(pairwise(sizes))
        self._blocks: dict[int, Block] = {}  # by first page
        self._untouched = 0  # No page from here on has been used yet.
        self._largest_gaps: list[int] = []
        # The smaller gaps are kept by size, and then by the next larger extent that they lie in.
        self._gaps: dict[int, dict[int, list[int]]] = {pages: {} for pages in self._next_size}
        page = self._end = size - size % self._largest
        for pages in reversed(self._next_size):
            while page + pages <= size:
                self._add_gap(page, pages)
                page += pages

    def has_gap(self, pages: int) -> bool:
        """Says whether a block of that size can be allocated without compaction."""
        if pages == self._largest:
            return bool(self._largest_gaps) or self._untouched < self._end
        return bool(self._gaps[pages]) or self.has_gap(self._next_size[pages])

    def allocate(self, block: Block) -> bool:
        """Sets the block's `page`, given enough `free` ones. Only pinned blocks can prevent it."""
        page = self._find(block.pages)
        if page is None:
            return False
        block.page = page
        self._blocks[page] = block
        self.free -= block.pages
        return True

    def deallocate(self, block: Block) -> None:
        del self._blocks[block.page]
        self._add_gap(block.page, block.pages)
        self.free += block.pages

    def replace(self, old: Block, new: Block) -> None:
        """Hands a block's pages to another block of the same size."""
        new.page = old.page
        self._blocks[new.page] = new

    def _find(self, pages: int) -> int | None:
        page = self._take_gap(pages)
        return self._compact(pages) if page is None else page

    def _take_gap(self, pages: int) -> int | None:
        if pages == self._largest:
            if self._largest_gaps:
                return self._largest_gaps.pop()
            if self._untouched == self._end:
                return None
            self._untouched += pages
            return self._untouched - pages
        extents, larger = self._gaps[pages], self._next_size[pages]
        if extents:
            extent, gaps = extents.popitem()
        elif (first := self._take_gap(larger)) is not None:
            extent, gaps = first // larger, list(reversed(range(first, first + larger, pages)))
        else:
            return None
        page = gaps.pop()
        if gaps:
            extents[extent] = gaps
        return page

    def _add_gap(self, page: int, pages: int) -> None:
        if pages == self._largest:
            self._largest_gaps.append(page)
            return
        extents, larger = self._gaps[pages], self._next_size[pages]
        gaps = extents.setdefault(page // larger, [])
        gaps.append(page)
        if len(gaps) * pages == larger:
            del extents[page // larger]
            self._add_gap(page - page % larger, larger)

    def _compact(self, pages: int) -> int | None:
        """Clears the emptiest extent of that size that has no pinned block, and returns it."""
        free: Counter[int] = Counter()
        for smaller, extents in self._gaps.items():
            for gaps in extents.values() if smaller < pages else ():
                free[gaps[0] - gaps[0] % pages] += smaller * len(gaps)
        for first, _ in free.most_common():
            extent = range(first, first + pages)
            blocks = [block for block in map(self._blocks.get, extent) if block]
            if extent.stop <= self.size and not any(block.pins for block in blocks):
                return first if self._clear(extent, blocks) else None
        return None

    def _clear(self, extent: range, blocks: list[Block]) -> bool:
        """Moves these blocks out. With three sizes or more, pins elsewhere can stop it halfway."""
        gaps = [
            (page, smaller)
            for smaller, larger in self._next_size.items()
            if smaller < len(extent)
            for number in range(extent.start // larger, extent.stop // larger)
            for page in self._gaps[smaller].pop(number, ())
        ]
        moved = []
        # Finding room for a larger block may move small ones, so the larger go first.
        for block in sorted(blocks, key=lambda block: -block.pages):
            if (page := self._find(block.pages)) is None:
                for gap in gaps:
                    self._add_gap(*gap)
                break
            gaps.append((block.page, block.pages))
            moved.append((block, block.page))
            self._blocks[page] = self._blocks.pop(block.page)
            block.page = page
        self._move(moved)
        return len(moved) == len(blocks)


class HostArena:
    """Only copies touch the host's blocks, so a block's pages need not be contiguous.

    The pages of a large block stay together for the next block of that size, for as long as no
    smaller one needs them, because contiguous pages take fewer copies.
    """

    def __init__(self) -> None:
        self.size = self.free = 0
        self._untouched = 0  # No page from here on has been used yet.
        self._loose: list[int] = []
        self._bundles: dict[int, list[list[int]]] = defaultdict(list)  # freed together, by size
        self._pages: dict[Block, list[int]] = {}  # only for blocks of several pages

    def grow_to(self, size: int) -> None:
        self.free += size - self.size
        self.size = size

    def has_gap(self, pages: int) -> bool:
        return self.free >= pages

    def allocate(self, block: Block) -> bool:
        count, loose = block.pages, self._loose
        self.free -= count
        if bundles := self._bundles.get(count):
            pages = bundles.pop()
        else:
            while len(loose) < count:
                first = self._untouched
                self._untouched = min(first + count, self.size)
                loose += range(first, self._untouched) or self._any_bundle()
            pages = sorted(loose[-count:])
            del loose[-count:]
        block.page = pages[0]
        if count > 1:
            self._pages[block] = pages
        return True

    def deallocate(self, block: Block) -> None:
        self.free += block.pages
        if block.pages > 1:
            self._bundles[block.pages].append(self._pages.pop(block))
        else:
            self._loose.append(block.page)

    def replace(self, old: Block, new: Block) -> None:
        new.page = old.page
        if new.pages > 1:
            self._pages[new] = self._pages.pop(old)

    def pages_of(self, block: Block) -> list[int]:
        return self._pages.get(block) or [block.page]

    def _any_bundle(self) -> list[int]:
        return next(filter(None, self._bundles.values())).pop()
