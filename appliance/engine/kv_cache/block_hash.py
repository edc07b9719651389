"""Block hashes for prefix caching: keyed, over the scope and every token up to a block's end."""

import secrets
from array import array
from bisect import bisect_left
from hashlib import blake2b

from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import ImageTile

BlockHash = bytes
HASH_BYTES = 16


def is_tail(block_hash: BlockHash) -> bool:
    return len(block_hash) > HASH_BYTES


class BlockHasher:
    """The key lives as long as the cache, so nobody can work out a hash or a collision."""

    def __init__(self) -> None:
        self._keyed = blake2b(key=secrets.token_bytes(32), digest_size=HASH_BYTES)

    def root(self, owner: str, salt: str) -> BlockHash:
        """The parent of a sequence's first block."""
        digest = self._keyed.copy()
        for tag, text in ((b"O", owner), (b"S", salt)):
            field = text.encode(errors="surrogatepass")
            digest.update(tag + len(field).to_bytes(8, "little") + field)
        return digest.digest()

    def extend(
        self,
        hashes: list[BlockHash],
        root: BlockHash,
        tokens: list[int],
        tiles: tuple[ImageTile, ...],
        blocks: int,
    ) -> None:
        """Appends to `hashes` until it covers that many blocks of `tokens`."""
        block_hash = hashes[-1] if hashes else root
        for start in range(len(hashes) * BLOCK_TOKENS, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
            block_hash = self._child(block_hash, tokens, tiles, start, start + BLOCK_TOKENS)
            hashes.append(block_hash)

    def tail(
        self, parent: BlockHash, tokens: list[int], tiles: tuple[ImageTile, ...], end: int
    ) -> BlockHash:
        """Returns the hash of the partly filled block that ends before position `end`."""
        return self._child(parent, tokens, tiles, end - end % BLOCK_TOKENS, end) + b"T"

    def _child(
        self,
        parent: BlockHash,
        tokens: list[int],
        tiles: tuple[ImageTile, ...],
        start: int,
        end: int,
    ) -> BlockHash:
        """Hashes a block's tokens and the tiles that start in it. Its parent covers earlier ones.

        A parent and a tile each have a fixed length, so no two blocks give the same bytes.
        """
        digest = self._keyed.copy()
        if tiles:
            first, last = (bisect_left(tiles, at, key=lambda t: t.start) for at in (start, end))
            for tile in tiles[first:last]:
                place = array("I", (tile.start, tile.rows, tile.columns))
                digest.update(b"I" + place.tobytes() + tile.digest)
        digest.update(b"B" + parent + array("I", tokens[start:end]).tobytes())
        return digest.digest()
