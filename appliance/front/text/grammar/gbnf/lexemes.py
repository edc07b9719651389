"""Chooses the lexemes of a GBNF grammar, so that the lexer loses none of its sentences.

GBNF has no lexer, but llguidance is fast only inside a lexeme, and its lexer is greedy: it ends no
lexeme while any can go on. So a lexeme that could run past the place where one has to end is split
into its own parts, until there is none. That always succeeds, since a single character runs past
nothing.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from appliance.front.text.errors import UnenforceableError
from appliance.front.text.grammar.gbnf.division import Division, classes_of
from appliance.front.text.grammar.gbnf.successors import Lexemes, Successors
from appliance.front.text.grammar.gbnf.syntax import Node
from appliance.front.text.grammar.json_schema.characters import ALL, LAST_CODE_POINT, as_regex
from appliance.front.text.grammar.json_schema.ranges import Ranges, intersection, union
from appliance.front.text.grammar.lark import ANY_TEXT
from appliance.front.text.grammar.terminal_probe import TerminalProbe

NOT_ASCII = intersection(ALL, ((0x80, LAST_CODE_POINT),))


def as_lark(rules: dict[str, Node]) -> str:
    division, probe = Division(rules), TerminalProbe()
    while "root" not in division.regular and (found := _Overruns(division, probe).find()):
        for lexeme, stops in found.items():
            division.split(lexeme, stops)
    return division.source()


class _Overruns:
    """Finds the lexemes that the greedy lexer would read past the end of another lexeme."""

    def __init__(self, division: Division, probe: TerminalProbe) -> None:
        self._division = division
        self._probe = probe
        self._successors = Successors(division)
        self._text = functools.cache(self._fixed_text)
        self._stops = functools.cache(self._stops_after)

    def find(self) -> dict[Node, Ranges]:
        """Returns each lexeme that overruns, with the characters that it may pass."""
        found: dict[Node, Ranges] = {}
        for lexeme, rivals in self._rivals().items():
            classes = classes_of(self._division.body(lexeme))
            later = ALL if classes is None else union(span for it in classes[1:] for span in it)
            ending = [rival for rival in rivals if intersection(self._stops(rival), later)]
            if ending and self._passes(lexeme, ending):
                found[lexeme] = union(span for rival in ending for span in self._stops(rival))
        return found

    def _rivals(self) -> dict[Node, set[Node]]:
        """Returns, for each lexeme, the lexemes that the lexer may be reading at the same time."""
        following, first = self._successors.following, self._successors.first
        rivals: dict[Node, set[Node]] = defaultdict(set)
        # Each pair has two sets of lexemes that the parser may allow at one place.
        seen, waiting = {(first, first)}, [(first, first)]
        while waiting:
            for lexeme, rival, may_be_equal in self._beginning_alike(*waiting.pop()):
                rivals[lexeme].add(rival)
                after = following[lexeme], following[rival]
                if may_be_equal and after not in seen:
                    seen |= {after, after[::-1]}
                    waiting += {after, after[::-1]}
        return rivals

    def _beginning_alike(self, ours: Lexemes, theirs: Lexemes) -> Iterator[tuple[Node, Node, bool]]:
        """Yields a lexeme, a rival that may match its prefix, and whether the two may be equal."""
        by_text: dict[str | None, list[Node]] = defaultdict(list)
        for rival in theirs:
            by_text[self._text(rival)].append(rival)
        for lexeme in ours:
            text, beginning = self._text(lexeme), self._successors.beginning(frozenset([lexeme]))
            for prefix in accumulate(text or ""):
                yield from ((lexeme, rival, prefix == text) for rival in by_text.get(prefix, ()))
            for rival in theirs if text is None else by_text[None]:
                if intersection(beginning, self._successors.beginning(frozenset([rival]))):
                    yield lexeme, rival, True

    def _fixed_text(self, lexeme: Node) -> str | None:
        classes = classes_of(self._division.body(lexeme))
        if classes is None or any(len(it) != 1 or it[0][0] != it[0][1] for it in classes):
            return None
        return "".join(chr(it[0][0]) for it in classes)

    def _stops_after(self, lexeme: Node) -> Ranges:
        """Returns the characters before which the lexeme may have to end."""
        stops = self._successors.beginning(self._successors.following[lexeme])
        # The lexer reads bytes, and two other characters may share their first.
        return union(stops + NOT_ASCII) if intersection(stops, NOT_ASCII) else stops

    def _passes(self, lexeme: Node, rivals: list[Node]) -> bool:
        terminal = self._division.terminal
        ends = {f"(({terminal(it)}) & /(?s:.+)/) /{as_regex(self._stops(it))}/" for it in rivals}
        question = f"({terminal(lexeme)}) & (({' | '.join(sorted(ends))}) {ANY_TEXT})"
        try:
            return not self._probe.is_empty(question, self._division.definitions([lexeme, *rivals]))
        except UnenforceableError:
            return True
