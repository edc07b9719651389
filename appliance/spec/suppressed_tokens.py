"""The tokens that a checkpoint's generation_config.json rules out, for both processes."""

from pathlib import Path
from typing import NamedTuple

from appliance.errors import ConfigError
from appliance.spec.json_files import read_optional


class Suppressed(NamedTuple):
    always: tuple[int, ...]
    first: tuple[int, ...]  # barred as an output's first token; empty if `always` is all


def read_suppressed(folder: Path, vocab_size: int) -> Suppressed:
    """As in transformers, an id that the model lacks is skipped."""
    file = folder / "generation_config.json"
    stated = read_optional(file)

    def tokens(key: str) -> tuple[int, ...]:
        listed = [] if stated.get(key) is None else stated[key]
        if not (isinstance(listed, list) and all(type(token) is int for token in listed)):
            raise ConfigError(f"{key} in {file} must be a list of token ids")
        return tuple(sorted({token for token in listed if 0 <= token < vocab_size}))

    always, first = tokens("suppress_tokens"), tokens("begin_suppress_tokens")
    if len(both := {*always, *first}) == vocab_size:
        raise ConfigError(f"{file} suppresses every token")
    return Suppressed(always, tuple(sorted(both)) if first else ())
