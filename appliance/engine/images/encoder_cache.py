"""Keeps account of the runner's pool of image embeddings, like vLLM's encoder cache."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count

from appliance.wire import ImageTile, Request

# Like the KV cache, embeddings are private to a tenant and a cache salt.
TileKey = tuple[str, str, bytes, int, int]


def tile_key(request: Request, tile: ImageTile) -> TileKey:
    return request.owner, request.cache_salt, tile.digest, tile.rows, tile.columns


@dataclass(slots=True, eq=False)
class EncodedTile:
    id: int  # the runner's name for it
    key: TileKey
    tokens: int
    progress: float = 0.0  # the share of its encoding that has been scheduled
    ref_count: int = 1


class EncoderCache:
    """A tile that no sequence holds stays in the pool until its room is needed."""

    def __init__(self, pool_tokens: int) -> None:
        self._available = pool_tokens  # the tokens that are free, or in tiles that nobody holds
        self._free = pool_tokens
        self._tiles: dict[TileKey, EncodedTile] = {}
        self._evictable: OrderedDict[EncodedTile, None] = OrderedDict()  # the next victim is first
        self._freed: list[int] = []  # the runner has not been told of these yet
        self._ids = count()

    def __contains__(self, key: TileKey) -> bool:
        return key in self._tiles

    def hold(self, key: TileKey) -> EncodedTile:
        tile = self._tiles[key]
        if not tile.ref_count:
            del self._evictable[tile]
            self._available -= tile.tokens
        tile.ref_count += 1
        return tile

    def can_allocate(self, tokens: int) -> bool:
        return tokens <= self._available

    def allocate(self, key: TileKey, tokens: int, released: list[int]) -> EncodedTile:
        """Holds a new tile, and adds the ids that the runner must free first to `released`."""
        while self._free < tokens:
            self._discard(self._evictable.popitem(last=False)[0])
        released += self._freed
        self._freed.clear()
        self._free -= tokens
        self._available -= tokens
        tile = self._tiles[key] = EncodedTile(next(self._ids), key, tokens)
        return tile

    def release(self, tile: EncodedTile, *, is_needed_again: bool) -> None:
        """Ends one hold. Tiles that will probably not be needed again are evicted first."""
        tile.ref_count -= 1
        if tile.ref_count:
            return
        self._available += tile.tokens
        if tile.progress < 1:
            self._discard(tile)
        else:
            self._evictable[tile] = None
            self._evictable.move_to_end(tile, last=is_needed_again)

    def _discard(self, tile: EncodedTile) -> None:
        del self._tiles[tile.key]
        self._free += tile.tokens
        self._freed.append(tile.id)
