"""Reads tokenizer.json with the additions and repairs of transformers, for both processes."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import msgspec

from appliance.errors import ConfigError
from appliance.spec.json_files import decode, read_bytes, read_optional
from appliance.spec.split_patterns import repaired_pre_tokenizer


class _AddedToken(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # defaults to true for a token that is not special
    special: bool = False
    id: int = 0


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[int, _AddedToken] | None = None


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a Unigram model has pieces and scores


class _TokenizerFile(msgspec.Struct):
    model: msgspec.Raw
    added_tokens: list[_AddedToken] = []
    pre_tokenizer: dict[str, Any] | None = None


def refuse_tekken(source: object, names: Container[str]) -> None:
    """`names` are the files of a folder or of a hub repository."""
    if "tekken.json" in names and "tokenizer.json" not in names:
        raise ConfigError(
            f"{source} has tekken.json, Mistral's own tokenizer format, and no tokenizer.json. "
            "Use a repository that has one, such as unsloth/Devstral-Small-2507 for "
            "mistralai/Devstral-Small-2507"
        )


def read_tokenizer(folder: Path) -> bytes:
    """Returns the text of tokenizer.json, with the listed tokens and the model's own pattern."""
    refuse_tekken(folder, [path.name for path in folder.iterdir()])
    file = folder / "tokenizer.json"
    source = read_bytes(file)
    tokenizer = decode(file, source, _TokenizerFile)
    changes = {
        "added_tokens": _with_listed_tokens(file, tokenizer),
        "pre_tokenizer": repaired_pre_tokenizer(
            folder, tokenizer.pre_tokenizer, [token.content for token in tokenizer.added_tokens]
        ),
    }
    if not any(changes.values()):
        return source
    fields: dict[str, Any] = decode(file, source, dict[str, msgspec.Raw])
    return msgspec.json.encode(fields | {key: value for key, value in changes.items() if value})


def _with_listed_tokens(file: Path, tokenizer: _TokenizerFile) -> list[_AddedToken] | None:
    """Returns all the added tokens, or None if tokenizer.json has them as they are listed.

    A listed token keeps the id that tokenizer.json has for its text, or else takes the next.
    """
    added = {token.content: token for token in tokenizer.added_tokens}
    changed = [
        token
        for token in _listed_tokens(file.parent, added)
        if token.content and token != added.get(token.content)
    ]
    if not changed:
        return None

    vocab = decode(file, tokenizer.model, _Vocabulary).vocab
    ids = _ids_of(vocab)
    size = max([len(vocab), *(token.id + 1 for token in added.values())])
    ids |= {content: token.id for content, token in added.items()}
    for token in changed:
        token.id = ids.setdefault(token.content, size)
        size = max(size, token.id + 1)
        added[token.content] = token
    return sorted(added.values(), key=lambda token: token.id)


def ordinary_tokens(folder: Path) -> dict[int, str]:
    """Returns the text of each token in tokenizer.json that is not an added token, by its id."""
    file = folder / "tokenizer.json"
    tokenizer = decode(file, read_bytes(file), _TokenizerFile)
    vocab = decode(file, tokenizer.model, _Vocabulary).vocab
    added = {token.id for token in tokenizer.added_tokens}
    return {i: piece for piece, i in _ids_of(vocab).items() if i not in added}


def _ids_of(vocab: dict[str, int] | list[tuple[str, float]]) -> dict[str, int]:
    return vocab if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}


def named_tokens(folder: Path) -> dict[str, str]:
    """Returns the text of each token that has a role, by names such as `bos_token`."""
    settings = read_optional(folder / "special_tokens_map.json")
    settings |= read_optional(folder / "tokenizer_config.json")
    return {
        name: text
        for name, value in settings.items()
        if name.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }


def _listed_tokens(folder: Path, known: Container[str]) -> list[_AddedToken]:
    """Returns the tokens that tokenizer_config.json lists, or in older checkpoints another file."""
    settings, older = folder / "tokenizer_config.json", folder / "added_tokens.json"
    listed = None
    if settings.exists():
        listed = decode(settings, read_bytes(settings), _Settings).added_tokens_decoder
    if listed is None:
        ids = decode(older, read_bytes(older), dict[str, int]) if older.exists() else {}
        listed = {i: _AddedToken(content) for content, i in ids.items() if content not in known}
    for token_id, token in listed.items():
        token.id = token_id
        token.normalized = not token.special if token.normalized is None else token.normalized
    return sorted(listed.values(), key=lambda token: token.id)
