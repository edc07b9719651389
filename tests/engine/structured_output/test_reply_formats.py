"""The grammars of Harmony, Muse and the rarer call formats agree with their parsers."""

import random

import pytest

from appliance.front.text.chat import Expectation, OutputShape, Tool, ToolCall
from appliance.wire import Grammar
from tests.engine.structured_output.grammars import (
    accepts,
    compiled,
    forced_after,
    grammars,
    validate,
)
from tests.front.text.grammar.json_schema.walks import allowed
from tests.front.text.models import EFFORT, sample
from tests.front.text.parsing import messages as written
from tests.front.text.parsing.calls import ARGUMENTS, NOTE, TOOLS, calls_of
from tests.front.text.schemas import record

COUNT = record(n={"type": "integer", "minimum": 1, "maximum": 9}, text={"type": "string"})
# The last two begin as Muse's own recipients do.
COUNTING = tuple(Tool(name, None, COUNT, strict=True) for name in ("save", "seen", "user"))
ANSWER = record(note={"type": "string"})
KINDS = ["bytes", "spelt"]


def walk(model, constraint, chooser):
    """Picks random allowed tokens, favouring markup. Returns None if the reply does not end."""
    form, constraint, tokens, planned = model.text.formats[0], constraint.fork(), [], []
    nudges = ['"', "}", "</s>", "</atem:parameter>", *form.markers]
    nudges += [getattr(form, "boundary", form.opener), written.FINAL, written.TO_SAVE]
    while not constraint.is_complete() and len(tokens) < 600:
        options = allowed(constraint)
        if not planned and chooser.random() < 0.7:
            planned = chooser.choice([model.encode, model.spell])(chooser.choice(nudges))
        if not (planned and planned[0] in options):
            planned = [int(chooser.choice(options))]
        tokens.append(planned.pop(0))
        constraint.advance(tokens[-1])
    return tokens if constraint.is_complete() else None


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["harmony", "muse", "nemotron", "phi4", "deepseek", "granite"])
def test_whatever_the_grammar_allows_is_a_valid_reply(template, kind):
    model, chooser, seen = sample(template, kind), random.Random(template), set()
    starts = [("none", "plain")]
    if template in written.REPLIES:
        starts = [("optional", "header"), ("open", "body"), ("none", "body")]
    for reasoning, place in starts:
        for asked in ({}, {"must_call": True}, {"shape": OutputShape(ANSWER)}):
            expected = Expectation(reasoning, COUNTING, place=place, **asked)
            constraint = compiled(model, expected)
            walks = (walk(model, constraint, chooser) for _ in range(5 * EFFORT))
            for tokens in filter(None, walks):
                reply, reason = model.decode(tokens, expected)
                seen.add(reason)
                assert reply["calls"] or not expected.must_call
                for name, arguments in reply["calls"]:
                    assert name in ("save", "seen", "user")
                    validate(arguments, COUNT)
                if expected.shape and not reply["calls"]:
                    validate(reply["text"], ANSWER)
    assert seen == {"stop", "tool_calls"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["nemotron", "phi4", "deepseek"])
def test_the_grammar_allows_the_calls_of_the_history(template, kind):
    model, expected = sample(template, kind), Expectation(tools=TOOLS, must_call=True)
    text = model.text.formats[0].write([ToolCall("a", NOTE.name, ARGUMENTS)] * 2, str)
    assert accepts(compiled(model, expected), model.encode(text))
    reply, reason = model.decode(model.encode(text), expected)
    assert (calls_of(reply), reply["text"], reason) == (
        [(NOTE.name, ARGUMENTS)] * 2,
        "",
        "tool_calls",
    )


@pytest.mark.parametrize("opener", ["<tool_call>", "<function_call>"])
def test_a_synonym_of_the_opener_begins_a_strict_call(opener):
    model, expected = sample("granite"), Expectation(tools=COUNTING)
    text = opener + '[{"name": "save", "arguments": {"n": 3, "text": ""}}]'
    assert accepts(compiled(model, expected), model.spell(text))
    assert not accepts(compiled(model, expected), model.spell(text.replace("3", "0")))
    assert model.decode(model.spell(text), expected)[1] == "tool_calls"


def test_an_answer_with_the_keys_of_a_call_in_another_order_stays_an_answer():
    model, text = sample("llama3"), '{"parameters": {}, "name": "save"}'
    expected = Expectation(tools=COUNTING, shape=OutputShape({"type": "object"}))
    reply, reason = model.decode(model.encode(text), expected)
    assert (reply["text"], reason) == (text, "stop")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", written.REPLIES)
def test_a_preamble_may_stand_before_a_strict_call_but_not_a_required_one(template, kind):
    model, tools = sample(template, kind), (Tool("save", None, record(n={"const": 3}), True),)
    tokens = model.encode(written.REPLIES[template] + "</s>")
    for must_call in (False, True):
        constraint = compiled(model, Expectation("optional", tools, must_call, place="header"))
        assert accepts(constraint, tokens) != must_call
        assert not accepts(constraint, model.encode(written.REPLIES[template].replace("3", "4")))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", written.REPLIES)
def test_a_spent_budget_closes_the_thought_and_bars_another(template, kind):
    model = sample(template, kind)
    form, markers = model.text.formats
    expected = Expectation("optional", place="header", bounded=True)
    thought = model.text.thought_budget(expected, 2)
    grammar = Grammar(model.text.grammar(expected), model.text.end_tokens, thought)
    constraint = grammars(model.folder, model.text.tokenizer.vocab_size).compile(grammar).result()
    spent, closer = model.encode(markers.opener) + model.spell("ab"), model.encode(markers.closer)
    assert forced_after(constraint, spent)[: len(closer)] == closer
    spent += closer + model.encode(form.opener)
    assert accepts(constraint, spent + model.encode(form.answer_headers[0] + "Yes.</s>"))
    assert not accepts(constraint, spent + model.encode(markers.opener))
