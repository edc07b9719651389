"""Keeps the template's markers apart from marker text in a request.

The markers in the template's own source are replaced by aliases that no client can guess, and the
rendered prompt is encoded by a tokenizer that knows markers by their aliases alone. So whatever a
request brings stays text, even where the template cuts it up or wraps it in brackets.
"""

import re
import secrets
from collections.abc import Iterable

import tokenizers

from appliance.text.tokenizer import Tokenizer, encode_within


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` at a place; with no texts, nothing."""
    ordered = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


class Aliases:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Digits survive a template's `upper` and `tojson`.
        self.secret = str(secrets.randbits(96) | 1 << 96)
        self._aliases = {
            text: f"<{self.secret}:{token}>" for text, token in tokenizer.markers.items()
        }
        self._pattern = any_of(self._aliases)

        source = tokenizer.backend
        self._backend = tokenizers.Tokenizer(source.model)  # shares the vocabulary's memory
        self._backend.normalizer = source.normalizer
        self._backend.pre_tokenizer = source.pre_tokenizer
        added = source.get_added_tokens_decoder()
        renamed = {token: self._rename(entry) for token, entry in added.items()}
        self._backend.add_tokens(list(renamed.values()))
        self._real = {
            self._backend.token_to_id(entry.content): [token] for token, entry in renamed.items()
        }
        self._real.update(self._spellings().items())

    def disguise(self, trusted: str, only: re.Pattern[str] | None = None) -> str:
        return (only or self._pattern).sub(lambda marker: self._aliases[marker[0]], trusted)

    def reveal(self, text: str) -> str:
        alias = rf"<{self.secret}:(\d+)>"
        text = re.sub(alias, lambda found: self._tokenizer.name(int(found[1])), text)
        return text.replace(self.secret, "")

    def bare_markers(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))

    def encode(self, text: str, limit: int) -> list[int]:
        tokens = []
        for token in encode_within(self._backend, text, limit):
            if token in self._real:
                tokens += self._real[token]
            else:
                tokens.append(token)
        return tokens

    def _rename(self, entry: tokenizers.AddedToken) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(
            self._aliases.get(entry.content, entry.content),
            single_word=entry.single_word,
            lstrip=entry.lstrip,
            rstrip=entry.rstrip,
            normalized=entry.normalized,
        )

    def _spellings(self) -> dict[int, list[int]]:
        """Byte by byte, the markers that the vocabulary's own merges might make out of text."""
        model = self._tokenizer.backend.model
        table = self._tokenizer.token_bytes
        single = {data[0]: token for token, data in enumerate(table) if len(data) == 1}
        return {
            token: [single[byte] for byte in text.encode() if byte in single]
            for text, token in self._tokenizer.markers.items()
            if model.token_to_id(text) == token and text != getattr(model, "unk_token", None)
        }
