"""The formats in which a reply is a series of messages with headers: Harmony and Muse.

A prompt ends with START, and the reply is `header<|message|>body`. Each further message begins with
the format's closer and START, and then has the same form.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from appliance.front.text.chat import Effort, Tool, ToolCall
from appliance.front.text.errors import InputError
from appliance.front.text.formats.base import (
    NAME_CHARACTERS,
    Calls,
    ReasoningFormat,
    ToAliases,
    ToolFormat,
    checked_name,
    end_call_unless_cut,
    expect,
    prompt_json,
    skip,
)
from appliance.front.text.formats.call_objects import read_arguments
from appliance.front.text.formats.parameters import ParameterReader
from appliance.front.text.formats.rules import json_arguments, tagged_parameters
from appliance.front.text.formats.scanner import EndOfTextError, Reading, Scanner, Sink
from appliance.front.text.formats.syntax import Tags
from appliance.front.text.formats.values import escaped
from appliance.front.text.grammar.lark import Lark, quoted
from appliance.front.text.stops import StringMatcher

START, BODY = "<|start|>assistant", "<|message|>"
HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>")
RECIPIENT = re.compile(rf"to=({NAME_CHARACTERS.pattern})")
CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
# This matches the part that is certainly a header, for replies that leave out the marker after it.
HEADER = re.compile(
    rf"(\s*(<\|start\|>(assistant)?|{CHANNEL.pattern}|<\|channel\|>|<\|constrain\|>\w*"
    rf"|{RECIPIENT.pattern}|json(?=\s*{{)))*\s*"
)


class Route(NamedTuple):
    """The kind of a message, and for a call the tool that it is addressed to."""

    kind: Literal["reasoning", "text", "call"]
    tool: str = ""


THOUGHT, ANSWER = Route("reasoning"), Route("text")


class MessageFormat(ToolFormat):
    opener = START
    # The opener is the header of a reasoning message, and the closer ends any message that another
    # follows.
    reasoning: ReasoningFormat
    answer_headers: tuple[str, ...]  # The usual header comes first.
    preamble_header: str  # This heads content that comes before a call.
    efforts: tuple[Effort, ...]  # The model knows these, although its template accepts any word.
    thought_breaks: tuple[str, ...] = ()  # These also begin a header in unclosed reasoning.

    @property
    def boundary(self) -> str:
        return self.reasoning.closer + START

    def route(self, header: str) -> Route:
        raise NotImplementedError

    def read_message(self, scanner: Scanner, calls: Calls, tool: str) -> Reading[None]:
        """Reads the body of a message to a tool."""
        raise NotImplementedError

    def write(self, calls: Sequence[ToolCall], to_aliases: ToAliases) -> str:
        raise InputError("the model's chat template does not render tool calls")

    def with_tools(self, system: str, tools: Sequence[Tool], to_aliases: ToAliases) -> str:
        raise InputError("the model's chat template does not render tools")


class Harmony(MessageFormat):
    """`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}<|call|>`"""

    name = "harmony"
    reasoning = ReasoningFormat(f"<|channel|>analysis{BODY}", "<|end|>")
    answer_headers = (f"<|channel|>final{BODY}", f"<|channel|>final <|constrain|>json{BODY}")
    preamble_header = f"<|channel|>commentary{BODY}"
    efforts = ("low", "medium", "high")
    markers = (*HEADER_MARKERS, BODY, reasoning.closer)
    end_markers = ("<|return|>", "<|call|>")

    def route(self, header: str) -> Route:
        """Treats a message with a recipient as a call, whatever its channel.

        That includes a recipient that the request does not offer, such as `python`. The model ends
        its turn there and waits for a result, and only the client can tell it that there is none.
        """
        for recipient in RECIPIENT.findall(header):
            if recipient not in ("", "functions.", "assistant", "user"):
                return Route("call", recipient.removeprefix("functions."))
        channels = CHANNEL.findall(header)
        is_public = channels[-1] != "analysis" if channels else "<|channel|>" not in header
        return ANSWER if is_public else THOUGHT

    def read_message(self, scanner: Scanner, calls: Calls, tool: str) -> Reading[None]:
        calls.begin_call(tool)
        ends = (self.reasoning.closer, *self.end_markers)
        key = calls.tools.text_parameter(tool)
        if (yield from scanner.at_end_of_turn()) or (yield from scanner.sees(*ends)):
            calls.add_arguments("{")
        elif key and not (yield from scanner.sees("{", '"{')):
            calls.add_arguments(f'{{{prompt_json(key)}: "')
            yield from _read_plain_body(
                scanner, ends, lambda text: calls.add_arguments(escaped(text))
            )
            calls.add_arguments('"')
        else:
            yield from read_arguments(scanner, calls.add_arguments)
        yield from end_call_unless_cut(scanner, calls)
        yield from scanner.skip_all("}")

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        channel = lark.markup("<|channel|>commentary")
        to = f'" to=functions." {quoted(tool.name)}'
        kinds = (" <|constrain|>json", "<|constrain|>json", " json", "")
        ending = lark.either([lark.markup(kind + BODY) for kind in kinds])
        return f"({channel} {to} | {to} {channel}) {ending} {json_arguments(lark, tool)}"

    def calls_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return call  # There is only one call, since `<|call|>` ends the turn.


def _read_plain_body(scanner: Scanner, ends: Sequence[str], sink: Sink) -> Reading[None]:
    """Passes on a body that is not JSON, such as Python code, up to the end of its message."""
    try:
        scanner.unread((yield from scanner.until(StringMatcher(ends), sink)))
    except EndOfTextError:
        if scanner.is_cut:
            raise
        sink(scanner.rest())


class Muse(MessageFormat):
    """` to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="key">`"""

    name = "muse"
    reasoning = ReasoningFormat(f" to=self{BODY}", "<|eom|>")
    preamble_header = f" to=user{BODY}"
    answer_headers = (preamble_header,)
    efforts = ("low", "medium", "high", "xhigh")
    thought_breaks = (" to=", "to=")
    block, invoke = "<atem:function_calls>", "<atem:invoke name="
    closers = ("</atem:invoke>", "</atem:function_calls>")
    tags = Tags("<atem:parameter name=", ">", "", "</atem:parameter>", "", "\n", quote='"')
    markers = ("<|start|>", BODY, reasoning.closer, block, *closers, tags.after_value)
    end_markers = ("<|eot|>",)

    def route(self, header: str) -> Route:
        recipient = ["user", *filter(None, RECIPIENT.findall(header))][-1]
        return {"self": THOUGHT, "user": ANSWER}.get(recipient, Route("call", recipient))

    def read_message(self, scanner: Scanner, calls: Calls, tool: str) -> Reading[None]:
        yield from skip(scanner, [self.block])
        yield from expect(scanner, self.invoke)
        followers = (self.reasoning.closer, *self.end_markers, self.invoke)
        while True:
            yield from skip(scanner, ['"'])
            name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
            yield from skip(scanner, ['"', ">"])
            # The prompt lists a tool `f` as the recipients `f.*`, so the model also writes `f.f`.
            head, _, tail = name.partition(".")
            name = head if head == tail and name not in calls.tools else name
            reader = ParameterReader(scanner, calls, self.tags, followers, self.closers)
            yield from reader.read_call(name)
            yield from scanner.skip_all(*self.closers, self.block)
            if not (yield from scanner.take(self.invoke)):
                return
            calls.in_call = True

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        recipient = f"{tool.name}.{tool.name}" if tool.name in ("self", "user") else tool.name
        header = lark.markup(f" to={recipient}{BODY}")
        opening = lark.literal(f'{self.block}\n{self.invoke}"{tool.name}">\n')
        closing = lark.literal("\n".join(self.closers))
        return f"{header} {opening} {tagged_parameters(lark, tool, self.tags)} {closing}"

    def calls_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f"{call} ({lark.markup(self.boundary)} {call})*" if several else call
