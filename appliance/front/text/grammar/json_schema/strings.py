"""Writes the string keywords of an alternative as one terminal, and answers questions about it."""

import functools

from appliance.front.text.errors import UnenforceableError
from appliance.front.text.grammar.json_schema.alternatives import Alternative
from appliance.front.text.grammar.json_schema.characters import USUALLY_ESCAPED, json_text
from appliance.front.text.grammar.json_schema.patterns import NOTHING, Pattern, any_text
from appliance.front.text.grammar.json_schema.ranges import Ranges
from appliance.front.text.grammar.lark import MAX_COUNT, quoted
from appliance.front.text.grammar.terminal_probe import TerminalProbe


class StringTerminals:
    def __init__(self, probe: TerminalProbe) -> None:
        self._probe = probe
        self.pattern = functools.cache(self._pattern)
        self._containing = functools.cache(self._pattern_terminal)

    def terminal(
        self, string: Alternative, *, in_json: bool, escapable: Ranges = USUALLY_ESCAPED
    ) -> str:
        """Matches the text between the quotes, as it is or as JSON spells it.

        In a string that only has a length, the `escapable` characters may be written as \\uXXXX.
        """
        if string.constants is not None:
            return f"({_listed(string.constants, in_json)})"
        parts = [
            f"{'' if holds else '~'}({self._containing(pattern, in_json)})"
            for pattern, holds in string.patterns
        ]
        if string.excluded:
            parts.append(f"~({_listed(string.excluded, in_json)})")
        most = None if string.most is None or string.most > MAX_COUNT else string.most
        if string.least or most is not None or not any(holds for _, holds in string.patterns):
            # A complement would let through any spelling that its operand does not know.
            escapable = USUALLY_ESCAPED if parts else escapable
            parts.insert(
                0, any_text(in_json=in_json, least=string.least, most=most, escapable=escapable)
            )
        return parts[0] if len(parts) == 1 else f"({' & '.join(parts)})"

    def is_empty(self, string: Alternative) -> bool:
        """Says whether no string matches. Raises UnenforceableError if that is too hard to tell."""
        if string.constants is not None:
            return not string.constants
        if string.least > min(MAX_COUNT, MAX_COUNT if string.most is None else string.most):
            return True
        if not (string.patterns or (string.excluded and string.most is not None)):
            return False
        return self._probe.is_empty(self.terminal(string, in_json=False))

    def is_exact(self, source: str) -> bool:
        """Says whether the pattern's terminal matches just what the pattern does."""
        pattern = self.pattern(source)
        return pattern is not None and pattern.is_exact

    def admits(self, string: Alternative, text: str) -> bool:
        if string.constants is not None:
            return text in string.constants
        if not string.least <= len(text) <= (len(text) if string.most is None else string.most):
            return False
        return text not in string.excluded and all(
            self.finds(pattern, text) == holds for pattern, holds in string.patterns
        )

    def finds(self, pattern: str, text: str) -> bool:
        return self._probe.matches(self._containing(pattern, False), text)

    def _pattern(self, source: str) -> Pattern | None:
        """Returns None for a pattern of which no part can go into a grammar."""
        try:
            pattern = Pattern(source)
            self._probe.is_empty(pattern.terminal(in_json=False))
        except UnenforceableError:
            return None
        return pattern

    def _pattern_terminal(self, source: str, in_json: bool) -> str:
        pattern = self.pattern(source)
        return pattern.terminal(in_json=in_json) if pattern else any_text(in_json=in_json)


def _listed(texts: tuple[str, ...], in_json: bool) -> str:
    return " | ".join(map(json_text if in_json else quoted, texts)) or NOTHING
