"""Compiles grammars with llguidance, off the engine's thread, and gives their token masks."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec
import numpy as np

from appliance.engine.step import Constraint, ConstraintError, Mask
from appliance.wire import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

THREADS = 4
STACK_BYTES = 256 << 20  # llguidance recurses along a schema's references; little is ever touched
# A step waits for its masks. One sequence may use this much processor time for them, on the whole.
MASK_SECONDS_AT_ONCE = 1.0
MASK_SECONDS_A_STEP = 0.005  # and as much again for every MASK_VOCABULARY tokens of the model
MASK_VOCABULARY = 1 << 16
MAX_ALTERNATIVES = 8192  # that the parser holds at one place; an optional property takes four
MAX_CAUSE_CHARACTERS = 400


class Grammars:
    """Nothing is cached but the vocabulary, so no request's timing tells of another's grammar."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._pool = ThreadPoolExecutor(THREADS, "grammar")
        # Begun at once: llguidance holds the GIL while it indexes a vocabulary, which would stall
        # running requests later. A failure shows only if a grammar is asked for.
        self._tokenizer = self._submit(_load_tokenizer, folder / "tokenizer.json", vocab_size)

    def compile(self, grammar: Grammar) -> Future[Constraint]:
        return self._submit(self._compile, grammar)

    def _submit(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        usual = threading.stack_size(STACK_BYTES)  # the pool starts its threads in `submit`
        try:
            return self._pool.submit(work, *arguments)
        finally:
            threading.stack_size(usual)

    def _compile(self, grammar: Grammar) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        if any(token >= self._vocab_size for token in grammar.end_tokens):
            raise ConstraintError("an end token is not in the vocabulary")
        try:
            tokenizer = self._tokenizer.result()
        except ValueError as error:
            cause = _cause(str(error))
            raise ConstraintError(f"grammars do not work with this tokenizer: {cause}") from None
        limits = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar.source, log_level=0, limits=limits)
        constraint = _Matcher(matcher, tokenizer.eos_token, self._vocab_size, grammar.end_tokens)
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
    model = msgspec.json.decode(fields["model"], type=dict[str, msgspec.Raw])
    size = max([len(msgspec.json.decode(model["vocab"])), *(entry["id"] + 1 for entry in added)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added.append({"id": size, "content": "<|end of grammar|>", "special": True, **flags})
    source = msgspec.json.encode({**fields, "added_tokens": added}).decode()
    return LLTokenizer(source, n_vocab=max(size + 1, vocab_size), eos_token=size)


class _Matcher:
    def __init__(
        self,
        matcher: LLMatcher,
        own_end: int,
        vocab_size: int,
        end_tokens: tuple[int, ...],
    ) -> None:
        self._matcher = matcher
        self._own_end = own_end
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._ended = False
        self._spare_seconds = MASK_SECONDS_AT_ONCE

    def fork(self) -> Self:
        fork = type(self)(
            self._matcher.deep_copy(), self._own_end, self._vocab_size, self._end_tokens
        )
        fork._ended = self._ended
        return fork

    def mask(self) -> Mask:
        began = time.thread_time()
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        self._charge(time.thread_time() - began)
        end, size = self._own_end, self._vocab_size
        may_end = bits[end >> 3] >> (end & 7) & 1
        bits[end >> 3] &= ~(1 << (end & 7))
        if self._ended:
            bits = bytearray(len(bits))
        if may_end:
            for token in self._end_tokens:
                bits[token >> 3] |= 1 << (token & 7)
        if size < 8 * len(bits):  # the tokenizer may know tokens that the model lacks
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

    def _charge(self, seconds: float) -> None:
        earned = MASK_SECONDS_A_STEP * (1 + self._vocab_size / MASK_VOCABULARY)
        spare = self._spare_seconds + earned - seconds
        self._spare_seconds = min(spare, MASK_SECONDS_AT_ONCE)
        if spare < 0:
            raise ConstraintError("it takes too long to apply; simplify its patterns")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(_cause(self._matcher.get_error()))


def _cause(error: str) -> str:
    """Leaves out the lines of the grammar that llguidance quotes, which the client never wrote."""
    if error.startswith("panic"):  # it catches its own, and those that we know are about size
        return "it is too large or too complex for the grammar compiler"
    if error.startswith("NoExtension"):
        return "no text can match it"
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d* \||\^)", line)]
    cause = re.sub(r"at \d+\(\d+\): |<non-verbose/>", "", " ".join(lines)).strip()
    half = MAX_CAUSE_CHARACTERS // 2  # the reason may come before or after a quoted pattern
    return cause if len(cause) <= 2 * half else f"{cause[:half]} ... {cause[-half:]}"
