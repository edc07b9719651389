"""Gemma 4's tool-call format, which is JSON with bare keys and a marker in place of quotes."""

from collections.abc import Iterable

from appliance.front.text.chat import Tool, ToolCall
from appliance.front.text.formats.base import (
    NAME_CHARACTERS,
    Calls,
    NotACallError,
    ToAliases,
    ToolFormat,
    checked_name,
    end_call_unless_cut,
    prompt_json,
)
from appliance.front.text.formats.call_objects import read_call
from appliance.front.text.formats.rules import gemma_arguments
from appliance.front.text.formats.scanner import Reading, Scanner
from appliance.front.text.formats.syntax import GEMMA_QUOTE
from appliance.front.text.formats.values import GemmaKeywordReader, GemmaReader
from appliance.front.text.grammar.lark import Lark, quoted


class Gemma4(ToolFormat):
    """`<|tool_call>call:f{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`"""

    name = "gemma4"
    opener = "<|tool_call>"
    closer = "<tool_call|>"
    markers = (opener, closer, GEMMA_QUOTE)
    cues = ("<|tool>",)
    closers = ("}", ")", closer)
    bare_by_mistake = True
    end_markers = ("<|tool_response>",)

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from scanner.skip_space()
        if opened and (yield from scanner.peek()) == "{":
            yield from read_call(scanner, calls)
            return
        if not ((yield from scanner.take("call:")) or opened):
            raise NotACallError
        yield from scanner.skip_all(":", "-")  # Models also write these in place of "call:".
        name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
        yield from scanner.skip_space()
        if not (yield from scanner.sees("{", "(", self.closer)):
            raise NotACallError
        if not (opened or name in calls.tools):
            raise NotACallError
        calls.begin_call(name)
        if (yield from scanner.sees(self.closer)):
            calls.add_arguments("{")
        elif (yield from scanner.sees("({", "{")):
            yield from scanner.take("(")
            yield from GemmaReader(scanner, calls.add_arguments).contents()
        else:
            yield from GemmaKeywordReader(scanner, calls.add_arguments).contents()
        yield from end_call_unless_cut(scanner, calls)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        quote = to_aliases(GEMMA_QUOTE)

        def listed(brackets: str, items: Iterable[str]) -> str:
            return brackets[0] + ",".join(items) + brackets[1]

        def written(value: object) -> str:
            if isinstance(value, dict):
                return listed("{}", (f"{key}:{written(item)}" for key, item in value.items()))
            if isinstance(value, list):
                return listed("[]", map(written, value))
            return quote + value + quote if isinstance(value, str) else prompt_json(value)

        body = f"call:{call.name}{written(call.arguments)}"
        return to_aliases(self.opener) + body + to_aliases(self.closer)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        arguments = gemma_arguments(lark, tool)
        return f"{quoted(f'call:{tool.name}')} {arguments} {lark.literal(self.closer)}"
