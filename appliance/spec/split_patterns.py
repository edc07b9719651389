"""Repairs the pattern that splits text into words, where a published tokenizer.json has it wrong.

With a wrong pattern a tokenizer still round-trips, but it gives the model pieces that the model was
not trained on, and up to twice as many of them.
"""

from collections.abc import Container
from pathlib import Path
from typing import Any

from appliance.spec.json_files import read_optional

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_QWEN2 = (
    rf"{_CONTRACTIONS}|{_BEFORE_A_WORD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# This is Qwen2's pattern, with combining marks counted as letters.
_QWEN3_5 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_TEKKEN = (
    rf"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+|{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def repaired_pre_tokenizer(
    folder: Path, pre_tokenizer: dict[str, Any] | None, added_tokens: Container[str]
) -> dict[str, Any] | None:
    """Returns the pre-tokenizer with the right pattern, or None if it needs no repair."""
    pre_tokenizer = pre_tokenizer or {}
    match pre_tokenizer.get("pretokenizers"):
        case [{"pattern": {"Regex": str(stored)}} as split, *others]:
            right = _right_pattern(folder, stored, added_tokens)
            if right != stored:
                steps = [{**split, "pattern": {"Regex": right}}, *others]
                return {**pre_tokenizer, "pretokenizers": steps}
    return None


def _right_pattern(folder: Path, stored: str, added_tokens: Container[str]) -> str:
    model_type = str(read_optional(folder / "config.json").get("model_type"))
    kind = str(read_optional(folder / "tokenizer_config.json").get("tokenizer_class"))
    # transformers has saved Qwen3.5's tokenizer with Qwen2's pattern, and Qwen's with Mistral's.
    # It now loads them with their own patterns, whatever the file has.
    if model_type.startswith("qwen3_5") or kind.startswith("Qwen3_5Tokenizer"):
        return _QWEN3_5
    if kind.startswith("Qwen2Tokenizer"):
        return _QWEN2
    # Mistral Small 3.1 and the models made from it were published with Llama 3's pattern.
    is_mistral = model_type.startswith(("mistral", "ministral"))
    if is_mistral and stored == _LLAMA3 and "<|begin_of_text|>" not in added_tokens:
        return _TEKKEN
    return stored
