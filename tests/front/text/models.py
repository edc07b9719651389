"""Small tokenizers and chat templates, as model folders with no weights."""

import atexit
import functools
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from appliance.config import ModelConfig
from appliance.front.text.formats.json_calls import DeepSeek
from appliance.front.text.model import TextModel, load_text
from appliance.front.text.output_stream import OutputOptions, OutputStream

EFFORT = int(os.environ.get("FUZZ_EFFORT", 1))  # This multiplies the rounds of seeded tests.
OWN_TEMPLATES = Path(__file__).with_name("templates")
# Other people's chat templates and recorded requests. Tests that need them skip if it is missing.
PUBLISHED_DATA = Path(os.environ.get("PUBLISHED_DATA", "published-data"))
# These map the name of a template to its tool format.
OWN = {
    "hermes": "hermes",
    "qwen_xml": "qwen_xml",
    "gemma4": "gemma4",
    "glm": "glm",
    "granite": "granite",
    "llama3": "llama3",
    "mistral": "mistral",
    "mistral_args": "mistral",
    "plain": "builtin",
}
PUBLISHED = {
    "HuggingFaceTB-SmolLM3-3B": "builtin",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen_xml",
    "Qwen3.5-4B": "qwen_xml",
    "gemma3": "builtin",
    "google-gemma-4-31B-it": "gemma4",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
}
TEMPLATES = OWN | PUBLISHED

SPECIAL = """<s> </s> <|im_start|> <|im_end|> <|turn> <turn|> <|start_header_id|> <|end_header_id|>
<|eot_id|> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
<start_of_turn> <end_of_turn> <|system|> <|user|> <|assistant|>"""
SPECIAL_MARKUP = """<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|python_tag|>
[TOOL_CALLS] [ARGS] <|tool_response> <tool_response|> <|tool_call|>"""
FURTHER_MARKUP = [
    *(
        f"<|{word}|>"
        for word in [
            "start",
            "end",
            "message",
            "channel",
            "constrain",
            "return",
            "call",
            "eom",
            "eot",
        ]
    ),
    *("<|tool|>", "<|/tool|>", "<|/tool_call|>", "[THINK]", "[/THINK]", *DeepSeek.markers),
]
PLAIN_MARKUP = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
PADDING = 37  # The model has this many more tokens than the tokenizer.
CORPUS = [
    'Hello there, the weather in Oslo is "fine" today.\n\nThe café has 12 tables.',
    '{"name": "weather", "arguments": {"city": "Oslo", "days": [1, 2], "ok": true}}\n</function>\n',
    '<parameter=city>\nnull\n</parameter>\n{a:[{b:1}]},"}} "}]',
]

_scratch = tempfile.TemporaryDirectory(prefix="text-models-")
atexit.register(_scratch.cleanup)


def examples(count):
    """Returns the settings for a seeded property test."""
    return settings(
        max_examples=count * EFFORT,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentence_piece(*, metaspace):
    """Returns a tokenizer with byte fallback and a leading space, in either of Llama 2's forms."""
    words = ["▁", *'abcdehilnorstwHO{}":,<>/', "▁t", "he", "▁the", "ll", "▁H", "<s", "<s>"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("l", "l"), ("▁", "H"), ("<", "s"), ("<s", ">")]
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    return tokenizer


@dataclass(frozen=True)
class Sample:
    folder: Path
    text: TextModel
    reference: Tokenizer

    def encode(self, text):
        """Returns the tokens of a text that continues another."""
        tokens = self.reference.encode("</s>" + text, add_special_tokens=False).ids
        return tokens[1:]

    def spell(self, text):
        """Returns one token for each byte of the text."""
        table = self.text.tokenizer.token_bytes
        return [table.index(bytes([byte])) for byte in text.encode()]

    def decode(self, tokens, expected, *, cut=False, **options):
        """Returns a reply's joined pieces and its finish reason."""
        hidden = self.text.hidden_tokens(expected, show_special=False)
        ends = frozenset(self.text.end_tokens)
        decoding = OutputOptions(
            expected=expected, hidden=hidden, starts_text=False, stop_tokens=ends, **options
        )
        decoder = OutputStream(self.text, decoding)
        pieces = []
        for token in tokens:
            pieces += decoder.push(token)
            if decoder.stopped:
                break
        last, reason = decoder.finish(cut=cut)
        return fold(pieces + last), reason


def fold(pieces):
    reply = {"reasoning": "", "text": "", "calls": []}
    for piece in pieces:
        if piece.kind == "call":
            reply["calls"].append([piece.text, ""])
        elif piece.kind == "arguments":
            reply["calls"][-1][1] += piece.text
        elif piece.kind == "late_thought":
            thoughts = filter(None, [reply["reasoning"], reply["text"].strip("\n")])
            reply |= {"reasoning": "\n".join(thoughts), "text": ""}
        elif piece.kind != "call_end":
            reply[piece.kind] += piece.text
    return reply


def template_file(name):
    files = [
        folder / f"{name}.jinja" for folder in (OWN_TEMPLATES, PUBLISHED_DATA / "chat-templates")
    ]
    for file in [*files, PUBLISHED_DATA / "checkpoints" / name / "chat_template.jinja"]:
        if file.exists():
            return file
    pytest.skip("the published templates are not here")


def save(folder, template, kind="bytes"):
    """`kind` is "bytes", "metaspace", "legacy", or "spelt", which has no tokens for markup."""
    sentence = kind in ("metaspace", "legacy")
    tokenizer = sentence_piece(metaspace=kind == "metaspace") if sentence else byte_level()
    tokenizer.add_special_tokens(SPECIAL.split())
    if kind != "spelt":
        tokenizer.add_special_tokens(SPECIAL_MARKUP.split())
        if template and template not in TEMPLATES:
            tokenizer.add_special_tokens(FURTHER_MARKUP)
        plain = [*PLAIN_MARKUP.split(), "<table>"]
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    if template:
        (folder / "chat_template.jinja").write_text(template_file(template).read_text())
    ends = [tokenizer.token_to_id(text) for text in ("<|im_end|>", "<turn|>", "<|eot_id|>")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return tokenizer


@functools.cache
def sample(template="hermes", kind="bytes"):
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    tokenizer = save(folder, template, kind)
    size = tokenizer.get_vocab_size() + PADDING
    return Sample(folder, load_text(folder, ModelConfig("sample"), size), tokenizer)
