"""HeadSpec describes every kind of draft head: MTP, EAGLE-3 and Gemma's assistant."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from appliance.errors import ConfigError
from appliance.spec.blocks import MatrixSpec, NormSpec, Source
from appliance.spec.model import ModelSpec


class TapsSpec(Struct, frozen=True):
    """EAGLE-3's auxiliary hidden state: `projection(norm(concatenated inputs of some blocks))`."""

    blocks: tuple[int, ...]
    projection: MatrixSpec
    norm: NormSpec | None = None  # normalizes the concatenation
    own_norms: tuple[NormSpec, ...] = ()  # or these normalize each block's part


class HeadSpec(ModelSpec, frozen=True, kw_only=True):
    """A small decoder that reads a token's embedding and the hidden state that predicted it.

    The first draft token uses the target's hidden state, and each later one the head's own.
    """

    state_size: int
    taps: TapsSpec | None = None  # with None, it reads the target's final hidden state
    embedding_norm: NormSpec | None = None
    state_norm: NormSpec | None = None
    # `join` projects both inputs to the residual. Without it, the first attention layer reads both,
    # and the residual starts as the hidden state, which is normalized if `normed_residual`.
    join: MatrixSpec | None = None
    normed_residual: bool = False
    # The hidden state for the next draft is the residual, its final norm, or a projection of that.
    next_state: Literal["residual", "normed"] | MatrixSpec = "normed"
    # With a reduced vocabulary, this names the tensor that has each logit's token minus its index.
    token_offsets: str | None = None
    own_prefix: str = ""  # marks its tensors in a checkpoint that it shares with the target
    spare: tuple[str, ...] = ()  # prefixes of tensors that drafting has no use for

    def accounts_for(self, tensor: str) -> bool:
        return tensor.startswith(self.own_prefix) and not tensor.startswith(self.spare)


def as_head(layers: ModelSpec, /, **fields: Any) -> HeadSpec:
    return HeadSpec(**asdict(layers) | fields)


def target_embedding(target: ModelSpec) -> MatrixSpec:
    return replace(target.embedding, borrowed=True)


def target_head(target: ModelSpec) -> MatrixSpec:
    return replace(target_embedding(target), sources=(Source("lm_head", target.vocab_size),))


def first_block(spec: ModelSpec, layer: int) -> int:
    """Returns the index of a layer's first block, or past the last layer the number of blocks."""
    names = [block.norm.name or "" if block.norm else "" for block in spec.blocks]
    prefix = f"layers.{layer}."
    return next((at for at, name in enumerate(names) if name.startswith(prefix)), len(names))


def renamed(part: Any, old: str, new: str) -> Any:
    """Returns a copy of a part of a spec, with its tensors under another prefix."""
    match part:
        case str() if part.startswith(old):
            return new + part.removeprefix(old)
        case Struct():
            fields = {name: renamed(value, old, new) for name, value in asdict(part).items()}
            return type(part)(**fields)
        case (Struct(), *_):
            return tuple(renamed(item, old, new) for item in part)
    return part


def misfit(reason: str) -> ConfigError:
    return ConfigError(f"it does not fit this model: {reason}")


def check_fit(what: str, own: object, wanted: object) -> None:
    if own != wanted:
        raise misfit(f"{what} is {own}, and the model's is {wanted}")
