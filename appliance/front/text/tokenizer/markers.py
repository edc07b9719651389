"""Keeps a request's text from becoming a marker, which is a control token such as <|im_end|>.

The markers in the template's source are replaced by aliases that no client can guess, and the
rendered prompt is encoded by a tokenizer that knows markers only by their aliases. So whatever a
request contains stays text, even if the template cuts it up or wraps it in brackets.

An alias is a secret followed by the marker's token id. It is all digits, which no filter changes.
"""

import re
import secrets
from array import array
from collections.abc import Iterable, Iterator

import tokenizers

from appliance.front.tenant_cache import CacheScope, TenantCache
from appliance.front.text.errors import TooLongError
from appliance.front.text.tokenizer.tokenizer import (
    SLICE_CHARACTERS,
    Check,
    Tokenizer,
    encode_within,
    no_check,
)

SECRET_DIGITS = 40
ID_DIGITS = 8
PIECE_CHARACTERS = 1024  # A cached piece of a prompt ends at the first marker after this many.
CACHE_BYTES = 16 << 20  # All tenants share this for the tokens of their prompts' pieces.


def random_digits() -> str:
    lowest = 10 ** (SECRET_DIGITS - 1)
    return str(lowest + secrets.randbelow(9 * lowest))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for the longest of `texts`. If there are none, it never matches."""
    ordered = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


class Aliases:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._secret = random_digits()
        self._alias_pattern = re.compile(rf"{self._secret}([0-9]{{{ID_DIGITS}}})")
        self._aliases = {
            text: f"{self._secret}{token:0{ID_DIGITS}}" for text, token in tokenizer.markers.items()
        }
        self._pattern = any_of(self._aliases)

        source = tokenizer.backend
        self._backend = tokenizers.Tokenizer(source.model)  # This shares the vocabulary's memory.
        self._backend.normalizer = source.normalizer
        self._backend.pre_tokenizer = source.pre_tokenizer
        added = source.get_added_tokens_decoder()
        renamed = {token: self._rename(entry) for token, entry in added.items()}
        self._backend.add_tokens(list(renamed.values()))
        self._real = {
            self._backend.token_to_id(entry.content): [token] for token, entry in renamed.items()
        }
        self._real.update(self._spellings().items())
        # The tokenizer splits a text at these markers first, whatever precedes them. So cutting the
        # text in front of one changes no token.
        whole_words = any(entry.single_word for entry in added.values())
        self._cuts = any_of(
            self._aliases[entry.content]
            for entry in added.values()
            if entry.content in self._aliases
            and not (whole_words or entry.lstrip or entry.normalized)
        )
        self._cache: TenantCache[array[int]] = TenantCache(CACHE_BYTES)

    def to_aliases(self, trusted: str, only: re.Pattern[str] | None = None) -> str:
        return (only or self._pattern).sub(lambda marker: self._aliases[marker[0]], trusted)

    def reveal(self, text: str) -> str:
        return self._alias_pattern.sub(lambda alias: self._tokenizer.name(int(alias[1])), text)

    def leaks(self, text: str) -> bool:
        """Says whether half of the secret appears outside an alias. Less could be a guess."""
        rest, half = self._alias_pattern.sub(" ", text), SECRET_DIGITS // 2
        return self._secret[:half] in rest or self._secret[half:] in rest

    def bare_markers(self, text: str) -> set[str]:
        return set(self._pattern.findall(text))

    def encode(self, text: str, limit: int, check: Check = no_check) -> list[int]:
        tokens = []
        for token in encode_within(self._backend, text, limit, check):
            if token in self._real:
                tokens += self._real[token]
            else:
                tokens.append(token)
        return tokens

    def encode_in_pieces(self, text: str, limit: int, scope: CacheScope, check: Check) -> list[int]:
        """Returns what `encode` does, and reuses the tokens of pieces that the scope has sent."""
        tokens: list[int] = []
        for start, end in self._pieces(text):
            is_long = len(text) > 4 * limit and len(text) - start > SLICE_CHARACTERS
            if is_long and len(tokens) > limit:
                raise TooLongError(len(tokens) * len(text) // start)
            digest = scope.digest(text[start:end].encode(errors="surrogatepass"))
            if (known := self._cache.get(scope, digest)) is not None:
                tokens += known
                continue
            try:
                found = self.encode(text[start:end], limit, check)
            except TooLongError as error:
                raise TooLongError((len(tokens) + error.tokens) * len(text) // end) from None
            # The last piece changes with each turn.
            if end < len(text) and len(tokens) + len(found) <= limit:
                self._cache.put(scope, digest, array("I", found))
            tokens += found
        return tokens

    def _pieces(self, text: str) -> Iterator[tuple[int, int]]:
        """Cuts a text so that a longer one with the same beginning has the same first pieces."""
        start = 0
        at = text.find(self._secret, PIECE_CHARACTERS)
        while at >= 0:
            if self._cuts.match(text, at):
                yield start, at
                start, at = at, at + PIECE_CHARACTERS
            at = text.find(self._secret, at + 1)
        yield start, len(text)

    def _rename(self, entry: tokenizers.AddedToken) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(
            self._aliases.get(entry.content, entry.content),
            single_word=entry.single_word,
            lstrip=entry.lstrip,
            rstrip=entry.rstrip,
            normalized=entry.normalized,
        )

    def _spellings(self) -> dict[int, list[int]]:
        """Maps each marker that BPE merges could make from plain text to its bytes' tokens."""
        model = self._tokenizer.backend.model
        table = self._tokenizer.token_bytes
        single = {data[0]: token for token, data in enumerate(table) if len(data) == 1}
        return {
            token: [single[byte] for byte in text.encode() if byte in single]
            for text, token in self._tokenizer.markers.items()
            if model.token_to_id(text) == token and text != getattr(model, "unk_token", None)
        }
