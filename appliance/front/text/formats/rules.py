"""Writes the grammar of a call's arguments in each notation.

For a tool that is not strict, keywords that cannot be enforced are dropped, and the properties may
come in any order.
"""

from collections.abc import Set

from msgspec.structs import replace

from appliance.front.text.chat import Tool
from appliance.front.text.errors import SchemaError
from appliance.front.text.formats.signatures import signature_of
from appliance.front.text.formats.syntax import (
    GEMMA_BARE_KEY,
    GEMMA_QUOTE,
    TAG_KEY,
    WORDS,
    Tags,
)
from appliance.front.text.grammar.json_schema.alternatives import Alternative, Conjunction
from appliance.front.text.grammar.json_schema.lists import ListRules
from appliance.front.text.grammar.json_schema.numbers import NumberSet
from appliance.front.text.grammar.json_schema.schema import arguments_schema, to_json
from appliance.front.text.grammar.json_schema.value_graph import ValueGraph
from appliance.front.text.grammar.json_schema.values import JsonValues
from appliance.front.text.grammar.lark import ANY_TEXT, Lark, quoted

# Between tags the parser takes these texts for numbers, even where a string is allowed too.
NUMERALS = {
    "integer": r"/-?(0|[1-9][0-9]*)\s*/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*/",
}
BEGINNINGS = {"array": r"/\[(?s:.*)/", "object": r"/\{(?s:.*)/"}


def json_arguments(lark: Lark, tool: Tool) -> str:
    return _Arguments(lark, tool).whole()


def call_object(lark: Lark, tool: Tool, key: str, *, with_id: bool = False) -> str:
    # A call uses the same lexemes as any other JSON, so that the lexer can read the first bytes
    # before it is known whether they begin a call or an answer.
    def member(name: str, value: str) -> str:
        return f"{quoted(to_json(name))} {JsonValues.colon} {value}"

    name, comma = member("name", quoted(to_json(tool.name))), JsonValues.comma
    call_id = member("id", '/"[A-Za-z0-9]{9}"/')
    opener, closer = JsonValues.braces
    ending = f"({comma} {call_id})? {closer}" if with_id else closer
    arguments = member(key, json_arguments(lark, tool))
    return lark.rule(f"{opener} {name} {comma} {arguments} {ending}")


def gemma_arguments(lark: Lark, tool: Tool) -> str:
    return _GemmaArguments(lark, tool).whole()


def tagged_parameters(lark: Lark, tool: Tool, tags: Tags) -> str:
    return _TaggedParameters(lark, tool, tags).whole()


class _Arguments(JsonValues):
    def __init__(self, lark: Lark, tool: Tool) -> None:
        schema = arguments_schema(tool)
        graph = ValueGraph(schema, lark.probe, forgiving=not tool.strict, only_objects=True)
        super().__init__(lark, graph, any_order=not tool.strict)


class _BareKeys(_Arguments):
    """Writes arguments in a notation whose keys have no quotes."""

    def has_extras(self, found: Alternative) -> bool:
        """Allows undeclared keys only if the schema asks for them, since no quote delimits them."""
        return bool(found.scopes or found.least or not found.members)

    def bare_key(self, key: Alternative, spelling: str) -> str | None:
        text = f"{spelling} & {self.strings.terminal(key, in_json=False)}"
        return None if key.patterns and self.lark.probe.is_empty(text) else text


class _GemmaArguments(_BareKeys):
    comma = '","'
    braces = ('"{"', '"}"')
    brackets = ('"["', '"]"')

    def word(self, value: bool | None) -> str:
        return '"null" | "None"' if value is None else super().word(value)

    def string(self, found: Alternative) -> str:
        text = self.strings.terminal(found, in_json=False)
        if text != ANY_TEXT:
            text = self.lark.without(text, GEMMA_QUOTE)
        return f"{self.lark.literal(GEMMA_QUOTE)} {self.lark.through(GEMMA_QUOTE, text)}"

    def keys(self, found: Alternative) -> list[str]:
        """Sorts the keys as the template does, because that is the order that the model learnt."""
        return sorted(found.members, key=str.lower)

    def member(self, key: str, value: Conjunction) -> str:
        if key and key == key.strip() and GEMMA_BARE_KEY.fullmatch(key) and key[0] not in "\"'":
            return f"{quoted(f'{key}:')} {self.rule(value)}"
        return f'{self.string(Alternative("string", (key,)))} ":" {self.rule(value)}'

    def extra(self, key: Alternative, value: Conjunction) -> str | None:
        edge = r"[^\s\x1c-\x1f:,{}\[\]<\x22']"
        text = self.bare_key(key, rf"/{edge}({GEMMA_BARE_KEY.pattern}{edge})?/")
        return text and self.lark.terminal(f'({text}) ":"') + f" {self.rule(value)}"


