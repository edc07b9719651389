"""The interfaces of a tool format and a reasoning format."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from appliance.front.text.chat import Tool, ToolCall
from appliance.front.text.formats.scanner import Reading, Scanner
from appliance.front.text.formats.signatures import Signatures
from appliance.front.text.grammar.lark import Lark

NAME_CHARACTERS = re.compile(r"[A-Za-z0-9_.:/-]*")

Disguise = Callable[[str], str]  # makes the markers in our own markup count as markers


class ReasoningFormat(Struct, frozen=True):
    opener: str
    closer: str
    answer_tags: tuple[str, str] | None = None  # around the answer that follows
    in_content: bool = False  # whether past thoughts belong in the text of their messages

    @property
    def is_markup(self) -> bool:
        """Whether the markers are tags. Granite 3.2's are sentences, which any answer may hold."""
        return self.opener[0] in "<["


class NotACallError(Exception):
    """The text is not in the format. Raised between calls, never inside one."""


class BrokenCallError(Exception):
    """A call is malformed, and what the model meant is not plain. The reply ends inside it."""


class Calls(Protocol):
    """Where a format reports what it reads."""

    in_call: bool  # whether text that ends here is a call cut short

    @property
    def tools(self) -> Signatures: ...

    @property
    def enforced(self) -> bool:
        """Whether a grammar wrote the text. Then nothing in it is a slip."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """The next piece of the arguments, as a JSON object without its closing brace."""

    def end_call(self) -> None:
        """Adds that brace, so arguments are valid JSON only if the call is whole."""


class ToolFormat:
    name: str
    opener: str
    markers: tuple[str, ...]  # all that the parser has to see, even if they are special tokens
    cues: tuple[str, ...]  # a tool prompt that has all of these asks for this format
    synonyms: tuple[str, ...] = ()  # what models write in place of the opener
    other_openers: tuple[str, ...] = ()  # what begins a call whose opener the model left out
    closers: tuple[str, ...] = ()  # what ends a call, the innermost first; models repeat these
    bare = False  # whether a reply may begin with a call that has no opener
    bare_by_slip = False  # whether models do that though the format does not
    separator = ""  # between the end of a call and the next opener
    no_calls = ""  # what follows the opener if a model lists no call
    short_ids = False  # whether the template wants call ids of nine letters and digits
    end_markers: tuple[str, ...] = ()  # tokens that end the turn, whatever the checkpoint lists
    source_cues: tuple[str, ...] = ()  # these tell it in a template that shows no tools

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.synonyms)

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        """Reads the calls that follow one opener, or that stand where it was left out."""
        raise NotImplementedError

    def write(self, calls: Sequence[ToolCall], disguise: Disguise) -> str:
        """Writes past calls as the model did, for a template that does not render them."""
        return self.separator.join(self.write_call(call, disguise) for call in calls)

    def write_call(self, call: ToolCall, disguise: Disguise) -> str:
        raise NotImplementedError

    def with_tools(self, system: str, tools: Sequence[Tool], disguise: Disguise) -> str:
        """Returns the system prompt with the tools, for a template that does not show them."""
        raise NotImplementedError

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """Returns the grammar of one call to `tool`, after the opener."""
        raise NotImplementedError

    def calls_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        """Returns the grammar of all the reply's calls, after the first opener."""
        if not several:
            return call
        return f"{call} ({lark.literal(self.separator + self.opener)} {call})*"


def prompt_json(value: object) -> str:
    """Writes JSON as a template's `tojson` does."""
    return json.dumps(value, ensure_ascii=False)


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and name and NAME_CHARACTERS.fullmatch(name)):
        raise NotACallError
    return name


def expect(scanner: Scanner, literal: str) -> Reading[None]:
    yield from scanner.skip_space()
    if not (yield from scanner.take(literal)):
        raise NotACallError


def skip(scanner: Scanner, literals: Sequence[str]) -> Reading[None]:
    """Consumes these literals in this order. A model may leave out any of them."""
    for literal in literals:
        yield from scanner.skip_space()
        yield from scanner.take(literal)


def end_call_unless_cut(scanner: Scanner, calls: Calls) -> Reading[None]:
    """Ends a call after its arguments. If more of them follow, a brace too many has cut them."""
    yield from scanner.skip_space_if_any()
    if not (yield from scanner.at_end()) and (yield from scanner.peek()) == ",":
        raise BrokenCallError
    calls.end_call()
