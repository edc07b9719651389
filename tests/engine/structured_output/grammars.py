"""Compiles grammars as the engine does, and feeds them tokens."""

import functools
import json

import jsonschema

from appliance.engine.structured_output.compiler import GrammarCompiler
from appliance.wire import Grammar
from tests.front.text.grammar.json_schema.walks import allowed
from tests.front.text.schemas import record


@functools.cache
def grammars(folder, vocab_size):
    return GrammarCompiler(folder, vocab_size)


def compiled(model, expected):
    grammar = Grammar(model.text.grammar(expected), model.text.end_tokens)
    return grammars(model.folder, model.text.tokenizer.vocab_size).compile(grammar).result()


def accepts(constraint, tokens):
    constraint = constraint.fork()
    for token in tokens:
        if token not in allowed(constraint):
            return False
        constraint.advance(token)
    return True


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return record(a={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {f"d{length}": {}}}


UNENFORCEABLE = {
    "pattern": record(a={"type": "string", "pattern": "(unclosed"}),
    "barred constant": record(a={"const": 1, "not": {"const": 1}}),
    "empty": record(a={"type": "integer", "minimum": 2, "maximum": 1}),
    "type": record(a={"type": "text"}),
    "guidance": record(a={"type": "string"}) | {"x-guidance": {"lenient": True}},
    "remote": record(a={"$ref": "urn:elsewhere"}),
    "dangling": record(a={"$ref": "#/$defs/absent"}),
    "circle": record(a={"$ref": "#/properties/a"}),
    "parts": chain(6000, lambda inner: {"type": "array", "items": inner}),
    "properties": record(**{f"p{i}": {} for i in range(1001)}),
}


def forced_after(constraint, tokens):
    """Returns the tokens that the constraint forces after `tokens`."""
    constraint, forced = constraint.fork(), []
    for token in tokens:
        assert token in allowed(constraint)
        constraint.advance(token)
    while len(options := allowed(constraint)) == 1:
        forced.append(int(options[0]))
        constraint.advance(forced[-1])
    return forced


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
