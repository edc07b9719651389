"""Reads the sampling defaults and the end tokens from a checkpoint's generation_config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from appliance.config import SamplingDefaults
from appliance.errors import ConfigError
from appliance.spec.json_files import read_optional
from appliance.spec.suppressed_tokens import read_suppressed
from appliance.wire import Sampling

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# These keys change transformers' output, and we ignore them. Each has its neutral value here.
NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "stop_strings", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    sampling: Sampling
    end_tokens: tuple[int, ...]
    # The engine itself reads the tokens that are always suppressed.
    suppressed_first: tuple[int, ...]
    not_applied: tuple[str, ...]  # These keys are set, but have no effect here.


def read_generation(
    folder: Path,
    vocab_size: int,
    configured: SamplingDefaults = SamplingDefaults(),  # noqa: B008
) -> GenerationConfig:
    """Reads generation_config.json. The operator's `configured` defaults replace its own."""
    file = folder / "generation_config.json"
    stated = read_optional(file)

    def checked(key: str, value: object, kind: Any) -> Any:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{key} in {file}: {error}") from None

    defaults = {key: stated[key] for key in SAMPLING_DEFAULTS if stated.get(key) is not None}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0
    defaults |= {key: value for key, value in asdict(configured).items() if value is not None}
    if defaults.get("top_k") == -1:
        defaults["top_k"] = 0
    types = {field.name: field.type for field in msgspec.structs.fields(Sampling)}
    return GenerationConfig(
        Sampling(**{key: checked(key, value, types[key]) for key, value in defaults.items()}),
        _end_tokens(folder, stated.get("eos_token_id")),
        read_suppressed(folder, vocab_size).first,
        tuple(
            key for key, off in NOT_APPLIED.items() if stated.get(key) not in (None, off, [], {})
        ),
    )


def _end_tokens(folder: Path, stated: Any) -> tuple[int, ...]:
    if stated is None:
        model = read_optional(folder / "config.json")
        stated = model.get("eos_token_id", (model.get("text_config") or {}).get("eos_token_id"))
    tokens = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(token) is int for token in tokens):
        raise ConfigError(f"eos_token_id in {folder} must be a token id or a list of them")
    return tuple(tokens)
