"""Divides a GBNF grammar into lexemes and the rules above them, and writes both as Lark.

GBNF has no lexer, but llguidance is fast only inside a lexeme, and its lexer is greedy: it ends no
lexeme while any can go on. So each part without recursion starts as one lexeme. One that could run
past the place where some lexeme has to end is split into its own parts, until there is none. That
always succeeds, since a single character runs past nothing.
"""

import contextlib
import functools
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from appliance.text.errors import UnenforceableError
from appliance.text.gbnf.syntax import (
    Characters,
    Choice,
    Node,
    Reference,
    Repeat,
    Sequence,
    references,
)
from appliance.text.json_schema.characters import ALL, as_regex
from appliance.text.json_schema.ranges import Ranges, intersection, union
from appliance.text.lark import ANY_TEXT, repeated
from appliance.text.terminal_probe import TerminalProbe

NOT_ASCII = intersection(ALL, ((0x80, ALL[-1][1]),))
# The characters that a node's text may begin with, and whether that text may be empty.
_Start = tuple[Ranges, bool]


def as_lark(rules: dict[str, Node]) -> str:
    return _Division(rules).source()


class _Division:
    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._uses = {name: references(body) for name, body in rules.items()}
        self._regular = _without_recursion(self._uses)
        self._root = Reference("root")
        self._split: set[Node] = set()
        self._starts: dict[str, _Start] = dict.fromkeys(rules, ((), False))
        self._start = functools.cache(self._start_of)
        self._terminal = functools.cache(self._terminal_of)
        self._probe = TerminalProbe()

    def source(self) -> str:
        if "root" not in self._regular:
            self._find_starts()
            while overrunning := self._overrunning():
                self._split |= overrunning
        lexemes: dict[str, str] = {}
        reached = self._follow_sets()[0]
        lines = [f"start: {self._expression(self._root, lexemes)}"]
        for name in reached:
            body = self._expression(self._rules[name], lexemes)
            lines.append(f"r{self._numbers[name]}: {body}")
        lines += [f"{name}: {terminal}" for terminal, name in lexemes.items()]
        return "\n".join([*lines, *map(self._definition, self._regular)])

    def _is_lexeme(self, node: Node) -> bool:
        if isinstance(node, Reference) and self._rules[node.name] in self._split:
            return False
        return node not in self._split and all(name in self._regular for name in references(node))

    # Which lexemes have to be split

    def _find_starts(self) -> None:
        for name in self._regular:  # Each comes after the rules that it uses.
            self._starts[name] = self._start(self._rules[name])
        recursive = [name for name in reversed(self._rules) if name not in self._regular]
        has_changed = True
        while has_changed:
            before = dict(self._starts)
            for name in recursive:
                self._start.cache_clear()
                self._starts[name] = self._start(self._rules[name])
            has_changed = before != self._starts

    def _start_of(self, node: Node) -> _Start:
        if isinstance(node, Characters):
            return node.ranges, False
        if isinstance(node, Reference):
            return self._starts[node.name]
        if isinstance(node, Sequence):
            first: Ranges = ()
            for characters, is_nullable in map(self._start, node.parts):
                first = union(first + characters)
                if not is_nullable:
                    return first, False
            return first, True
        starts = [*map(self._start, node.parts)]
        is_optional = isinstance(node, Repeat) and not node.least
        first = union(span for characters, _ in starts for span in characters)
        return first, is_optional or any(is_nullable for _, is_nullable in starts)

    def _follow_sets(self) -> tuple[dict[str, Ranges], dict[Node, Ranges]]:
        """Returns the characters that may follow each of the parser's rules, and each lexeme."""
        of_rules: dict[str, Ranges] = {}
        of_lexemes: dict[Node, Ranges] = {}
        waiting: list[tuple[Node, Ranges]] = [(self._root, ())]
        while waiting:
            node, follow = waiting.pop()
            if isinstance(node, Characters) or self._is_lexeme(node):
                of_lexemes[node] = union(of_lexemes.get(node, ()) + follow)
            elif isinstance(node, Reference):
                follow = union(of_rules.get(node.name, ()) + follow)
                if of_rules.get(node.name) != follow:
                    of_rules[node.name] = follow
                    waiting.append((self._rules[node.name], follow))
            elif isinstance(node, Sequence):
                for part in reversed(node.parts):
                    waiting.append((part, follow))
                    first, is_nullable = self._start(part)
                    follow = union(first + follow) if is_nullable else first
            else:
                is_repeated = isinstance(node, Repeat) and node.most != 1
                follow = union(follow + self._start(node)[0]) if is_repeated else follow
                waiting += [(part, follow) for part in node.parts]
        return of_rules, of_lexemes

    def _overrunning(self) -> set[Node]:
        """Returns the lexemes that can go on where a lexeme ends and its successor begins."""
        places: dict[str, list[Node]] = defaultdict(list)
        follows: dict[str, Ranges] = defaultdict(tuple)
        for node, follow in self._follow_sets()[1].items():
            terminal = self._terminal(node)
            places[terminal].append(node)
            # The lexer reads bytes, and two other characters may share their first.
            shared = NOT_ASCII if intersection(follow, NOT_ASCII) else ()
            follows[terminal] = union(follows[terminal] + follow + shared)
        by_start: dict[Ranges, list[str]] = defaultdict(list)
        for terminal, nodes in places.items():
            by_start[self._start(nodes[0])[0]] += [terminal] * bool(follows[terminal])
        found: set[Node] = set()
        for terminal, nodes in places.items():
            first = self._start(nodes[0])[0]
            rivals = [
                it for start in by_start if intersection(start, first) for it in by_start[start]
            ]
            if (
                text := _literal(nodes[0])
            ) is not None:  # This spares a list of keywords its probes.
                later = union(span for characters in text[1:] for span in characters)
                rivals = [rival for rival in rivals if intersection(follows[rival], later)]
            if rivals and self._passes(
                terminal, {rival: follows[rival] for rival in rivals}, places
            ):
                found.update(self._rules[n.name] if isinstance(n, Reference) else n for n in nodes)
        return found

    def _passes(
        self, terminal: str, rivals: dict[str, Ranges], places: dict[str, list[Node]]
    ) -> bool:
        ends = [f"(({it}) & /(?s:.+)/) /{as_regex(follow)}/" for it, follow in rivals.items()]
        waiting = [name for it in (terminal, *rivals) for name in references(places[it][0])]
        needed: set[str] = set()
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += self._uses[name]
        question = f"({terminal}) & (({' | '.join(ends)}) {ANY_TEXT})"
        try:
            return not self._probe.is_empty(question, map(self._definition, sorted(needed)))
        except UnenforceableError:
            return True

    # Lark

    def _definition(self, name: str) -> str:
        return f"T{self._numbers[name]}: {self._terminal(self._rules[name])}"

    def _terminal_of(self, node: Node) -> str:
        if isinstance(node, Reference):
            return f"T{self._numbers[node.name]}"
        if text := _literal(node):
            return f"/{''.join(map(as_regex, text))}/"
        assert not isinstance(node, Characters)
        return _joined(node, [*map(self._terminal, node.parts)])

    def _expression(self, node: Node, lexemes: dict[str, str]) -> str:
        """Adds the node's lexemes to `lexemes`, which has the name of each terminal."""
        if isinstance(node, Characters) or self._is_lexeme(node):
            return lexemes.setdefault(self._terminal(node), f"L{len(lexemes)}")
        if isinstance(node, Reference):
            return f"r{self._numbers[node.name]}"
        return _joined(node, [self._expression(part, lexemes) for part in node.parts])


def _literal(node: Node) -> list[Ranges] | None:
    """Returns the class at each place, if the node is only a run of classes."""
    parts = node.parts if isinstance(node, Sequence) else [node]
    text = [part.ranges for part in parts if isinstance(part, Characters)]
    return text if len(text) == len(parts) else None


def _joined(node: Sequence | Choice | Repeat, parts: list[str]) -> str:
    if isinstance(node, Repeat):
        return repeated(parts[0], node.least, node.most) or '""'
    return f"({(' | ' if isinstance(node, Choice) else ' ').join(parts)})" if parts else '""'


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
