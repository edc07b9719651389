"""The reasoning's closing marker is forced at its token budget, and only there."""

import pytest

from appliance.engine.step import ConstraintError
from appliance.front.text.chat import Expectation, OutputShape
from appliance.wire import Grammar, ThoughtBudget
from tests.engine.structured_output.grammars import accepts, forced_after, grammars
from tests.front.text.grammar.json_schema.walks import allowed
from tests.front.text.models import sample

KINDS = ["bytes", "spelt"]


def bounded(model, budget, *, opener="<think>", source=""):
    thought = ThoughtBudget(budget, tuple(model.encode(opener)), tuple(model.encode("</think>")))
    grammar = Grammar(source, model.text.end_tokens, thought)
    return grammars(model.folder, model.text.tokenizer.vocab_size).compile(grammar).result().fork()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize("opener", ["<think>", ""])
def test_the_closer_is_forced_at_the_bound(kind, budget, opener):
    model = sample(kind=kind)
    constraint = bounded(model, budget, opener=opener)
    for start in (model.encode(opener), model.spell(opener and f"\n {opener}")):
        thought = start + model.spell("x" * budget)
        assert forced_after(constraint, thought) == model.encode("</think>")
        assert not budget or not forced_after(constraint, thought[:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_forced_outside_the_first_thought(kind):
    model = sample(kind=kind)
    constraint, long = bounded(model, 12), model.spell("x" * 20)
    for start in ("<think>a</think>", "<think></think><think>", "So <think>", "<thin "):
        for tokens in (model.encode(start), model.spell(start)):
            assert not forced_after(constraint, tokens + long)
    assert len(allowed(constraint)) == model.text.tokenizer.vocab_size
    assert not constraint.is_complete()


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_goes_on_after_a_forced_closer(kind):
    model = sample(kind=kind)
    source = model.text.grammar(Expectation("open", shape=OutputShape(choices=("yes", "no"))))
    constraint, closer = bounded(model, 2, opener="", source=source), model.encode("</think>")
    assert forced_after(constraint, model.spell("ab")) == closer
    assert forced_after(constraint, model.spell("aé")) == closer  # the bound is inside the letter
    assert accepts(constraint, model.spell("ab") + closer + model.encode("no</s>"))
    assert not accepts(constraint, model.spell("ab") + closer + model.encode("maybe"))


def test_a_closer_outside_the_vocabulary_is_refused():
    model = sample()
    size = model.text.tokenizer.vocab_size
    with pytest.raises(ConstraintError, match="vocabulary"):
        grammars(model.folder, size).compile(
            Grammar("", (), ThoughtBudget(1, (), (size,)))
        ).result()
