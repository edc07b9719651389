"""Compiles grammars with llguidance, off the engine's thread, and gives their token masks."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from appliance.engine.step import COMPILER_THREADS, Constraint, ConstraintError, Mask
from appliance.engine.structured_output.thought_budget import BoundedThought
from appliance.engine.structured_output.threads import LargeStackPool, MeteredFuture
from appliance.errors import ConfigError, cause_of
from appliance.spec.added_tokens import HTML_TAG, is_marker
from appliance.spec.matcher import new_matcher
from appliance.spec.tokenizer_file import read_tokenizer
from appliance.wire import Grammar


class GrammarCompiler:
    """Nothing is cached but the vocabulary, so timing reveals no other request's grammar."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._pool = LargeStackPool(COMPILER_THREADS, "grammar")
        # This begins at once, because llguidance holds the GIL while it indexes a vocabulary, and
        # later that would stall running requests. A failure shows when a grammar is asked for.
        self._tokenizer = self._pool.submit(_load_tokenizer, folder, vocab_size)

    def compile(self, grammar: Grammar) -> Future[Constraint]:
        future: MeteredFuture[Constraint] = MeteredFuture()
        self._pool.submit(future.run, lambda: self._compile(grammar))
        return future

    def _compile(self, grammar: Grammar) -> Constraint:
        thought = grammar.thought
        markers = (*thought.opener, *thought.closer) if thought else ()
        if any(token >= self._vocab_size for token in (*grammar.end_tokens, *markers)):
            raise ConstraintError("an end token or a thought's marker is not in the vocabulary")
        try:
            tokenizer = self._tokenizer.result()
        except (ValueError, ConfigError) as error:
            cause = cause_of(str(error))
            raise ConstraintError(f"grammars do not work with this tokenizer: {cause}") from None
        if thought is None:
            return self._matcher(grammar, tokenizer)
        return BoundedThought(
            thought,
            self._matcher(grammar, tokenizer) if grammar.source else None,
            lambda token: tokenizer.decode_bytes([token]),
            self._vocab_size,
        )

    def _matcher(self, grammar: Grammar, tokenizer: LLTokenizer) -> Constraint:
        matcher = new_matcher(tokenizer, grammar.source)
        constraint = _Matcher(matcher, tokenizer.eos_token, self._vocab_size, grammar.end_tokens)
        constraint.mask()  # Some faults show only now, and the forks share what this computes.
        return constraint


def _load_tokenizer(folder: Path, vocab_size: int) -> LLTokenizer:
    """Loads the vocabulary, and appends a token that llguidance takes for the end token.

    `_Matcher` translates that token, so each grammar can name end tokens of its own.
    """
    fields = msgspec.json.decode(read_tokenizer(folder), type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(fields.get("added_tokens", b"[]"), type=list[dict[str, Any]])
    for entry in added:  # A marker is matched by its id alone, and never as text.
        entry["special"] = is_marker(entry["content"], special=entry["special"])
    model = msgspec.json.decode(fields["model"], type=dict[str, msgspec.Raw])
    vocab = msgspec.json.decode(model["vocab"])
    size = max([len(vocab), *(entry["id"] + 1 for entry in added)])
    # llguidance takes any added token in angle brackets for a marker, so text moves to the model.
    if isinstance(vocab, dict):
        vocab |= {entry["content"]: entry["id"] for entry in added}  # All keep their ids.
    else:  # A Unigram model has a list of pieces and scores.
        beyond = sorted((e["id"], e["content"]) for e in added if e["id"] >= len(vocab))
        vocab += [[content, 0.0] for _, content in beyond]
    added = [
        entry for entry in added if entry["special"] or not HTML_TAG.fullmatch(entry["content"])
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added.append({"id": size, "content": "<|end of grammar|>", "special": True, **flags})
    source = msgspec.json.encode(
        {**fields, "added_tokens": added, "model": {**model, "vocab": vocab}}
    ).decode()
    return LLTokenizer(source, n_vocab=max(size + 1, vocab_size), eos_token=size)


@dataclass(slots=True)
class _Matcher:
    """Implements `Constraint` with llguidance."""

    _matcher: LLMatcher
    _own_end: int  # the token that llguidance takes for the end token
    _vocab_size: int
    _end_tokens: tuple[int, ...]
    _ended: bool = False

    def fork(self) -> Self:
        return replace(self, _matcher=self._matcher.deep_copy())

    def mask(self) -> Mask:
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        end, size = self._own_end, self._vocab_size
        may_end = bits[end >> 3] >> (end & 7) & 1
        bits[end >> 3] &= ~(1 << (end & 7))
        if self._ended:
            bits = bytearray(len(bits))
        if may_end:
            for token in self._end_tokens:
                bits[token >> 3] |= 1 << (token & 7)
        if size < 8 * len(bits):  # The tokenizer may know tokens that the model lacks.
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
            raise ConstraintError(cause_of(self._matcher.get_error()))
