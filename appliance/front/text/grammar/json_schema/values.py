"""Writes the rules of the values that a schema allows, as JSON."""

from msgspec.structs import replace

from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.json_schema.alternatives import NUMBERS, Alternative, Conjunction
from appliance.front.text.grammar.json_schema.characters import ALL, USUALLY_ESCAPED, json_text
from appliance.front.text.grammar.json_schema.lists import MAX_MEMBERS, ListRules, Member
from appliance.front.text.grammar.json_schema.numbers import NumberSet, constant_regex
from appliance.front.text.grammar.json_schema.ranges import Ranges
from appliance.front.text.grammar.json_schema.schema import to_json
from appliance.front.text.grammar.json_schema.value_graph import ValueGraph
from appliance.front.text.grammar.lark import Lark, quoted, repeated

QUOTE = quoted('"')
MAX_INDENT = 64
# A gap has at most one line break, so that no reply can run on in whitespace.
GAP = rf" ?(?:\r?\n[ \t]{{0,{MAX_INDENT}}})?"


class JsonValues:
    """Writes rules for JSON. A subclass for another notation overrides punctuation and spelling.

    The keywords that the written rules do not enforce are added to `lark.left_out`.
    """

    comma = f"/,{GAP}/"
    colon = "/ ?: ?/"
    braces = (rf"/\{{{GAP}/", rf"/{GAP}\}}/")
    brackets = (rf"/\[{GAP}/", rf"/{GAP}\]/")

    def __init__(self, lark: Lark, graph: ValueGraph, *, any_order: bool = False) -> None:
        self.lark = lark
        self.graph = graph
        self.strings = graph.strings
        self._any_order = any_order
        self._names: dict[Conjunction, str] = {}
        self._undefined: list[Conjunction] = []

    def whole(self) -> str:
        if not self.graph.is_live(self.graph.root):
            raise SchemaError("no value can match it")
        return self.finished(self.rule(self.graph.root))

    def finished(self, rule: str) -> str:
        """Defines the rules that were only declared so far, which is how recursion is handled."""
        while self._undefined:
            conjunction = self._undefined.pop()
            options = [self.option(each) for each in self.alternatives(conjunction)]
            self.lark.define(self._names[conjunction], " | ".join(dict.fromkeys(options)))
        return rule

    def alternatives(self, conjunction: Conjunction) -> list[Alternative]:
        """Returns the alternatives to write, and records the keywords that they leave out."""
        found = self.graph.alternatives(conjunction)
        self.lark.left_out.update(*(each.left_out for each in found))
        return found

    def rule(self, conjunction: Conjunction) -> str:
        if conjunction not in self._names:
            self._names[conjunction] = self.lark.declare()
            self._undefined.append(conjunction)
        return self._names[conjunction]

    def option(self, found: Alternative) -> str:
        if found.kind == "string":
            return self.string(found)
        if found.kind == "object":
            members = self.properties(found, ListRules(self.lark, self.comma, self.braces[1]))
            return f"{self.braces[0]} {members}"
        if found.kind == "array":
            items = self._set(found) if found.unique else self._items(found)
            return f"{self.brackets[0]} {items}"
        if found.kind in NUMBERS:
            return self.number_terminal(found) or self._multiples(found)
        return self.lark.terminal(" | ".join(map(self.word, found.constants or ())))

    def word(self, value: bool | None) -> str:
        return quoted(to_json(value))

    def string(self, found: Alternative) -> str:
        def with_quotes(text: Alternative, escapable: Ranges = USUALLY_ESCAPED) -> str:
            inner = self.strings.terminal(text, in_json=True, escapable=escapable)
            return f"({QUOTE} {inner} {QUOTE})"

        # In this form llguidance sees that nearly any text is allowed, and so skips most tokens.
        terminal = with_quotes(
            replace(found, excluded=()), USUALLY_ESCAPED if found.excluded else ALL
        )
        if found.excluded:
            terminal += f" & ~{with_quotes(Alternative('string', found.excluded))}"
        return self.lark.terminal(terminal)

    def keys(self, found: Alternative) -> list[str]:
        return [*dict.fromkeys([*found.order, *found.members])]

    def member(self, key: str, value: Conjunction) -> str:
        name = self.lark.terminal(json_text(key, quote='"'))
        return f"{name} {self.colon} {self.rule(value)}"

    def extra(self, key: Alternative, value: Conjunction) -> str | None:
        """Returns a member that the schema does not list, or None if no such key can be spelt."""
        return f"{self.string(key)} {self.colon} {self.rule(value)}"

    def has_extras(self, found: Alternative) -> bool:
        return True

    def properties(self, found: Alternative, lists: ListRules) -> str:
        ordered = set(() if self._any_order else found.order)
        members = [
            Member(self.member(key, found.members[key]), key in found.required, key in ordered)
            for key in self.keys(found)
            if self.graph.is_live(found.members[key])
        ]
        extra = self._extra_rule(found) if self.has_extras(found) else None
        if extra and found.least > len(found.required) + 1:  # Two extras may have the same key.
            self.lark.left_out.add("minProperties")
        is_counted = found.least > len(found.required) or found.most is not None
        if is_counted or len(members) > MAX_MEMBERS or all(each.ordered for each in members):
            return lists.in_order(members, extra, found.least, found.most)
        return lists.in_any_order(members, extra)

    def _extra_rule(self, found: Alternative) -> str | None:
        extras = [pair for pair in found.extras if self.graph.is_live(pair[1])]
        rules = [rule for key, value in extras if (rule := self.extra(key, value))]
        return self.lark.either(rules) if rules else None

    def number_terminal(self, found: Alternative) -> str | None:
        """Returns a number's terminal, or None if its `multipleOf` needs llguidance's JSON rule."""
        if found.constants is not None:
            is_integer = found.kind == "integer"
            spellings = (constant_regex(each, is_integer=is_integer) for each in found.constants)
            return self.lark.terminal(f"/{'|'.join(spellings)}/")
        numbers = NumberSet(found)
        return self.lark.terminal(numbers.terminal()) if numbers.has_endings() else None

    def _multiples(self, found: Alternative) -> str:
        whole = self.lark.rule(f"%json {NumberSet(found).integer_schema()}")
        return whole if found.kind == "integer" else self.lark.rule(f'{whole} ".0"?')

    def _set(self, found: Alternative) -> str:
        values = self.graph.listed_items(found) or []
        self.lark.left_out.update(*(each.left_out for each in values))
        members = [Member(self.option(value)) for value in values]
        lists = ListRules(self.lark, self.comma, self.brackets[1])
        return lists.in_any_order(members, None, found.least, found.most)

    def _items(self, found: Alternative) -> str:
        least, most = found.least, found.most
        head = list((found.prefix or (found.items,))[:most])
        for index, item in enumerate([*head, found.items]):
            if most != index and not self.graph.is_live(item):
                most = index
                del head[index:]
                break
        rest = closer = self.brackets[1]
        if most != len(head):
            spare = None if most is None else most - len(head)
            later = f"{self.comma} {self.rule(found.items)}"
            rest = f"{repeated(later, max(least - len(head), 0), spare)} {rest}"
        for index in reversed(range(len(head))):
            taken = f"{self.comma if index else ''} {self.rule(head[index])} {rest}"
            rest = self.lark.either([taken] if index < least else [taken, closer])
        return rest
