"""Divides the memory of each tier between the kinds of layer state."""

from collections.abc import Sequence

from msgspec import Struct

from appliance.errors import ConfigError
from appliance.spec.kv_cache import BLOCK_TOKENS, CacheKind
from appliance.system.resources import MIB

LONGEST_CONTEXT = 1 << 24
TYPICAL_TOKENS = 4096
MAX_DRAFTED_TOKENS = 256  # past this a step is bound by arithmetic on any device


class PoolSize(Struct, frozen=True):
    """The blocks of one kind in each tier. Elsewhere `kind` is an index into a tuple of these."""

    kind: CacheKind
    device_blocks: int
    host_blocks: int


class Capacity(Struct, frozen=True):
    """What the runner has room for."""

    pools: tuple[PoolSize, ...]
    vocab_size: int
    max_context: int
    max_rows: int
    max_step_tokens: int
    max_logit_rows: int  # positions that may get logits in one step; at least `max_rows`
    speculates: bool = False

    @property
    def kinds(self) -> tuple[CacheKind, ...]:
        return tuple(pool.kind for pool in self.pools)

    @property
    def device_tokens(self) -> int:
        return tokens_held(self.pools)[0]

    @property
    def host_tokens(self) -> int:
        return tokens_held(self.pools)[1]

    @property
    def max_drafted_tokens(self) -> int:
        """Of a step with drafts, all told."""
        most = min(MAX_DRAFTED_TOKENS, self.max_step_tokens, self.max_logit_rows)
        return most if self.speculates else 0

    @property
    def max_drafting_rows(self) -> int:
        return min(self.max_rows, self.max_drafted_tokens // 2)


def context_that_fits(
    kinds: Sequence[CacheKind], *, device_bytes: int, max_step_tokens: int
) -> int:
    """The longest context for which `plan_pools` succeeds; 0 if there is none."""
    low, high = 0, LONGEST_CONTEXT // BLOCK_TOKENS
    while low < high:
        middle = (low + high + 1) // 2
        least = [kind.least_blocks(middle * BLOCK_TOKENS, max_step_tokens) for kind in kinds]
        if _size(kinds, least) <= device_bytes:
            low = middle
        else:
            high = middle - 1
    return low * BLOCK_TOKENS


def plan_pools(
    kinds: Sequence[CacheKind],
    *,
    device_bytes: int,
    host_bytes: int,
    max_context: int,
    max_rows: int,
    max_step_tokens: int,
) -> tuple[PoolSize, ...]:
    """Makes room for one longest sequence, and shares the rest as typical sequences would use it.

    Raises ConfigError if a tier is too small.
    """
    least = [kind.least_blocks(max_context, max_step_tokens) for kind in kinds]
    if _size(kinds, least) > device_bytes:
        raise ConfigError(
            f"a context of {max_context} tokens needs {_mib(_size(kinds, least))} MiB of device "
            f"cache and there are {max(device_bytes, 0) // MIB}: lower model.max_context or raise "
            "cache.device_mib"
        )
    one_each = [1] * len(kinds)
    if 0 < host_bytes < _size(kinds, one_each):
        raise ConfigError(
            f"cache.host_mib is too small for this model: give it at least "
            f"{_mib(_size(kinds, one_each))}, or 0 to turn the host tier off"
        )

    # Once every row can have a typical sequence, more memory is best spent on longer ones.
    tokens = min(TYPICAL_TOKENS, max_context)
    while tokens < max_context:
        longer = min(2 * tokens, max_context)
        if _size(kinds, _typical_blocks(kinds, longer)) * max_rows > device_bytes:
            break
        tokens = longer
    typical = _typical_blocks(kinds, tokens)
    device = _share(kinds, device_bytes, least, typical)
    host = _share(kinds, host_bytes, one_each, typical) if host_bytes > 0 else [0] * len(kinds)
    return tuple(map(PoolSize, kinds, device, host))


def tokens_held(pools: Sequence[PoolSize]) -> tuple[int, int]:
    """How many tokens the device and the host hold, in the layers that keep the most of them."""
    counted = [p for p in pools if p.kind.per_token and type(p.kind) is type(pools[0].kind)]
    return (
        min((pool.device_blocks for pool in counted), default=0) * BLOCK_TOKENS,
        min((pool.host_blocks for pool in counted), default=0) * BLOCK_TOKENS,
    )


def _typical_blocks(kinds: Sequence[CacheKind], tokens: int) -> list[int]:
    return [kind.typical_blocks(tokens) for kind in kinds]


def _share(
    kinds: Sequence[CacheKind], total_bytes: int, least: list[int], typical: list[int]
) -> list[int]:
    spare_bytes = total_bytes - _size(kinds, least)
    typical_bytes = _size(kinds, typical)
    blocks = [
        floor + spare_bytes * weight // typical_bytes
        for floor, weight in zip(least, typical, strict=True)
    ]
    # Rounding down to large blocks leaves room for many small ones.
    smallest = min(range(len(kinds)), key=lambda index: kinds[index].block_bytes)
    blocks[smallest] += (total_bytes - _size(kinds, blocks)) // kinds[smallest].block_bytes
    return blocks


def _size(kinds: Sequence[CacheKind], blocks: list[int]) -> int:
    return sum(kind.block_bytes * count for kind, count in zip(kinds, blocks, strict=True))


def _mib(size_bytes: int) -> int:
    return -(-size_bytes // MIB)
