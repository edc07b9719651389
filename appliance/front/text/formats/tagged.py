"""The formats whose parameters are plain text between tags: Qwen's XML-like calls, and GLM's."""

from appliance.front.text.chat import Tool, ToolCall
from appliance.front.text.formats.base import (
    NAME_CHARACTERS,
    Calls,
    NotACallError,
    ToAliases,
    ToolFormat,
    checked_name,
    expect,
    prompt_json,
    skip,
)
from appliance.front.text.formats.call_objects import read_call
from appliance.front.text.formats.parameters import ParameterReader
from appliance.front.text.formats.rules import tagged_parameters
from appliance.front.text.formats.scanner import Reading, Scanner
from appliance.front.text.formats.syntax import Tags
from appliance.front.text.grammar.lark import Lark, quoted

MAX_SPLIT_CHARACTERS = 256  # This is longer than any tool's name.


class TaggedFormat(ToolFormat):
    tags: Tags

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from scanner.skip_space()
        if opened and (yield from scanner.peek()) == "{":
            yield from read_call(scanner, calls)  # Earlier models of these families wrote JSON.
            yield from scanner.skip_all("}")
        else:
            yield from self._read_tagged(scanner, calls, opened=opened)

    def _read_tagged(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        raise NotImplementedError


class QwenXml(TaggedFormat):
    """`<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`"""

    name = "qwen_xml"
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)
    cues = ("<function=", "<parameter=")
    other_openers = ("<function=",)
    closers = ("</function>", closer)
    separator = "\n"
    tags = Tags("<parameter=", ">", "", "</parameter>", padding="\n", gap="\n")

    def _read_tagged(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from expect(scanner, "<function=")
        yield from scanner.take('"')
        name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
        yield from skip(scanner, ['"'])
        is_closed = yield from scanner.take(">")
        if not (opened and is_closed):  # Only the following text can show that this is a call.
            yield from scanner.skip_space()
            goes_on = yield from scanner.sees(self.tags.before_key, "{", *self.closers)
            if not (goes_on and (opened or name in calls.tools)):
                raise NotACallError
        openers = (self.opener, *self.other_openers)
        yield from ParameterReader(scanner, calls, self.tags, openers, self.closers).read_call(name)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        body = f"\n<function={call.name}>\n{_written(call, self.tags, to_aliases)}</function>\n"
        return to_aliases(self.opener) + body + to_aliases(self.closer)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        opening = quoted(f"\n<function={tool.name}>\n")
        closing = lark.literal(f"</function>\n{self.closer}")
        return f"{opening} {tagged_parameters(lark, tool, self.tags)} {closing}"


class Glm(TaggedFormat):
    """`<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`"""

    name = "glm"
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    closers = (closer,)
    end_markers = ("<|observation|>",)

    def __init__(self, gap: str) -> None:
        """`gap` stands between the tags: a newline up to GLM-4.6, and nothing since."""
        self.tags = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "", gap)
        self.separator = gap
        self.cues = (f"</arg_key>{gap}<arg_value>",)

    def _read_tagged(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
        reader = ParameterReader(scanner, calls, self.tags, (self.opener,), self.closers)
        if name not in calls.tools and (yield from scanner.sees(self.tags.after_key)):
            name, key = _split_name(name, calls)
            scanner.unread(key)
        yield from scanner.skip_space()
        if not (yield from scanner.sees(*self.markers[1:])):
            is_json = (yield from scanner.peek()) == "{"
            if not (name in calls.tools and (is_json or (yield from reader.sees_bare_key()))):
                raise NotACallError
        yield from reader.read_call(name)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        body = call.name + self.tags.gap + _written(call, self.tags, to_aliases)
        return to_aliases(self.opener) + body + to_aliases(self.closer)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        parameters = tagged_parameters(lark, tool, self.tags)
        return f"{quoted(tool.name + self.tags.gap)} {parameters} {lark.literal(self.closer)}"


def _split_name(word: str, calls: Calls) -> tuple[str, str]:
    """Splits a tool's name from its first key, where the tag between them is missing."""
    ways = [(word[:at], word[at:]) for at in range(1, min(len(word), MAX_SPLIT_CHARACTERS))]
    found = [(name, key) for name, key in ways if key in calls.tools.get(name).declared]
    return found[0] if len(found) == 1 else (word, "")


def _written(call: ToolCall, tags: Tags, to_aliases: ToAliases) -> str:
    before, after = map(to_aliases, tags.opening("\0").split("\0"))
    closing = tags.padding + to_aliases(tags.after_value) + tags.gap
    return "".join(
        before + key + after + (value if isinstance(value, str) else prompt_json(value)) + closing
        for key, value in call.arguments.items()
    )
