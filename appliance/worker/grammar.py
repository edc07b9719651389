"""Compiles grammars with llguidance, off the engine's thread, and gives their token masks."""

from __future__ import annotations

import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from appliance.engine.step import Constraint, ConstraintError, Mask
from appliance.wire import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

THREADS = 2
MAX_CAUSE_CHARACTERS = 400


class Grammars:
    """Nothing is cached but the vocabulary, so no request's timing tells of another's grammar."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._file = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._pool = ThreadPoolExecutor(THREADS, "grammar")
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, grammar: Grammar) -> Future[Constraint]:
        return self._pool.submit(self._compile, grammar)

    def _compile(self, grammar: Grammar) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        if any(token >= self._vocab_size for token in grammar.end_tokens):
            raise ConstraintError("an end token is not in the vocabulary")
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _load_tokenizer(self._file, self._vocab_size)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar.source, log_level=0, limits=limits)
        constraint = _Matcher(matcher, self._tokenizer, self._vocab_size, grammar.end_tokens)
        constraint.mask()  # some faults show only now, and the forks share what it has computed
        return constraint


def _load_tokenizer(file: Path, vocab_size: int) -> LLTokenizer:
    """The vocabulary, and past its end one more token that llguidance takes for the end token.

    So each grammar can name end tokens of its own.
    """
    from llguidance import LLTokenizer

    fields = msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(fields.get("added_tokens", b"[]"), type=list[dict[str, Any]])
    for entry in added:  # a marker is matched by its id alone, never as text
        entry["special"] |= bool(re.fullmatch(r"<.+>|\[.+\]", entry["content"]))
    size = max([vocab_size, *(entry["id"] + 1 for entry in added)])
    source = msgspec.json.encode({**fields, "added_tokens": added}).decode()
    return LLTokenizer(source, n_vocab=size + 1, eos_token=size)


class _Matcher:
    def __init__(
        self,
        matcher: LLMatcher,
        tokenizer: LLTokenizer,
        vocab_size: int,
        end_tokens: tuple[int, ...],
    ) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._ended = False

    def fork(self) -> Self:
        fork = type(self)(
            self._matcher.deep_copy(), self._tokenizer, self._vocab_size, self._end_tokens
        )
        fork._ended = self._ended
        return fork

    def mask(self) -> Mask:
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        end, size = self._tokenizer.eos_token, self._vocab_size
        may_end = bits[end >> 3] >> (end & 7) & 1
        if self._ended:
            bits = bytearray(len(bits))
        if may_end:
            for token in self._end_tokens:
                bits[token >> 3] |= 1 << (token & 7)
        bits[size >> 3] &= (1 << (size & 7)) - 1
        bits[(size >> 3) + 1 :] = bytes(3)
        return np.frombuffer(bits, np.int32, count=(size + 31) // 32)

    def advance(self, token: int) -> None:
        if token in self._end_tokens and self._matcher.is_accepting():
            self._ended = True
        else:
            self._matcher.consume_token(token)
            self._check()

    def is_complete(self) -> bool:
        return self._ended or self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(_cause(self._matcher.get_error()))


def _cause(error: str) -> str:
    """Leaves out the lines of the grammar that llguidance quotes, which the client never wrote."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*\d* \|", line)]
    return re.sub(r"at \d+\(\d+\): ", "", " ".join(lines))[:MAX_CAUSE_CHARACTERS]
