"""Block hashes for prefix caching. Each covers all the tokens and images up to its block's end."""

from array import array
from bisect import bisect_left
from functools import cached_property
from hashlib import blake2b

from msgspec import msgpack

from appliance.spec.kv_cache import BLOCK_TOKENS
from appliance.wire import Request

BlockHash = bytes
HASH_BYTES = 16


def is_partial(block_hash: BlockHash) -> bool:
    return len(block_hash) > HASH_BYTES


class BlockHasher:
    """Hashes the blocks of one request's choices.

    The chain begins with the tenant and the cache salt, so no block is shared across either. It is
    keyed with a secret of this process, so nobody can work out a hash or a collision.
    """

    def __init__(self, secret: bytes, request: Request) -> None:
        self._request = request
        self._keyed = blake2b(key=secret, digest_size=HASH_BYTES)
        root = self._keyed.copy()
        root.update(b"R" + msgpack.encode((request.owner, request.cache_salt)))
        self._root = root.digest()

    @cached_property
    def prompt_hashes(self) -> list[BlockHash]:
        hashes: list[BlockHash] = []
        self.extend(hashes, self._request.prompt, len(self._request.prompt) // BLOCK_TOKENS)
        return hashes

    def extend(self, hashes: list[BlockHash], tokens: list[int], blocks: int) -> None:
        """Appends to `hashes` until it covers that many blocks of `tokens`."""
        block_hash = hashes[-1] if hashes else self._root
        for start in range(len(hashes) * BLOCK_TOKENS, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
            block_hash = self._child(block_hash, tokens, start, start + BLOCK_TOKENS)
            hashes.append(block_hash)

    def partial(self, parent: BlockHash, tokens: list[int], end: int) -> BlockHash:
        """Returns the hash of the partly filled block that ends before position `end`."""
        return self._child(parent, tokens, end - end % BLOCK_TOKENS, end) + b"P"

    def _child(self, parent: BlockHash, tokens: list[int], start: int, end: int) -> BlockHash:
        """Hashes a block's tokens and the image tiles that start in it, after its parent."""
        digest = self._keyed.copy()
        if tiles := self._request.images:
            first, last = (bisect_left(tiles, at, key=lambda t: t.start) for at in (start, end))
            digest.update(b"I" + msgpack.encode(tiles[first:last]) if first < last else b"")
        digest.update(b"B" + parent + array("I", tokens[start:end]).tobytes())
        return digest.digest()
