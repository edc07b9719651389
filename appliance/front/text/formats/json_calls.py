"""The tool-call formats whose arguments are JSON, such as Hermes, Llama 3 and Mistral."""

from collections.abc import Sequence

from appliance.front.text.chat import Tool, ToolCall, tool_description
from appliance.front.text.formats.base import (
    NAME_CHARACTERS,
    Calls,
    ToAliases,
    ToolFormat,
    checked_name,
    end_call_unless_cut,
    expect,
    joined,
    prompt_json,
    skip,
)
from appliance.front.text.formats.call_objects import read_arguments, read_call
from appliance.front.text.formats.rules import call_object, json_arguments
from appliance.front.text.formats.scanner import Reading, Scanner
from appliance.front.text.grammar.lark import Lark

TOOL_PROMPT = """\
To call one, write its name and its arguments as JSON, exactly like this:
{example}
Write one such block for each call, and then stop.{results} If no function is needed, answer in \
plain text."""
EXAMPLE = ToolCall("", "the_function", {"a_parameter": "its value"})


class Hermes(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`"""

    name = "hermes"
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)
    cues = (opener, '"name"')
    closers = ("</function>", closer)
    bare_by_mistake = True
    separator = "\n"

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        # Models also put several calls in one block, with or without a list around them.
        yield from skip(scanner, ["["] if opened else [])
        yield from read_call(scanner, calls, may_be_text=not opened)
        while True:
            yield from scanner.skip_all("}", ",", "]")
            if (yield from scanner.peek()) != "{":
                break
            scanner.anchor()
            calls.in_call = True
            yield from read_call(scanner, calls)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        return f"{to_aliases(self.opener)}\n{prompt_json(_named(call))}\n{to_aliases(self.closer)}"

    def with_tools(self, system: str, tools: Sequence[Tool], to_aliases: ToAliases) -> str:
        results = to_aliases(" The results come back in <tool_response> blocks.")
        return joined(system, _tool_prompt(tools, self.write([EXAMPLE], to_aliases), results))

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        closing = lark.literal(f"\n{self.closer}")
        return rf'"\n" {call_object(lark, tool, "arguments")} {closing}'


class Llama3(ToolFormat):
    """`{"name": "f", "parameters": {...}}`, as the whole reply or after `<|python_tag|>`"""

    name = "llama3"
    opener = "<|python_tag|>"
    markers = (opener,)
    cues = ('{"name": function name, "parameters":',)
    bare = True
    end_markers = ("<|eom_id|>",)

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        while True:
            yield from read_call(scanner, calls, may_be_text=not opened)
            yield from scanner.skip_all("}", ";")
            scanner.anchor()

    def write(self, calls: Sequence[ToolCall], to_aliases: ToAliases) -> str:
        return "; ".join(prompt_json(_named(call, "parameters")) for call in calls)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return call_object(lark, tool, "parameters")

    def calls_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f'{call} ("; " {call})*' if several else call


class CallList(ToolFormat):
    """The formats in which one opener precedes `[{"name": "f", "arguments": {...}}, ...]`."""

    closer = ""

    def __init__(self) -> None:
        self.no_calls = "[]" + self.closer
        self.closers = tuple(filter(None, ["]", self.closer]))

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from skip(scanner, ["["])
        while True:
            yield from read_call(scanner, calls, may_be_text=not opened)
            yield from scanner.skip_all("}", ",")
            if (yield from scanner.peek()) != "{":
                break
            scanner.anchor()
            calls.in_call = True

    def write(self, calls: Sequence[ToolCall], to_aliases: ToAliases) -> str:
        listed = prompt_json([_named(call) for call in calls])
        return to_aliases(self.opener) + listed + to_aliases(self.closer)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return call_object(lark, tool, "arguments", with_id=self.short_ids)

    def calls_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        more = f"(/, ?/ {call})*" if several else ""
        return rf"/ ?\[/ {call} {more} {lark.literal(']' + self.closer)}"


class Mistral(CallList):
    name = "mistral"
    opener = "[TOOL_CALLS]"
    markers = (opener,)
    cues = ("[AVAILABLE_TOOLS]",)
    short_ids = True


class Granite(CallList):
    name = "granite"
    opener = "<|tool_call|>"
    synonyms = ("<tool_call>", "<function_call>")  # Granite 3.1 writes these as plain text.
    markers = (opener, *synonyms)
    cues = (opener,)
    bare_by_mistake = True


class Phi4(CallList):
    """Phi-4-mini's format. Its template takes the tools as text in the system message."""

    name = "phi4"
    opener = "<|tool_call|>"
    closer = "<|/tool_call|>"
    markers = (opener, closer)
    cues = source_cues = ("<|/tool|>",)
    bare_by_mistake = True

    def with_tools(self, system: str, tools: Sequence[Tool], to_aliases: ToAliases) -> str:
        listed = prompt_json([tool_description(tool)["function"] for tool in tools])
        system = system or "You are a helpful assistant with some tools."
        return system + to_aliases("<|tool|>") + listed + to_aliases("<|/tool|>")


class Nemotron(CallList):
    """The format of models up to Nemotron Nano 2. Nemotron 3 uses Qwen's XML format."""

    name = "nemotron"
    opener = "<TOOLCALL>"
    closer = "</TOOLCALL>"
    markers = (opener, closer)
    cues = (opener,)


class MistralArgs(ToolFormat):
    """`[TOOL_CALLS]f[ARGS]{...}`, as Mistral's later models write it"""

    name = "mistral"
    opener = "[TOOL_CALLS]"
    markers = (opener, "[CALL_ID]", "[ARGS]")
    cues = ("[ARGS]",)
    closers = ("}",)
    short_ids = True

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.word(NAME_CHARACTERS)
        if not (name in calls.tools and (yield from scanner.peek()) == "{"):
            yield from expect(scanner, "[ARGS]")
        calls.begin_call(name)
        yield from scanner.skip_space()
        yield from read_arguments(scanner, calls.add_arguments)
        yield from end_call_unless_cut(scanner, calls)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        return (
            to_aliases(self.opener) + call.name + to_aliases("[ARGS]") + prompt_json(call.arguments)
        )

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        arguments = json_arguments(lark, tool)
        call_id = f"({lark.literal('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return f"{lark.literal(tool.name)} {call_id} {lark.literal('[ARGS]')} {arguments}"


class DeepSeek(ToolFormat):
    """DeepSeek-R1's format: one opener, and then each call's name and a fenced block of JSON."""

    name = "deepseek"
    opener, closer, begin, sep, end = (
        f"<\uff5ctool▁{word}\uff5c>"
        for word in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
    )
    markers = (opener, closer, begin, sep, end)
    closers = (end, closer)
    cues = source_cues = (opener, "```json")

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from skip(scanner, [self.begin])
        while True:
            yield from expect(scanner, f"function{self.sep}")
            calls.begin_call(checked_name((yield from scanner.word(NAME_CHARACTERS))))
            yield from skip(scanner, ["```", "json"])
            yield from scanner.skip_space()
            yield from read_arguments(scanner, calls.add_arguments)
            yield from end_call_unless_cut(scanner, calls)
            yield from skip(scanner, ["}", "```", self.end, self.closer])
            yield from scanner.skip_space()
            scanner.anchor()
            if not (yield from scanner.take(self.begin)):
                return
            calls.in_call = True

    def write(self, calls: Sequence[ToolCall], to_aliases: ToAliases) -> str:
        written = "\n".join(self.write_call(call, to_aliases) for call in calls)
        return to_aliases(self.opener) + written + to_aliases(self.closer)

    def write_call(self, call: ToolCall, to_aliases: ToAliases) -> str:
        body = f"{call.name}\n```json\n{prompt_json(call.arguments)}\n```"
        return to_aliases(f"{self.begin}function{self.sep}") + body + to_aliases(self.end)

    def with_tools(self, system: str, tools: Sequence[Tool], to_aliases: ToAliases) -> str:
        return joined(system, _tool_prompt(tools, self.write([EXAMPLE], to_aliases), ""))

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        opening = lark.literal(f"{self.begin}function{self.sep}{tool.name}\n```json\n")
        closing = lark.literal(f"\n```{self.end}")
        return f"{opening} {json_arguments(lark, tool)} {closing}"

    def calls_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        more = rf'("\n" {call})*' if several else ""
        return f"{call} {more} {lark.literal(self.closer)}"


def _tool_prompt(tools: Sequence[Tool], example: str, results: str) -> str:
    listed = [prompt_json(tool_description(tool)["function"]) for tool in tools]
    instruction = TOOL_PROMPT.format(example=example, results=results)
    return joined("\n".join(["You can call these functions:", *listed]), instruction)


def _named(call: ToolCall, key: str = "arguments") -> dict[str, object]:
    return {"name": call.name, key: call.arguments}
