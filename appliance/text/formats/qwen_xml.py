"""Qwen's XML-like calls, whose values have no types but those of the tool's schema."""

import re

import msgspec

from appliance.text.chat import Schema, Tool
from appliance.text.errors import SchemaError
from appliance.text.formats.base import (
    NAME_CHARACTERS,
    Calls,
    ToolFormat,
    checked_name,
    expect,
    skip,
)
from appliance.text.lark import ANY_TEXT, Lark, quoted
from appliance.text.scanner import Reading, Scanner
from appliance.text.schema import Walker, arguments_schema, to_json, type_of
from appliance.text.stops import Needles
from appliance.text.strings import string_terminal

END = "</parameter>"
VALUE_ENDS = Needles([f"\n{END}", END])
KEY = re.compile(r"[^>\n]*")
# The templates write these with Python's `str`, so models know both spellings.
WORDS = {
    "null": {"null": "null", "None": "null"},
    "boolean": {"true": "true", "True": "true", "false": "false", "False": "false"},
}
FIRST_CHARACTERS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}
_DECODER = msgspec.json.Decoder(float_hook=float)  # JSON sets no range for its numbers


class QwenXml(ToolFormat):
    """`<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`"""

    name = "qwen_xml"
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)
    separator = "\n"

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from expect(scanner, "<function=")
        name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
        yield from expect(scanner, ">")
        calls.begin_call(name)
        tool = calls.tools.get(name)
        walker = Walker(tool.parameters if tool else {}, strict=False)
        calls.add_arguments("{")
        comma = ""
        while True:
            yield from scanner.skip_space()
            if not (yield from scanner.take("<parameter=")):
                break
            key = yield from scanner.word(KEY)
            yield from scanner.take(">")
            yield from scanner.take("\n")
            calls.add_arguments(f"{comma}{to_json(key)}: ")
            comma = ", "
            yield from _read_value(scanner, calls, walker.types_of_property(key))
        yield from scanner.take("</function>")
        calls.add_arguments("}")
        calls.end_call()
        yield from skip(scanner, [self.closer])

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        walker = Walker(arguments_schema(tool), strict=tool.strict)
        options = [
            lark.rule(_parameters_rule(lark, walker, option))
            for option in walker.options(walker.root)
            if option["type"] == "object"
        ]
        opening = quoted(f"\n<function={tool.name}>\n")
        closing = lark.literal(f"</function>\n{self.closer}")
        return f"{opening} {lark.either(options)} {closing}"


def _read_value(scanner: Scanner, calls: Calls, types: set[str]) -> Reading[None]:
    """Streams a string. Anything else has to be seen whole."""
    words = {word: value for kind in types for word, value in WORDS.get(kind, {}).items()}
    for word, value in words.items():
        if (yield from scanner.take(f"{word}\n{END}")):
            calls.add_arguments(value)
            return
    if "string" in types and (yield from scanner.peek()) not in _first_characters(types):
        calls.add_arguments('"')
        yield from scanner.until(VALUE_ENDS, lambda text: calls.add_arguments(to_json(text)[1:-1]))
        calls.add_arguments('"')
        return
    pieces: list[str] = []
    yield from scanner.until(VALUE_ENDS, pieces.append)
    calls.add_arguments(_typed("".join(pieces), types, words))


def _typed(text: str, types: set[str], words: dict[str, str]) -> str:
    """`text` itself where it is JSON, unless the schema would rather have a string."""
    try:
        kind = type_of(_DECODER.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return words.get(text.strip()) or to_json(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return text.strip() if fits or "string" not in types else to_json(text)


def _first_characters(types: set[str]) -> str:
    return "".join(FIRST_CHARACTERS.get(kind, "") for kind in sorted(types))


def _parameters_rule(lark: Lark, walker: Walker, schema: Schema) -> str:
    members, others = walker.members(schema)
    rules = []
    for key, value, required in members:
        if not KEY.fullmatch(key):
            raise SchemaError(f"this model's tool format cannot write the key {key!r}")
        opening = quoted(f"<parameter={key}>\n")
        rules.append(f"({opening} {_value_rule(lark, walker, value)}){'' if required else '?'}")
    if others is not None:
        rules.append(rf"(/<parameter=[^>\n]+>\n/ {_value_rule(lark, walker, others)})*")
    return " ".join(rules) or '""'


def _value_rule(lark: Lark, walker: Walker, schema: Schema | bool) -> str:
    if walker.allows_anything(schema):
        return rf'{lark.through(END)} "\n"'
    options = walker.options(schema)
    types = {option["type"] for option in options}
    ending = quoted(f"\n{END}")
    rules = []
    for option in options:
        if option["type"] == "string":
            text = _unambiguous(lark, string_terminal(lark, option, strict=walker.strict), types)
            if text == ANY_TEXT:
                rules.append(lark.through(END))
            else:
                rules.append(lark.lazy(f"{lark.without(text, END)} {ending}"))
        elif option["type"] in WORDS:
            allowed = [to_json(value) for value in option.get("enum", [None, True, False])]
            words = [word for word, value in WORDS[option["type"]].items() if value in allowed]
            rules += [lark.lazy(f"{quoted(word)} {ending}") for word in words]
        else:
            value = lark.json(walker.standalone(option), lenient=not walker.strict)
            rules.append(f"{value} {ending}")
    return rf'{lark.either(rules)} "\n"'


def _unambiguous(lark: Lark, text: str, types: set[str]) -> str:
    """Narrows a string so that the parser cannot take it for one of the value's other types."""
    if firsts := _first_characters(types):
        return lark.terminal(f"{text} & ~(/[{re.escape(firsts)}]/ {ANY_TEXT})")
    return text
