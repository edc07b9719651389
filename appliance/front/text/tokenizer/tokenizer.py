"""Converts text to tokens and back, with the checkpoint's tokenizer.json."""

from collections.abc import Callable, Iterable
from pathlib import Path

import tokenizers

from appliance.errors import ConfigError
from appliance.front.text.errors import TooLongError
from appliance.front.text.tokenizer.vocabulary import read_vocabulary
from appliance.spec.added_tokens import is_marker
from appliance.spec.tokenizer_file import named_tokens, read_tokenizer

SLICE_CHARACTERS = 1 << 16
CUT_TOKENS = 16  # A cut between two slices adds fewer tokens than this.


Check = Callable[[], None]  # Long work calls this at intervals, and stops if it raises.


def no_check() -> None:
    pass


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_buffer(read_tokenizer(folder))
        except ValueError as error:
            raise ConfigError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        self.backend.no_padding()
        self.backend.no_truncation()
        self.vocab_size = vocab_size
        self.token_bytes, self.marks_start = read_vocabulary(self.backend, vocab_size)
        added = self.backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        # Markers are the added tokens, special or not, that give a conversation its structure.
        self.markers: dict[str, int] = {
            entry.content: token
            for token, entry in added.items()
            if is_marker(entry.content, special=entry.special)
        }
        sample = self.backend.encode("a")
        own = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self.opening: list[int] = sample.ids[: own[0]] if own else sample.ids
        self.closing: list[int] = sample.ids[own[-1] + 1 :] if own else []
        self.bos = self.markers.get(named_tokens(folder).get("bos_token", ""))

    def encode(self, text: str, limit: int, check: Check = no_check) -> list[int]:
        """Encodes raw text, in which markers are tokens. Raises TooLongError far above `limit`."""
        return encode_within(self.backend, text, limit, check)

    def frame(self, tokens: list[int]) -> list[int]:
        """Adds the special tokens that the tokenizer puts around every text."""
        return self.opening + tokens + self.closing

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.token_bytes.__getitem__, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.marks_start else text

    def name(self, token: int) -> str:
        """Returns the token as the vocabulary writes it."""
        return self.backend.id_to_token(token) or ""


def encode_within(backend: tokenizers.Tokenizer, text: str, limit: int, check: Check) -> list[int]:
    """Encodes `text`, unless its first slices show that it has more than `limit` tokens."""
    if len(text) > max(SLICE_CHARACTERS, 4 * limit):
        count = 0
        for slices, start in enumerate(range(0, len(text), SLICE_CHARACTERS), start=1):
            check()
            end = min(start + SLICE_CHARACTERS, len(text))
            count += len(_encode(backend, text[start:end]))
            if count - slices * CUT_TOKENS > limit:
                raise TooLongError(count * len(text) // end)
    check()
    return _encode(backend, text).ids


def _encode(backend: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    # Unlike `encode`, this releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0]