class _TaggedParameters(_BareKeys):
    """Writes each parameter as text between tags. Values nested inside a parameter are JSON."""

    def __init__(self, lark: Lark, tool: Tool, tags: Tags) -> None:
        super().__init__(lark, tool)
        self._tags = tags
        self._nested = JsonValues(lark, self.graph, any_order=not tool.strict)
        self._parser_view = signature_of(tool.parameters)
        self._opening = [lark.literal(part) for part in tags.opening("\0").split("\0")]

    def whole(self) -> str:
        lists = ListRules(self.lark, '""', '""')
        objects = self.alternatives(self.graph.root)
        rule = self.lark.either([self.properties(each, lists) for each in objects])
        return self._nested.finished(rule)

    def member(self, key: str, value: Conjunction) -> str:
        if not TAG_KEY.fullmatch(key):
            raise SchemaError(f"this model's tool format cannot write the key {key!r}")
        return self._parameter(quoted(key), value, self._parser_view.types_of(key))

    def extra(self, key: Alternative, value: Conjunction) -> str | None:
        text = self.bare_key(key, r"/[^<>\s]([^<>\n]*[^<>\s])?/")
        types = self._parser_view.types_of("\0")
        return text and self._parameter(self.lark.terminal(text), value, types)

    def _parameter(self, key: str, value: Conjunction, types: Set[str]) -> str:
        """Writes one parameter. `types` are the types that the parser will try for its text."""
        before, after = self._opening
        if not value and "string" in types:
            rules = [self._closed(self._text(Alternative("string"), set()))]
        else:
            rules = self._values(self.alternatives(value), types)
        return f"{before} {key} {after} {self.lark.either(rules)} {quoted(self._tags.gap)}"

    def _values(self, found: list[Alternative], types: Set[str]) -> list[str]:
        texts = [self._text(each, types) for each in found if each.kind == "string"]
        # The greedy lexer stays in a string while it can, so no rule may begin as a string does.
        # Such a value is free text here, and the check holds it to its schema.
        shadowed = {
            kind: beginning
            for kind, beginning in BEGINNINGS.items()
            if kind in types and not all(self._excludes(text, beginning) for text in texts)
        }
        self.lark.left_out.update(["type"] * bool(shadowed))
        texts += [self._delimited(beginning) for beginning in shadowed.values()]
        rules = []
        for each in found:
            is_read = each.kind in types or "string" not in types
            if each.kind == "string" or each.kind in shadowed or not is_read:
                continue
            if each.kind in WORDS:
                allowed = [to_json(constant) for constant in each.constants or ()]
                texts += [quoted(word) for word, it in WORDS[each.kind].items() if it in allowed]
            elif each.kind in NUMERALS and "string" in types:
                numeral = self.number_terminal(each)
                self.lark.left_out.update(["multipleOf"] * (numeral is None))
                texts.append(numeral or NumberSet(replace(each, divisors=())).terminal())
            else:
                ending = self.lark.literal(self._tags.padding + self._tags.after_value)
                rules.append(f"{self._nested.option(each)} {ending}")
        return [*map(self._closed, texts), *rules]

    def _text(self, string: Alternative, types: Set[str]) -> str:
        """Matches the strings that the parser would not take for a number or a word."""
        text = self.strings.terminal(string, in_json=False)
        others = [NUMERALS[kind] for kind in sorted(types) if kind in NUMERALS]
        others += [quoted(word) for kind in sorted(types) for word in WORDS.get(kind, ())]
        return self._delimited(f"{text} & ~({' | '.join(others)})" if others else text)

    def _delimited(self, text: str) -> str:
        """Excludes the closing tag from the text, also at its start."""
        end = self._tags.after_value
        closing = quoted(self._tags.padding + end)
        return f"({text} & ~({quoted(end)} {ANY_TEXT}) & ~({ANY_TEXT} {closing} {ANY_TEXT}))"

    def _excludes(self, text: str, other: str) -> bool:
        return self.lark.probe.is_empty(f"{text} & {other}")

    def _closed(self, text: str) -> str:
        padded = self.lark.terminal(f"({text}) {quoted(self._tags.padding)}")
        return self.lark.through(self._tags.after_value, padded)
