"""Checks that a smaller model can draft: it needs the target's tokens and no recurrent layers."""

from pathlib import Path

import msgspec

from appliance.errors import ConfigError
from appliance.spec.drafts.head import misfit
from appliance.spec.families.registry import load_spec
from appliance.spec.model import ModelSpec


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a unigram model has the list


class _AddedToken(msgspec.Struct):
    id: int


class _TokenizerFile(msgspec.Struct):
    model: _TokenizerModel
    added_tokens: list[_AddedToken] = []


def smaller_model(folder: Path) -> ModelSpec:
    spec = load_spec(folder)
    if not all(kind.per_token for kind in spec.cache_kinds()):
        raise ConfigError(
            "it has recurrent layers, which a draft may not have: use one with attention only, or "
            'engine.speculation = "mtp"'
        )
    return spec


def check_same_tokens(folder: Path, draft: ModelSpec, target_folder: Path) -> None:
    """Added tokens may differ, as they do between the sizes of a family."""
    own, wanted = _ordinary_tokens(folder), _ordinary_tokens(target_folder)
    for token in sorted(own.keys() & wanted.keys()):
        if own[token] != wanted[token]:
            raise misfit(
                f"token {token} of its vocabulary is {own[token]!r}, and the model's is "
                f"{wanted[token]!r}",
            )
    size, needed = min(max(own, default=0) + 1, draft.vocab_size), max(wanted, default=0) + 1
    if size < needed:
        raise misfit(f"its vocabulary has {size} tokens, and the model's has {needed}")


def _ordinary_tokens(folder: Path) -> dict[int, str]:
    path = folder / "tokenizer.json"
    try:
        tokenizer = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is not a tokenizer ({error}); fetch it again") from None
    vocabulary, added = tokenizer.model.vocab, {token.id for token in tokenizer.added_tokens}
    if isinstance(vocabulary, list):
        vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
    return {token: piece for piece, token in vocabulary.items() if token not in added}
