"""Remembers the tokens of pieces of prompts, so that a turn does not tokenize its history again."""

import threading
from array import array
from collections import Counter, OrderedDict
from hashlib import blake2b
from typing import NamedTuple

MAX_TOKENS = 1 << 22  # of all keys: 16 MiB
ENTRY_TOKENS = 64  # what an entry takes besides its tokens


class Scope(NamedTuple):
    """As in the KV cache, two scopes share nothing, and so cannot time each other's prompts."""

    owner: str
    salt: str = ""

    def name_of(self, piece: str) -> bytes:
        text = f"{len(self.salt)}:{self.salt}{piece}"
        return blake2b(text.encode(errors="surrogatepass"), digest_size=32).digest()


class TokenCache:
    """For any thread. When it is full, the key that holds the most loses its least recent piece."""

    def __init__(self) -> None:
        self._pieces: dict[str, OrderedDict[bytes, array[int]]] = {}  # by owner
        self._held: Counter[str] = Counter()
        self._total = 0
        self._lock = threading.Lock()

    def get(self, owner: str, name: bytes) -> "array[int] | None":
        with self._lock:
            pieces = self._pieces.get(owner)
            if pieces is None or name not in pieces:
                return None
            pieces.move_to_end(name)
            return pieces[name]

    def put(self, owner: str, name: bytes, tokens: list[int]) -> None:
        packed = array("I", tokens)
        with self._lock:
            if self._pieces.setdefault(owner, OrderedDict()).setdefault(name, packed) is packed:
                self._count(owner, len(packed) + ENTRY_TOKENS)
            while self._total > MAX_TOKENS:
                ((largest, _),) = self._held.most_common(1)
                _, dropped = self._pieces[largest].popitem(last=False)
                self._count(largest, -len(dropped) - ENTRY_TOKENS)

    def _count(self, owner: str, tokens: int) -> None:
        self._held[owner] += tokens
        self._total += tokens
