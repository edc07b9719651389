"""Works out which lexemes a sentence may begin with, and which may follow each lexeme."""

import functools
from collections.abc import Iterable

from appliance.front.text.grammar.gbnf.division import Division
from appliance.front.text.grammar.gbnf.syntax import (
    Alternation,
    CharacterSet,
    Concatenation,
    Node,
    Repetition,
    RuleReference,
)
from appliance.front.text.grammar.json_schema.ranges import Ranges, union

Lexemes = frozenset[Node]
# This pairs the lexemes that may begin a node's text with whether that text may be empty.
_Start = tuple[Lexemes, bool]


class Successors:
    """Computes the FIRST and FOLLOW sets of one division."""

    def __init__(self, division: Division) -> None:
        self._division = division
        self._in_rules: dict[str, _Start] = {}  # Inside a lexeme, the sets hold character classes.
        self._inside = functools.cache(self._start_inside)
        for name in division.regular:  # Each comes after the rules that it uses.
            self._in_rules[name] = self._inside(division.rules[name])
        self._starts: dict[str, _Start] = dict.fromkeys(division.rules, (frozenset(), False))
        order = dict.fromkeys([*division.regular, *reversed(division.rules)])
        before = None
        while before != self._starts:
            before = dict(self._starts)
            for name in order:
                self._starts[name] = self._start(division.rules[name])
        self.first = self._start(division.root)[0]
        self.following = self._following()
        self.beginning = functools.cache(self._beginning)

    def _beginning(self, lexemes: Lexemes) -> Ranges:
        """Returns the characters that one of these lexemes may begin with."""
        classes = (each for lexeme in lexemes for each in self._inside(lexeme)[0])
        return union(span for it in classes if isinstance(it, CharacterSet) for span in it.ranges)

    def _start_inside(self, node: Node) -> _Start:
        if isinstance(node, CharacterSet):
            return frozenset([node]), False
        if isinstance(node, RuleReference):
            return self._in_rules[node.name]
        return _combined(node, map(self._inside, node.parts))

    def _start(self, node: Node) -> _Start:
        if isinstance(node, CharacterSet) or self._division.is_lexeme(node):
            return frozenset([node]), self._inside(node)[1]
        if isinstance(node, RuleReference):
            return self._starts[node.name]
        return _combined(node, map(self._start, node.parts))

    def _following(self) -> dict[Node, Lexemes]:
        following: dict[Node, Lexemes] = {}
        waiting: list[tuple[Node, Lexemes]] = [(self._division.root, frozenset())]
        while waiting:
            node, follow = waiting.pop()
            if node in following and follow <= following[node]:
                continue
            follow = following[node] = following[node] | follow if node in following else follow
            if isinstance(node, CharacterSet) or self._division.is_lexeme(node):
                continue
            if isinstance(node, RuleReference):
                waiting.append((self._division.body(node), follow))
            elif isinstance(node, Concatenation):
                for part in reversed(node.parts):
                    waiting.append((part, follow))
                    first, is_nullable = self._start(part)
                    follow = first | follow if is_nullable else first
            elif isinstance(node, Repetition) and node.most != 1:
                waiting += self._rounds(node, follow)
            else:
                waiting += [(part, follow) for part in node.parts]
        return following

    def _rounds(self, node: Repetition, follow: Lexemes) -> list[tuple[Node, Lexemes]]:
        """Returns the parts of a repetition, each with what may follow it.

        In `(space? (word | list))*` no word need follow a word, since two in a row are one word.
        """
        core = node.parts[0]
        parts = core.parts if isinstance(core, Concatenation) else []
        padding = [part for part in parts if self._start(part)[1]]
        if len(parts) == len(padding) + 1 and not self._division.is_lexeme(core):
            (core,) = (part for part in parts if part not in padding)
        else:
            padding = []
        follow = follow.union(*(self._start(part)[0] for part in padding))
        options, again = self._options(core), follow | self._start(node)[0]
        rounds = [(part, again) for part in padding]
        for option in options:
            body = self._division.body(option)
            is_run = isinstance(body, Repetition) and body.most is None
            if is_run and node.most is None and node.least <= 1:
                others = (self._start(other)[0] for other in options if other is not option)
                rounds.append((option, follow.union(*others)))
            else:
                rounds.append((option, again))
        return rounds

    def _options(self, node: Node) -> list[Node]:
        """Returns the node's alternatives, from inside the rules that it names too."""
        options, seen, waiting = [], {node}, [node]
        while waiting:
            node = waiting.pop()
            if self._division.is_lexeme(node) or not isinstance(node, RuleReference | Alternation):
                options.append(node)
                continue
            parts = node.parts if isinstance(node, Alternation) else [self._division.body(node)]
            waiting += [part for part in parts if part not in seen]
            seen.update(parts)
        return options


def _combined(node: Concatenation | Alternation | Repetition, starts: Iterable[_Start]) -> _Start:
    first: set[Node] = set()
    has_nullable_part = isinstance(node, Repetition) and not node.least
    for lexemes, is_nullable in starts:
        first |= lexemes
        has_nullable_part |= is_nullable
        if isinstance(node, Concatenation) and not is_nullable:
            return frozenset(first), False
    return frozenset(first), has_nullable_part or isinstance(node, Concatenation)
