"""Defines the interfaces of a tool-call format and of a reasoning format."""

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

# This function protects the markers in markup that the server writes, so that they become special
# tokens. The same text in a client's message stays plain text.
ToAliases = Callable[[str], str]


class ReasoningFormat(Struct, frozen=True):
    """The markers with which a model opens and closes its reasoning."""

    opener: str
    closer: str
    # These enclose the answer, in models that have them.
    answer_tags: tuple[str, str] | None = None
    in_content: bool = False  # The template expects past reasoning inside the message's content.

    @property
    def is_markup(self) -> bool:
        """Says whether the markers are tags.

        Granite 3.2 uses sentences, which any answer may contain.
        """
        return self.opener[0] in "<["


class NotACallError(Exception):
    """The text is not a call in this format. This is raised between calls, never inside one."""


class BrokenCallError(Exception):
    """A call is malformed, and its meaning is ambiguous. The reply ends inside it."""


class Calls(Protocol):
    """Receives the calls that a format's parser reads."""

    in_call: bool  # If the text ends while this is set, a call was truncated.

    @property
    def tools(self) -> Signatures: ...

    @property
    def enforced(self) -> bool:
        """Says whether a grammar constrained the text, in which case no mistake is repaired."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None:
        """Adds a piece of the arguments, which form a JSON object without its last brace."""

    def end_call(self) -> None:
        """Adds the closing brace, so the arguments are valid JSON only if the call is complete."""


class ToolFormat:
    """One way of writing tool calls: how to parse them, render them and constrain them."""

    name: str
    opener: str
    markers: tuple[str, ...]  # The parser must see these, even if they are special tokens.
    cues: tuple[str, ...]  # A rendered tool prompt that contains all of these uses this format.
    synonyms: tuple[str, ...] = ()  # Models also write these in place of the opener.
    other_openers: tuple[str, ...] = ()  # These begin a call whose opener the model left out.
    closers: tuple[str, ...] = ()  # These end a call, the innermost first. Models may repeat them.
    bare = False  # The format lets a reply begin with a call that has no opener.
    bare_by_mistake = False  # The format does not allow that, but its models do it by mistake.
    separator = ""  # This stands between the end of a call and the next opener.
    no_calls = ""  # This follows the opener when a model writes an empty list of calls.
    short_ids = False  # The template requires call ids of nine letters and digits.
    # These end the turn, even if the checkpoint does not list them.
    end_markers: tuple[str, ...] = ()
    # These identify the format in the source of a template that renders no tools.
    source_cues: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.synonyms)

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        """Reads the calls that follow one opener, or that stand where it was left out."""
        raise NotImplementedError

    def write(self, calls: Sequence[ToolCall], to_aliases: ToAliases) -> str:
        """Writes past calls as the model did, for a template that does not render them."""
        return self.separator.join(self.write_call(call, to_aliases) for call in calls)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        raise NotImplementedError

    def with_tools(self, system: str, tools: Sequence[Tool], to_aliases: ToAliases) -> str:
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
    """Ends a call after its arguments.

    A comma there means that an extra brace has closed them early, which makes the call malformed.
    """
    yield from scanner.skip_space_if_any()
    if not (yield from scanner.at_end()) and (yield from scanner.peek()) == ",":
        raise BrokenCallError
    calls.end_call()
