"""Converts tokens to text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Container

from appliance.front.text.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds back only the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int], *, starts_text: bool) -> None:
        """With `starts_text`, the leading space that SentencePiece adds to a text is removed."""
        self._token_bytes = tokenizer.token_bytes
        self._hidden = hidden
        self._strip_space = starts_text and tokenizer.marks_start
        self._held = b""

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._held + self._token_bytes[token]
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
