"""Asks the front for the pixels of tiles shortly before they are encoded, within a memory limit."""

from collections import Counter

from appliance.engine.sequence import Sequence
from appliance.engine.tenants import TenantState
from appliance.wire import Pixels, PixelsWanted


class PixelBuffer:
    """Holds pixels from the moment that they are asked for until the encoder takes them.

    Amounts are in tokens. Each tenant may have its fraction of `pool_tokens`, or one tile of any
    size, and all tenants together may have twice `pool_tokens`.
    """

    def __init__(self, pool_tokens: int) -> None:
        self.wanted: list[PixelsWanted] = []  # for the next report
        self._pool_tokens = pool_tokens
        # By sequence and the tile's index. None stands for pixels that have not arrived yet.
        self._pixels: dict[Sequence, dict[int, bytes | None]] = {}
        self._tokens: Counter[TenantState] = Counter()

    @property
    def is_waiting(self) -> bool:
        return any(None in tiles.values() for tiles in self._pixels.values())

    def has_asked(self, sequence: Sequence, index: int) -> bool:
        return index in self._pixels.get(sequence, ())

    def has_arrived(self, sequence: Sequence, index: int) -> bool:
        return self._pixels.get(sequence, {}).get(index) is not None

    def is_within_share(self, tenant: TenantState, tokens: int) -> bool:
        held = self._tokens[tenant]
        return not held or held + tokens <= tenant.fraction * self._pool_tokens

    def has_room(self, tokens: int) -> bool:
        return self._tokens.total() + tokens <= 2 * self._pool_tokens

    def ask(self, sequence: Sequence, index: int) -> None:
        group = sequence.group
        self._pixels.setdefault(sequence, {})[index] = None
        self._tokens[group.tenant] += group.request.images[index].tokens
        self.wanted.append(PixelsWanted(group.request.id, index))

    def waiting_for(self, pixels: Pixels) -> list[Sequence]:
        """Returns the choices of the request that have asked for this tile."""
        return [
            sequence
            for sequence, tiles in self._pixels.items()
            if sequence.group.request.id == pixels.request and pixels.tile in tiles
        ]

    def store(self, sequence: Sequence, pixels: Pixels) -> None:
        self._pixels[sequence][pixels.tile] = pixels.data

    def take(self, sequence: Sequence, index: int) -> bytes | None:
        """Frees a tile's room, if it has any, and returns its pixels if they have arrived."""
        if not self.has_asked(sequence, index):
            return None
        self._tokens[sequence.group.tenant] -= sequence.group.request.images[index].tokens
        return self._pixels[sequence].pop(index)

    def forget(self, sequence: Sequence) -> None:
        for index in list(self._pixels.get(sequence, ())):
            self.take(sequence, index)
        self._pixels.pop(sequence, None)
