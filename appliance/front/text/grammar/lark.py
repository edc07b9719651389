"""Writes grammars in llguidance's dialect of Lark.

Its lexer is greedy and never backs up, so text that runs up to a marker has to be one lazy lexeme
together with that marker. A marker that is a token is matched by its id.
"""

import json
from collections.abc import Mapping, Sequence

from llguidance import regex_to_lark

from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.terminal_probe import TerminalProbe
from appliance.front.text.tokenizer.markers import any_of

ANY_TEXT = "/(?s:.*)/"
# Looking ahead for forced text has no limit of its own, and a schema can force megabytes.
OPTIONS = '%llguidance {"no_forcing": true}'
MAX_CHARACTERS = 1 << 22
MAX_COUNT = 2**31 - 1


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise SchemaError("a regular expression ends in a backslash")
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def repeated(body: str, least: int, most: int | None) -> str:
    if least > MAX_COUNT:
        raise SchemaError(f"it demands more than {MAX_COUNT} items")
    return (
        "" if most == 0 else f"({body}){{{least},{'' if not most or most > MAX_COUNT else most}}}"
    )


class Lark:
    """Builds one grammar. Each method returns an expression to use in later rules."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self.probe = TerminalProbe()
        self.left_out: set[str] = set()  # The latest schema's rules do not enforce these keywords.
        self._markers = markers
        self._marker_pattern = any_of(markers)
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._declared = 0
        self._characters = 0

    def source(self, start: str) -> str:
        return "\n".join([OPTIONS, f"start: {start}", *self._lines, ""])

    def declare(self, prefix: str = "r") -> str:
        self._declared += 1
        return f"{prefix}{self._declared}"

    def define(self, name: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise SchemaError(f"its grammar is longer than {MAX_CHARACTERS} characters")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", "", body)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def lazy(self, terminals: str) -> str:
        """Returns a lexeme that ends at its first match, and then takes priority over others."""
        return self._named("r", "[lazy]", self.terminal(terminals))

    def either(self, options: Sequence[str]) -> str:
        if not options:
            raise SchemaError("no value can match it")
        return self.rule(" | ".join(options))

    def literal(self, text: str, *, or_spelt: bool = False) -> str:
        """Matches fixed text, in which a marker that is a special token is matched by its id."""
        parts, start = [], 0
        for marker in self._marker_pattern.finditer(text):
            token = f"<[{self._markers[marker[0]]}]>"
            token = self.either([token, quoted(marker[0])]) if or_spelt else token
            parts += [quoted(text[start : marker.start()]), token]
            start = marker.end()
        return " ".join(part for part in [*parts, quoted(text[start:])] if part != '""')

    def markup(self, text: str) -> str:
        """Matches fixed text, in which a marker may be either its special token or plain text."""
        return self.literal(text, or_spelt=True)

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches `text` followed by `marker`, which may be a special token or plain text."""
        options = [self.lazy(f"{text} {quoted(marker)}")]
        if self._marker_pattern.match(marker):
            options.append(f"{text} {self.literal(marker)}")
        return self.either(options)

    def without(self, text: str, marker: str) -> str:
        return self.terminal(f"{text} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")

    def _named(self, prefix: str, options: str, body: str) -> str:
        key = (prefix, options, body)
        if key not in self._names:
            self._names[key] = self.declare(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]
