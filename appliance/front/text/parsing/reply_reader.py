"""The base class of the two reply parsers. It collects the pieces and the tool calls."""

import json
from typing import NamedTuple

from appliance.front.text.chat import Expectation, Piece
from appliance.front.text.formats.base import BrokenCallError
from appliance.front.text.formats.reply_grammar import needs_grammar
from appliance.front.text.formats.scanner import EndOfTextError, Reading, Scanner
from appliance.front.text.formats.signatures import Signatures
from appliance.front.text.stops import StopFilter


class ParserInputs(NamedTuple):
    """The parser's inputs whose cost grows with the tools. A request's choices share them."""

    tools: Signatures
    enforced: bool

    @classmethod
    def of(cls, expected: Expectation) -> "ParserInputs":
        return cls(Signatures(expected.tools), needs_grammar(expected))


class ReplyReader:
    """Runs a parser, which is written as a generator, over text that arrives in pieces."""

    def __init__(
        self, expected: Expectation, stops: StopFilter | None, inputs: ParserInputs | None
    ) -> None:
        self._expected = expected
        self._stops = stops
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._arguments: list[str] = []  # These are the argument pieces of the current call.
        self._reading = self._read()
        self.tools, self.enforced = inputs or ParserInputs.of(expected)
        self.calls = 0
        self.in_call = False  # After `finish`, this means that a call is truncated or malformed.
        self.done = False  # The reply has ended, and the sequence can stop.

    @property
    def in_reasoning(self) -> bool:
        raise NotImplementedError

    def push(self, text: str, *, may_stop: bool = True) -> list[Piece]:
        """Returns the pieces that `text` completes. Stop strings apply only if `may_stop`."""
        raise NotImplementedError

    def finish(self, *, cut: bool = False) -> list[Piece]:
        """Returns the remaining pieces. `cut` says that a limit ended the reply, not the model."""
        raise NotImplementedError

    def _read(self) -> Reading[None]:
        raise NotImplementedError

    # The next three methods implement `formats.base.Calls`.

    def begin_call(self, name: str) -> None:
        self._scanner.release()
        self.in_call = True
        self.calls += 1
        self._arguments = []
        self._pieces.append(Piece("call", self.tools.full_name(name)))

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        if self._pieces and self._pieces[-1].kind == "arguments":
            text = self._pieces.pop().text + text
        if text:
            self._pieces.append(Piece("arguments", text))

    def end_call(self) -> None:
        members = json.loads("".join(self._arguments) + "}", object_pairs_hook=list, parse_int=str)
        last = dict(members)
        if not self.enforced and any(last[key] != value for key, value in members):
            raise BrokenCallError  # Two calls have merged, and a client would see only one.
        self.add_arguments("}")
        self.in_call = False
        self._pieces.append(Piece("call_end", ""))
        if self._expected.one_call:
            self.done = True
            raise EndOfTextError

    def _read_on(self, text: str) -> list[Piece]:
        self._scanner.feed(text)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces
