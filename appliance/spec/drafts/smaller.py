"""Checks that a smaller model can draft: it needs the target's tokens and no recurrent layers."""

from pathlib import Path

from appliance.errors import ConfigError
from appliance.spec.drafts.head import misfit
from appliance.spec.families.registry import load_spec
from appliance.spec.model import ModelSpec
from appliance.spec.tokenizer_file import ordinary_tokens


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
    own, wanted = ordinary_tokens(folder), ordinary_tokens(target_folder)
    for token in sorted(own.keys() & wanted.keys()):
        if own[token] != wanted[token]:
            raise misfit(
                f"token {token} of its vocabulary is {own[token]!r}, and the model's is "
                f"{wanted[token]!r}",
            )
    size, needed = min(max(own, default=0) + 1, draft.vocab_size), max(wanted, default=0) + 1
    if size < needed:
        raise misfit(f"its vocabulary has {size} tokens, and the model's has {needed}")
