"""Gemma 4's calls: JSON with bare keys, and with a marker in place of quotes and escapes."""

import re
from typing import Any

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
from appliance.text.scanner import Reading, Scanner, Sink
from appliance.text.schema import Walker, arguments_schema, count_of, to_json
from appliance.text.stops import Needles
from appliance.text.strings import string_terminal

QUOTE = '<|"|>'
STRING_END = Needles([QUOTE])
BARE_KEY = re.compile(r"[^:,{}\[\]<]*")
BARE_VALUE = re.compile(r"[^,{}\[\]<]*")
JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
MAX_DEPTH = 128


class Gemma4(ToolFormat):
    """`<|tool_call>call:f{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`"""

    name = "gemma4"
    opener = "<|tool_call>"
    closer = "<tool_call|>"
    markers = (opener, closer, QUOTE)
    end_marker = "<|tool_response>"

    def read(self, scanner: Scanner, calls: Calls, *, opened: bool) -> Reading[None]:
        yield from expect(scanner, "call:")
        name = checked_name((yield from scanner.word(NAME_CHARACTERS)))
        yield from expect(scanner, "{")
        calls.begin_call(name)
        yield from _read_container(scanner, calls.add_arguments, "{}", depth=1)
        calls.end_call()
        yield from skip(scanner, [self.closer])

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        walker = Walker(arguments_schema(tool), strict=tool.strict)
        arguments = _Values(lark, walker).rule(walker.root)
        return f"{quoted(f'call:{tool.name}')} {arguments} {lark.literal(self.closer)}"


def _read_container(scanner: Scanner, sink: Sink, brackets: str, depth: int) -> Reading[None]:
    """Reads from after the opening bracket. What it writes is JSON, whatever it finds."""
    sink(brackets[0])
    comma = ""
    while True:
        yield from scanner.skip_space()
        if (yield from scanner.take(brackets[1])):
            break
        if brackets == "{}":
            key = yield from _read_key(scanner)
            if key is None:
                break
            sink(f"{comma}{to_json(key)}: ")
        else:
            sink(comma)
        comma = ", "
        yield from _read_value(scanner, sink, depth)
        yield from scanner.skip_space()
        if not (yield from scanner.take(",")):
            yield from scanner.take(brackets[1])
            break
    sink(brackets[1])


def _read_key(scanner: Scanner) -> Reading[str | None]:
    if (yield from scanner.take(QUOTE)):
        pieces: list[str] = []
        yield from scanner.until(STRING_END, pieces.append)
        key = "".join(pieces)
    else:
        key = (yield from scanner.word(BARE_KEY)).strip()
    return key if (yield from scanner.take(":")) else None


def _read_value(scanner: Scanner, sink: Sink, depth: int) -> Reading[None]:
    yield from scanner.skip_space()
    if (yield from scanner.take(QUOTE)):
        sink('"')
        yield from scanner.until(STRING_END, lambda text: sink(to_json(text)[1:-1]))
        sink('"')
        return
    for brackets in ("{}", "[]"):
        if depth < MAX_DEPTH and (yield from scanner.take(brackets[0])):
            yield from _read_container(scanner, sink, brackets, depth + 1)
            return
    word = (yield from scanner.word(BARE_VALUE)).strip()
    if word in ("", "None"):  # the template writes null as Python does
        word = "null"
    sink(word if JSON_SCALAR.fullmatch(word) else to_json(word))


class _Values:
    """Turns the parts of one schema into rules."""

    def __init__(self, lark: Lark, walker: Walker) -> None:
        self._lark = lark
        self._walker = walker
        self._quote = lark.literal(QUOTE)
        self._names: dict[str, str] = {}

    def rule(self, schema: Schema | bool) -> str:
        key = to_json(schema)
        if key not in self._names:
            # Named before it is defined, since a schema may contain itself.
            name = self._names[key] = self._lark.declare()
            options = [self._option(option) for option in self._walker.options(schema)]
            self._lark.define(name, self._lark.either(options))
        return self._names[key]

    def _option(self, schema: Schema) -> str:
        if "enum" in schema and schema["type"] not in ("string", "integer", "number"):
            if schema["type"] in ("array", "object"):
                self._walker.refuse(schema, *(schema.keys() - {"type", "enum"}))
            return self._lark.either([self._constant(value) for value in schema["enum"]])
        match schema["type"]:
            case "string":
                return self._string(schema)
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "null":
                return self._constant(None)
            case _:  # numbers and booleans are JSON's
                return self._lark.json(schema, lenient=not self._walker.strict)

    def _string(self, schema: Schema) -> str:
        text = string_terminal(self._lark, schema, strict=self._walker.strict)
        if text != ANY_TEXT:
            text = self._lark.without(text, QUOTE)
        return f"{self._quote} {self._lark.through(QUOTE, text)}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._string({"enum": [value]})
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = [f"{self._key(key)} {self._constant(item)}" for key, item in value.items()]
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return '("null" | "None")' if value is None else quoted(to_json(value))

    def _key(self, key: str) -> str:
        if key and key == key.strip() and BARE_KEY.fullmatch(key):
            return quoted(f"{key}:")
        return f'{self._constant(key)} ":"'

    def _object(self, schema: Schema) -> str:
        members, others = self._walker.members(schema)
        if others is not None:
            member = rf"/[^\s:,{{}}\[\]<][^:,{{}}\[\]<]*:/ {self.rule(others)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # The template sorts keys, so that is the order which the model has learnt. Built from the
        # end: `first` starts the object with one of the members so far, and `rest` goes on in it.
        first = rest = '"}"'
        for key, value, required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            member = f"{self._key(key)} {self.rule(value)}"
            first = self._lark.rule(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self._lark.rule(f'("," {member}){"" if required else "?"} {rest}')
        return f'"{{" {first}'

    def _array(self, schema: Schema) -> str:
        self._walker.refuse(schema, "uniqueItems", "contains", "unevaluatedItems")
        fixed, item = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(item, list):  # draft 7
            fixed, item = item, schema.get("additionalItems", True)
        if not isinstance(fixed, list):
            raise SchemaError("prefixItems must be a list")
        least, most = count_of(schema, "minItems") or 0, count_of(schema, "maxItems")
        if item is False:
            most = len(fixed) if most is None else min(most, len(fixed))
        if most is not None and most < least:
            raise SchemaError("no array has both enough and few enough items")
        if most == 0:
            return '"[" "]"'
        head = [self.rule(part) for part in (fixed or [item])[:most]]
        items = ' "," '.join(head)
        if most is None or most > len(head):
            limit = "" if most is None else most - len(head)
            items += f' ("," {self.rule(item)}){{{max(least - len(head), 0)},{limit}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'
