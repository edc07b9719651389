"""Finds the bytes that each token stands for, as the tokenizer's decoder defines them."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import tokenizers

from appliance.errors import ConfigError

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def read_vocabulary(tokenizer: tokenizers.Tokenizer, size: int) -> tuple[list[bytes], bool]:
    """Returns each token's bytes, and whether the tokenizer adds a space at the start of a text."""
    steps = _decoder_steps(tokenizer)
    added = tokenizer.get_added_tokens_decoder()
    byte_level = [step["type"] for step in steps] == ["ByteLevel"]
    spell, marks_start = (_byte_level(), False) if byte_level else _sentence_piece(steps)
    table = []
    for token in range(size):
        name = tokenizer.id_to_token(token)
        if name is None:
            table.append(b"")
        elif token in added and (byte_level or added[token].special):
            table.append(name.encode())
        else:
            table.append(spell(name))
    return table, marks_start


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    if tokenizer.decoder is None:
        return []
    decoder = msgspec.json.decode(tokenizer.decoder.__getstate__())
    return list(decoder["decoders"]) if decoder["type"] == "Sequence" else [decoder]


def _byte_level() -> Callable[[str], bytes]:
    # Printable bytes stand for themselves, and the others for the code points from 256 on.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    to_byte = dict(enumerate(hidden, start=256))

    def spell(name: str) -> bytes:
        try:
            return name.translate(to_byte).encode("latin-1")
        except UnicodeEncodeError:
            return name.encode()

    return spell


def _sentence_piece(steps: list[dict[str, Any]]) -> tuple[Callable[[str], bytes], bool]:
    if not steps:  # Without a decoder, each token is a word.
        return lambda name: f" {name}".encode(), True
    replacements = []
    byte_fallback = marks_start = False
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old}:
                replacements.append((old, " "))
                marks_start = step.get("prepend_scheme") != "never"
            case {"type": "Strip", "content": " ", "start": 1, "stop": 0}:
                marks_start = True
            case {"type": "ByteFallback"}:
                byte_fallback = True
            case {"type": "Fuse"}:
                pass
            case _:
                raise ConfigError(
                    f"tokenizer.json has a {step['type']} decoder that is not implemented; "
                    "byte-level and SentencePiece tokenizers are"
                )

    def spell(name: str) -> bytes:
        if byte_fallback and (byte := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            name = name.replace(old, new)
        return name.encode()

    return spell, marks_start
