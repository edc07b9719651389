"""What both parsers of a reply share: the scanner, the pieces read so far, and the calls."""

import json
from typing import NamedTuple

from appliance.front.text.chat import Expectation, Piece
from appliance.front.text.formats.base import BrokenCallError
from appliance.front.text.formats.reply_grammar import needs_grammar
from appliance.front.text.formats.scanner import EndOfTextError, Reading, Scanner
from appliance.front.text.formats.signatures import Signatures
from appliance.front.text.stops import StopFilter


class ParserInputs(NamedTuple):
    """All that takes longer with more or larger tools. A request's choices share one of these."""

    tools: Signatures
    enforced: bool

    @classmethod
    def of(cls, expected: Expectation) -> "ParserInputs":
        return cls(Signatures(expected.tools), needs_grammar(expected))


class ReplyReader:
    def __init__(
        self, expected: Expectation, stops: StopFilter | None, inputs: ParserInputs | None
    ) -> None:
        self._expected = expected
        self._stops = stops
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._arguments: list[str] = []  # of the open call
        self._reading = self._read()
        self.tools, self.enforced = inputs or ParserInputs.of(expected)
        self.calls = 0
        self.in_call = False  # after `finish`: a call was cut short or is broken
        self.done = False  # no more text is wanted

    @property
    def in_reasoning(self) -> bool:
        raise NotImplementedError

    def push(self, text: str, *, may_stop: bool = True) -> list[Piece]:
        """Unless `may_stop`, no stop string ends in this text."""
        raise NotImplementedError

    def finish(self, *, cut: bool = False) -> list[Piece]:
        """Returns what was held back. If the reply is `cut`, the model would have gone on."""
        raise NotImplementedError

    def _read(self) -> Reading[None]:
        raise NotImplementedError

    # What a tool format reports: see `formats.base.Calls`.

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
            raise BrokenCallError  # two calls have run together, and a client would see one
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
