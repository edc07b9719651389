"""A tokenizer that was saved with another model's pattern splits text as transformers does."""

import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2

from appliance.spec.tokenizer_file import read_tokenizer
from tests.support.checkpoints import save_tokenizer

LLAMA3 = TikTokenConverter().pattern
TEXT = "नमस्ते दुनिया, สวัสดีครับ! It's camelCase 12345 a/b.\n/ 'The' END"


def save(folder, model_type, tokenizer_class, pattern, added=()):
    save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if (
        "mistral" in model_type
    ):  # transformers repairs only a tokenizer with a vocabulary this large
        tokenizer.model = models.BPE({f"word{n}": n for n in range(100_001)}, [])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    return tokenizer


def words(tokenizer):
    return tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "pattern"),
    [
        ("qwen3_5", "Qwen2Tokenizer", QWEN2),
        ("qwen3_5_moe", "TokenizersBackend", QWEN2),
        ("qwen3", "Qwen2Tokenizer", LLAMA3),
        ("mistral3", "PreTrainedTokenizerFast", LLAMA3),
        ("mistral", "PreTrainedTokenizerFast", LLAMA3),
    ],
)
def test_a_wrong_pattern_is_repaired(tmp_path, model_type, tokenizer_class, pattern):
    stored = save(tmp_path, model_type, tokenizer_class, pattern)
    theirs = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex="mistral" in model_type)
    ours = Tokenizer.from_buffer(read_tokenizer(tmp_path))
    assert words(ours) == words(theirs.backend_tokenizer) != words(stored)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "pattern", "added"),
    [
        ("qwen3", "Qwen2Tokenizer", QWEN2, ()),
        ("llama", "PreTrainedTokenizerFast", LLAMA3, ()),
        ("mistral", "PreTrainedTokenizerFast", LLAMA3, ["<|begin_of_text|>"]),
    ],
)
def test_a_right_one_is_left_alone(tmp_path, model_type, tokenizer_class, pattern, added):
    save(tmp_path, model_type, tokenizer_class, pattern, added)
    assert read_tokenizer(tmp_path) == (tmp_path / "tokenizer.json").read_bytes()
