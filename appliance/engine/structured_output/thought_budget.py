"""Enforces `thinking_token_budget`: ends the reasoning when it has used its tokens."""

import copy
from collections.abc import Callable
from typing import Literal, Self

import numpy as np

from appliance.engine.step import Constraint, Mask
from appliance.engine.structured_output.masks import all_but
from appliance.wire import ThoughtBudget


class BoundedThought:
    """Forces the closing marker once the budget is spent. It wraps the `grammar`, if there is one.

    It reads bytes, as the front's parser does, since a model may spell a marker in several ways.
    """

    def __init__(
        self,
        budget: ThoughtBudget,
        grammar: Constraint | None,
        token_bytes: Callable[[int], bytes],
        vocab_size: int,
    ) -> None:
        self._budget = budget
        self._grammar = grammar
        self._token_bytes = token_bytes
        self._opener = b"".join(map(token_bytes, budget.opener)).strip()
        self._closer = b"".join(map(token_bytes, budget.closer)).strip()
        self._any_token = all_but((), vocab_size)
        self._phase: Literal["before", "inside", "after"] = "before" if self._opener else "inside"
        self._recent = b""  # the last bytes, which may begin the marker that ends this phase
        self._tokens = 0  # how many tokens of reasoning there have been
        self._forced = 0  # how many tokens of the closing marker have been forced

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._grammar = None if self._grammar is None else self._grammar.fork()
        return fork

    def mask(self) -> Mask:
        allowed = self._any_token if self._grammar is None else self._grammar.mask()
        if not self._is_spent():
            return allowed
        word, bit = divmod(self._budget.closer[self._forced], 32)
        only = np.zeros(len(allowed), np.uint32)
        only[word] = int(allowed[word]) & 1 << bit
        # A grammar allows no marker in the middle of a character, so that is finished first.
        return only.view(np.int32) if only[word] else allowed

    def advance(self, token: int) -> None:
        if self._grammar is not None:
            self._grammar.advance(token)
        if self._phase == "after":
            return
        text = self._recent + self._token_bytes(token)
        if self._phase == "before":
            self._recent = text = text.lstrip()
            if not text.startswith(self._opener):
                self._phase = "before" if self._opener.startswith(text) else "after"
                return
            self._phase, text = "inside", text.removeprefix(self._opener)
        elif self._is_spent():
            self._forced = self._forced + 1 if token == self._budget.closer[self._forced] else 0
        else:
            self._tokens += 1
        self._recent = text[-len(self._closer) :]
        if self._closer in text or self._forced == len(self._budget.closer):
            self._phase = "after"

    def is_complete(self) -> bool:
        return self._grammar is not None and self._grammar.is_complete()

    def _is_spent(self) -> bool:
        return self._phase == "inside" and self._tokens >= self._budget.max_tokens
