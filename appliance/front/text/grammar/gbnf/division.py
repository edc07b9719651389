"""Divides a GBNF grammar into lexemes and parser rules, and writes the result as Lark."""

import contextlib
import functools
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from appliance.front.text.grammar.gbnf.syntax import (
    Alternation,
    CharacterSet,
    Concatenation,
    Node,
    Repetition,
    RuleReference,
    references,
)
from appliance.front.text.grammar.json_schema.characters import as_regex, inverse
from appliance.front.text.grammar.json_schema.ranges import Ranges, intersection
from appliance.front.text.grammar.lark import repeated


class Division:
    """The current choice of lexemes. Initially, each part without recursion is one lexeme."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self.rules = rules
        self.root = RuleReference("root")
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._uses = {name: references(body) for name, body in rules.items()}
        self.regular = _without_recursion(self._uses)
        self._split: set[Node] = set()
        self._is_regular = functools.cache(lambda node: references(node) <= self.regular.keys())
        self.terminal = functools.cache(self._terminal)

    def is_lexeme(self, node: Node) -> bool:
        if isinstance(node, RuleReference) and self.rules[node.name] in self._split:
            return False
        return node not in self._split and self._is_regular(node)

    def body(self, node: Node) -> Node:
        return self.rules[node.name] if isinstance(node, RuleReference) else node

    def split(self, lexeme: Node, stops: Ranges) -> None:
        """Splits a lexeme that could run past a character in `stops` into smaller lexemes.

        The parser would be slow if it read a repeated character class one character at a time. So
        the characters of such a class that are not in `stops` are still read in runs.
        """
        node = self.body(lexeme)
        if node in self._split:  # Another reference to the same rule came first.
            return
        self._split.add(node)
        if not (isinstance(node, Repetition) and node.most is None and node.least <= 1):
            return
        inner = self.body(node.parts[0])
        options: list[Node] = []
        for option in inner.parts if isinstance(inner, Alternation) else [inner]:
            members = option.ranges if isinstance(option, CharacterSet) else ()
            barred, free = intersection(members, stops), intersection(members, inverse(stops))
            if barred and free:
                options += [CharacterSet(barred), Repetition([CharacterSet(free)], 1, None)]
            else:
                options.append(option)
        node.parts = [Alternation(options)]
        self._split.add(node.parts[0])

    def source(self) -> str:
        lexemes: dict[str, str] = {}
        named: dict[str, None] = {}
        lines = [f"start: {self._expression(self.root, lexemes, named)}"]
        written: set[str] = set()
        while waiting := [name for name in named if name not in written]:
            written.update(waiting)
            bodies = {name: self._expression(self.rules[name], lexemes, named) for name in waiting}
            lines += [f"r{self._numbers[name]}: {body}" for name, body in bodies.items()]
        lines += [f"{name}: {terminal}" for terminal, name in lexemes.items()]
        return "\n".join([*lines, *map(self._definition, self.regular)])

    def definitions(self, lexemes: Iterable[Node]) -> list[str]:
        """Returns the lines that define the names in these lexemes' terminals."""
        waiting = [name for lexeme in lexemes for name in references(lexeme)]
        needed: set[str] = set()
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += self._uses[name]
        return [*map(self._definition, sorted(needed))]

    def _definition(self, name: str) -> str:
        return f"T{self._numbers[name]}: {self.terminal(self.rules[name])}"

    def _terminal(self, node: Node) -> str:
        if isinstance(node, RuleReference):
            return f"T{self._numbers[node.name]}"
        if classes := classes_of(node):
            return f"/{''.join(map(as_regex, classes))}/"
        assert not isinstance(node, CharacterSet)
        return _joined(node, [*map(self.terminal, node.parts)])

    def _expression(self, node: Node, lexemes: dict[str, str], named: dict[str, None]) -> str:
        """Adds the node's terminals to `lexemes`, each with its name, and its rules to `named`."""
        if isinstance(node, CharacterSet) or self.is_lexeme(node):
            return lexemes.setdefault(self.terminal(node), f"L{len(lexemes)}")
        if isinstance(node, RuleReference):
            named[node.name] = None
            return f"r{self._numbers[node.name]}"
        return _joined(node, [self._expression(part, lexemes, named) for part in node.parts])


def classes_of(node: Node) -> list[Ranges] | None:
    """Returns the character class at each position, if the node is only a sequence of them."""
    parts = node.parts if isinstance(node, Concatenation) else [node]
    classes = [part.ranges for part in parts if isinstance(part, CharacterSet)]
    return classes if len(classes) == len(parts) else None


def _joined(node: Concatenation | Alternation | Repetition, parts: list[str]) -> str:
    if isinstance(node, Repetition):
        return repeated(parts[0], node.least, node.most) or '""'
    return f"({(' | ' if isinstance(node, Alternation) else ' ').join(parts)})" if parts else '""'


def _without_recursion(uses: dict[str, set[str]]) -> dict[str, None]:
    """Returns the rules that lead to no cycle, each after those that it uses."""
    sorter = TopologicalSorter(uses)
    with contextlib.suppress(CycleError):  # The sorter still gives all that leads to no cycle.
        sorter.prepare()
    found: dict[str, None] = {}
    while ready := sorter.get_ready():
        found |= dict.fromkeys(sorted(ready))
        sorter.done(*ready)
    return found
