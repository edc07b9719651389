"""Turns one sequence's tokens into the pieces of a reply: detokenize, stop, then parse."""

from dataclasses import dataclass, field
from typing import Literal

from appliance.front.text.chat import Expectation, Piece
from appliance.front.text.formats.base import ReasoningFormat, ToolFormat
from appliance.front.text.formats.messages import MessageFormat
from appliance.front.text.model import TextModel
from appliance.front.text.parsing.message_parser import MessageParser
from appliance.front.text.parsing.parser import ReplyParser
from appliance.front.text.parsing.reply_reader import ParserInputs, ReplyReader
from appliance.front.text.stops import StopFilter, StringMatcher
from appliance.front.text.tokenizer.detokenizer import Detokenizer

Reason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputOptions:
    """The settings for decoding a request's output, which all of its choices share."""

    expected: Expectation
    hidden: frozenset[int]
    starts_text: bool
    stops: StringMatcher | None = None
    stop_tokens: frozenset[int] = frozenset()
    keep_stop: bool = False
    min_tokens: int = 0  # Stop strings are ignored until this many tokens are out.
    show_reasoning: bool = True
    inputs: ParserInputs = field(init=False, compare=False)

    def __post_init__(self) -> None:
        """Reads the tools' schemas. That can be slow, so it must not run on the event loop."""
        object.__setattr__(self, "inputs", ParserInputs.of(self.expected))


def reply_parser(
    expected: Expectation,
    tools: ToolFormat,
    reasoning: ReasoningFormat | None,
    stops: StopFilter | None = None,
    inputs: ParserInputs | None = None,
) -> ReplyReader | None:
    """Returns the parser for this kind of reply, or None if the whole reply is plain text."""
    if isinstance(tools, MessageFormat) and expected.place != "plain":
        return MessageParser(expected, tools, stops, inputs)
    may_think = reasoning and expected.is_chat and not expected.shape
    if expected.reasoning == "none" and not (may_think or expected.tools):
        return None
    return ReplyParser(expected, tools, reasoning, stops, inputs)


class OutputStream:
    """Decodes the output of one sequence, a token at a time."""

    def __init__(self, model: TextModel, decoding: OutputOptions) -> None:
        self._decoding = decoding
        self._silent = frozenset() if decoding.keep_stop else decoding.stop_tokens
        self._text = Detokenizer(model.tokenizer, decoding.hidden, starts_text=decoding.starts_text)
        stops = decoding.stops
        self._stops = StopFilter(stops, keep_stop=decoding.keep_stop) if stops else None
        self._parser = reply_parser(decoding.expected, *model.formats, self._stops, decoding.inputs)
        self._said = 0  # This counts the characters sent when there is no parser.
        self.tokens = 0
        self.reasoning_tokens = 0
        # A stop string, a malformed call or the end of the only permitted call sets this.
        self.stopped = False

    def push(self, token: int) -> list[Piece]:
        self.tokens += 1
        if token in self._silent:
            return []
        if self._parser is None and self._stops is None:
            return self._plain(self._text.push(token))
        return self._pass_on(self._text.push(token), counted=True)

    def finish(self, *, cut: bool) -> tuple[list[Piece], Reason]:
        """Returns the remaining pieces and the finish reason.

        `cut` says that a token limit ended the reply.
        """
        pieces = [] if self.stopped else self._pass_on(self._text.flush(), counted=False)
        reason: Reason = "length" if cut and not self.stopped else "stop"
        parser = self._parser
        if parser is None:
            return pieces + self._plain(self._stops.flush() if self._stops else ""), reason
        pieces += self._shown(parser.finish(cut=cut))
        if parser.in_call or (self._decoding.expected.must_call and not parser.calls):
            return pieces, "length"
        return pieces, "tool_calls" if parser.calls and reason == "stop" else reason

    def _pass_on(self, text: str, *, counted: bool) -> list[Piece]:
        may_stop = self.tokens > self._decoding.min_tokens
        parser = self._parser
        if parser is None:
            if self._stops:
                text = self._stops.push(text, may_stop=may_stop)
                self.stopped = self._stops.stopped
            return self._plain(text)
        was_reasoning = parser.in_reasoning
        pieces = parser.push(text, may_stop=may_stop)
        if counted and (was_reasoning or parser.in_reasoning or _begins_with_reasoning(pieces)):
            self.reasoning_tokens += 1
        elif len(pieces) > 1 and any(piece.kind == "late_thought" for piece in pieces):
            self.reasoning_tokens = self.tokens - 1
        self.stopped = parser.done
        return self._shown(pieces)

    def _shown(self, pieces: list[Piece]) -> list[Piece]:
        if self._decoding.show_reasoning:
            return pieces
        return [piece for piece in pieces if piece.kind != "reasoning"]

    def _plain(self, text: str) -> list[Piece]:
        self._said += len(text)
        return [Piece("text", text, self._said)] if text else []


def _begins_with_reasoning(pieces: list[Piece]) -> bool:
    return bool(pieces) and pieces[0].kind == "reasoning"
