"""The interface of a layer: a callable that replaces `x` with its result."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from appliance.ops.interface import Batch, LayerCache, Linear

_MERGED_TOKENS = 1024


class ImageTokens(NamedTuple):
    """The tokens of a batch whose embeddings come from the vision encoder."""

    tokens: Tensor  # their indices in the batch
    pool_rows: Tensor  # their rows of `pool`
    pool: Tensor  # [rows, embeddings, hidden]: the input embedding, and then deepstack's

    def embeddings(self, which: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields some of the tokens with their embeddings, so that the copies stay small."""
        for first in range(0, len(self.tokens), _MERGED_TOKENS):
            part = slice(first, first + _MERGED_TOKENS)
            yield self.tokens[part], self.pool[self.pool_rows[part], which].float()


class ForwardPass(NamedTuple):
    """The inputs that all the blocks of one forward pass share."""

    batch: Batch
    tokens: int
    residual: Tensor
    caches_only: bool = False  # the block only has to fill its cache, and may skip its output
    images: ImageTokens | None = None


class Layer(Protocol):
    @property
    def reader(self) -> Linear | None:
        """The only matrix that reads `x`, if there is just one. See `Ops.add_norm`."""

    def __call__(self, x: Tensor, forward: ForwardPass, cache: LayerCache | None) -> None: ...
