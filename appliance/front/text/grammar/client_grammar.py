"""Rewrites a client's GBNF or Lark grammar as a Lark grammar that can only describe text.

The grammar is tokenized and written out again, so only known syntax reaches llguidance. That
excludes options, special tokens, rule attributes, and a brace that would end the nested grammar.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from llguidance import LLMatcher

from appliance.errors import cause_of
from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.gbnf.lexemes import as_lark
from appliance.front.text.grammar.gbnf.syntax import parse

MAX_GRAMMAR_CHARACTERS = 1 << 16
_SHARED = r"""
    (?P<string>"(?:\\.|[^"\\\n])*"FLAG) | (?P<count>\{\s*\d*\s*,?\s*\d*\s*\})
    | (?P<skip>[ \t\r\ufeff]+ | \#[^\n]* | //[^\n]*) | (?P<line>\n)
"""
GBNF_TOKEN = re.compile(
    _SHARED.replace("FLAG", "")
    + r"| (?P<name>[\w-]+) | (?P<set>\[(?:\\.|[^\]\\\n])*\]) | (?P<sign>::=|[()|*+?.])",
    re.VERBOSE,
)
LARK_TOKEN = re.compile(
    _SHARED.replace("FLAG", "i?")
    + r"""| (?P<regex>/(?:\\.|[^/\\\n])+/[imslux]*) | (?P<import>%import[\w \t.,()]+)
    | (?P<name>(?:(?<![^\n \t])[?!])?[A-Za-z_](?:\w|-(?!>))*)
    | (?P<sign>%ignore|->|\.\.|:(?!:)|[()\[\]|*+?.]|~(?=\s*\d)|\d+)""",
    re.VERBOSE,
)


def embedded(grammar: str) -> str:
    """Returns the body of a rule that matches what `grammar` does."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(f"it is longer than {MAX_GRAMMAR_CHARACTERS} characters")
    is_gbnf = re.search(r"(?m)^[ \t\ufeff]*[\w-]+\s*::=", grammar)
    source = _from_gbnf(grammar) if is_gbnf else _from_lark(grammar)
    if error := LLMatcher.validate_grammar(source):
        raise SchemaError(cause_of(error))
    return f"%lark {{\n{source}\n}}"


def _tokens(grammar: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(grammar):
        token = pattern.match(grammar, position)
        if token is None:
            line = grammar.count("\n", 0, position) + 1
            raise SchemaError(
                f"{grammar[position : position + 20]!r} on line {line} is not accepted: a grammar "
                "is plain GBNF or Lark, with no options, special tokens or embedded schemas"
            )
        position = token.end()
        if token.lastgroup != "skip":
            yield token.lastgroup or "", token[0]


def _from_lark(grammar: str) -> str:
    tokens = [text for _, text in _tokens(grammar, LARK_TOKEN)]
    if ("]", ":") in pairwise(tokens):
        raise SchemaError("a rule may have no attributes in brackets")
    if not any(re.fullmatch("[?!]?start", token) for token in tokens):
        raise SchemaError("it has neither GBNF's `root ::=` nor Lark's `start:`")
    return " ".join(tokens)


def _from_gbnf(grammar: str) -> str:
    return as_lark(parse([token for token in _tokens(grammar, GBNF_TOKEN) if token[0] != "line"]))
