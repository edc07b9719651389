"""Random replies under the front's grammars are valid when the engine compiles them."""

import json
import random

import pytest

from appliance.engine.step import ConstraintError
from appliance.engine.structured_output.compiler import GrammarCompiler
from appliance.front.text.chat import Expectation, OutputShape, Tool
from appliance.front.text.errors import InputError, SchemaError
from appliance.wire import Grammar
from tests.engine.structured_output.grammars import (
    UNENFORCEABLE,
    accepts,
    chain,
    compiled,
    validate,
)
from tests.front.text.grammar.json_schema.walks import allowed
from tests.front.text.models import EFFORT, OWN, TEMPLATES, sample
from tests.front.text.parsing.calls import ARGUMENTS, NOTE, PING, TOOLS, written
from tests.front.text.schemas import SCHEMAS, record


def walk(model, constraint, chooser, script=()):
    """Picks random allowed tokens, favouring markup so that free text comes to an end.

    Returns None if it does not end.
    """
    constraint, tokens = constraint.fork(), []
    nudges = ['"', "]", "}", "\n</parameter>", '<|"|>', "</think>", "<channel|>", "</s>", "null"]
    nudges += ["<think>", "<|channel>thought", model.text.formats[0].opener]
    planned = list(script)
    while not constraint.is_complete():
        if len(tokens) > 1500:
            return None
        options = allowed(constraint)
        if not planned and chooser.random() < 0.5:
            planned = chooser.choice([model.encode, model.spell])(chooser.choice(nudges))
        if planned and planned[0] in options:
            tokens.append(planned.pop(0))
        else:
            planned = []
            tokens.append(int(chooser.choice(options)))
        constraint.advance(tokens[-1])
    return tokens


@pytest.mark.parametrize("name", SCHEMAS)
def test_constrained_answers_validate(name):
    model, chooser = sample("hermes", "metaspace"), random.Random(name)
    expected = Expectation(shape=OutputShape(SCHEMAS[name]))
    constraint = compiled(model, expected)
    walks = [tokens for _ in range(8) if (tokens := walk(model, constraint, chooser))]
    assert walks
    for tokens in walks:
        validate(model.decode(tokens, expected)[0]["text"], SCHEMAS[name])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "spelt"])
@pytest.mark.parametrize("template", sorted(OWN.keys() - {"plain"}))
def test_required_calls_validate_in_every_format(template, kind):
    rounds = 2 * EFFORT
    model, chooser = sample(template, kind), random.Random(template)
    finished = 0
    for name, schema in SCHEMAS.items():
        expected = Expectation(tools=(Tool(name, None, schema, strict=True),), must_call=True)
        constraint = compiled(model, expected)
        for tokens in filter(None, (walk(model, constraint, chooser) for _ in range(rounds))):
            reply, reason = model.decode(tokens, expected)
            assert (reason, reply["text"]) == ("tool_calls", ""), model.text.tokenizer.decode(
                tokens
            )
            for called, arguments in reply["calls"]:
                assert called == name
                validate(arguments, schema)
            finished += 1
    assert finished > len(SCHEMAS) * rounds * 0.7


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "spelt"])
@pytest.mark.parametrize("template", sorted(OWN.keys() - {"plain"}))
def test_the_grammar_and_the_parser_agree_on_where_a_reply_is(template, kind):
    """With reasoning, free text or a schema beside the tools, whatever is a call is a valid one."""
    rounds = 8 * EFFORT
    model, chooser = sample(template, kind), random.Random(template)
    tool = Tool("count", None, record(n={"type": "integer", "minimum": 1, "maximum": 9}), True)
    answer = record(name={"enum": ["count", "other"]}, note={"type": "string"})
    seen = set()
    for reasoning in ["none", "optional", "open"] if model.text.formats[1] else ["none"]:
        for shape in (None, OutputShape(answer)):
            expected = Expectation(reasoning, (tool,), shape=shape)
            constraint = compiled(model, expected)
            scripts = [(), model.encode(model.text.formats[0].opener), model.encode('{"name": "o')]
            for script in scripts * (rounds // 2):
                if not (tokens := walk(model, constraint, chooser, script)):
                    continue
                reply, reason = model.decode(tokens, expected)
                seen.add(reason)
                for name, arguments in reply["calls"]:
                    assert name == tool.name
                    validate(arguments, tool.parameters)
                if shape and not reply["calls"]:
                    validate(reply["text"], answer)
    assert seen == {"stop", "tool_calls"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "spelt", "metaspace"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_grammar_allows_what_the_template_writes(template, kind):
    model = sample(template, kind)
    calls = [(NOTE.name, ARGUMENTS), (PING.name, {})]
    tokens = written(model, *calls[: 1 if TEMPLATES[template] == "llama3" else 2])
    for must_call in (False, True):
        constraint = compiled(model, Expectation(tools=TOOLS, must_call=must_call))
        assert accepts(constraint, [*tokens, model.text.end_tokens[0]])


def test_reasoning_is_free_and_the_grammar_starts_after_it():
    model = sample("qwen_xml")
    constraint = compiled(model, Expectation("open", shape=OutputShape(choices=("yes", "no"))))
    assert accepts(constraint, model.encode('Any { "text"\n</think>\n\nyes'))
    assert not accepts(constraint, model.encode("Any</think>maybe"))
    assert not accepts(constraint, model.encode("Any</s>"))


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (OutputShape(regex=r"\d{2}/[a-c]+"), "12/ab", "12/d"),
        (OutputShape(regex="^a\nb$"), "a\nb", "ab"),
        (OutputShape(regex="a/ | /b"), "a/ ", "b"),
        (OutputShape(choices=('a"\\\x7f', "<s>", "")), 'a"\\\x7f', "a"),
        (OutputShape({"type": "object"}), '{"a": [1,2]}', '{"a":  1}'),
    ],
)
def test_regexes_choices_and_whitespace(shape, good, bad):
    model = sample()
    constraint = compiled(model, Expectation(shape=shape))
    assert accepts(constraint, model.encode(good + "</s>"))
    assert not accepts(constraint, model.encode(bad + "</s>"))


@pytest.mark.parametrize(
    ("name", "value", "real"),
    [
        ("date", "2024-02-29", True),
        ("date", "2023-02-29", False),
        ("date", "1900-02-29", False),
        ("date", "0000-01-01", False),
        ("date-time", "2000-02-29T23:59:59.5+01:00", True),
        ("date-time", "2023-02-29T10:00:00Z", False),
        ("time", "10:00:59Z", True),
        ("time", "10:00:60Z", False),
    ],
)
@pytest.mark.parametrize("template", ["hermes", "gemma4"])
def test_dates_are_real(template, name, value, real):
    model = sample(template)
    tool = Tool("f", None, record(at={"type": "string", "format": name}), strict=True)
    constraint = compiled(model, Expectation(tools=(tool,), must_call=True))
    assert accepts(constraint, written(model, ("f", {"at": value}))) == real


def test_no_marker_and_no_padding_is_allowed_as_text():
    model = sample()
    tokenizer = model.text.tokenizer
    constraint = compiled(model, Expectation(shape=OutputShape(regex="(?s).+")))
    assert len(constraint.mask()) == -(-tokenizer.vocab_size // 32)
    assert not set(allowed(constraint)) & set(tokenizer.markers.values())
    assert all(tokenizer.token_bytes[token] for token in allowed(constraint))


def test_a_tokenizer_may_be_larger_than_the_model():
    model = sample()
    size = model.text.tokenizer.markers["<|im_end|>"] + 1
    constraint = (
        GrammarCompiler(model.folder, size).compile(Grammar("start: /.*/", (size - 1,))).result()
    )
    assert (len(constraint.mask()), max(allowed(constraint))) == (-(-size // 32), size - 1)


def test_a_tokenizer_that_llguidance_cannot_read_rejects_grammars(tmp_path):
    fields = json.loads((sample().folder / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields | {"decoder": None}))
    with pytest.raises(ConstraintError, match="this tokenizer"):
        GrammarCompiler(tmp_path, 1000).compile(Grammar('start: "a"')).result()


def test_forks_are_independent_and_an_end_token_completes():
    model = sample()
    constraint = compiled(model, Expectation(shape=OutputShape(regex="[ab]+")))
    fork = constraint.fork()
    for token in model.encode("a</s>"):
        assert not fork.is_complete()
        fork.advance(token)
    assert fork.is_complete()
    assert set(allowed(fork)) == set(model.text.end_tokens)
    assert not set(allowed(constraint)) & set(model.text.end_tokens)
    with pytest.raises(ConstraintError):
        constraint.advance(model.encode("c")[0])


@pytest.mark.parametrize("name", UNENFORCEABLE)
@pytest.mark.parametrize("template", ["hermes", "qwen_xml", "gemma4", None])
def test_a_schema_that_cannot_be_enforced_is_refused(template, name):
    schema = UNENFORCEABLE[name]
    expected = Expectation(tools=(Tool("f", None, schema, strict=True),), must_call=True)
    with pytest.raises((ConstraintError, InputError, SchemaError)):
        compiled(sample(template), expected if template else Expectation(shape=OutputShape(schema)))


@pytest.mark.slow
def test_the_deepest_schema_allowed_does_not_overflow_the_compilers_stack():
    schema = chain(4900, lambda inner: {"items": inner})
    constraint = compiled(sample(), Expectation(shape=OutputShape(schema)))
    assert accepts(constraint, sample().encode('{"a": [[1]]}'))


def test_a_long_forced_text_is_not_read_ahead():
    schema = {"type": "array", "items": {"const": "a"}, "minItems": 10**9}
    constraint = compiled(sample(), Expectation(shape=OutputShape(schema)))
    assert accepts(constraint, sample().encode('["a","a"'))


def test_an_added_token_that_is_ordinary_text_is_allowed():
    model = sample()
    (table,) = model.encode("<table>")
    assert table in allowed(compiled(model, Expectation(shape=OutputShape(regex="<table>.*"))))


@pytest.mark.parametrize("kind", ["bytes", "spelt"])
def test_a_call_in_a_thought_is_a_free_draft_and_the_thought_has_to_close(kind):
    model = sample("hermes", kind)
    constraint = compiled(model, Expectation("open", (PING,), must_call=True))
    call = f'<tool_call>\n{{"name": "{PING.name}", "arguments": {{}}}}\n</tool_call>'
    assert accepts(constraint, model.encode(f"<tool_call>?</tool_call> No.</think>{call}</s>"))
    assert not accepts(constraint, model.encode(f"{call}</s>"))


def test_free_text_holds_no_call_that_lacks_its_opener(monkeypatch):
    model = sample("qwen_xml")
    monkeypatch.setattr(model.text.formats[0], "other_openers", ("<function=",))
    constraint = compiled(model, Expectation(tools=(Tool("f", None, record(), strict=True),)))
    assert accepts(constraint, model.encode("A <function> is</s>"))
    assert accepts(constraint, model.encode("So\n") + written(model, ("f", {})))
    assert not accepts(constraint, model.encode("So <function="))
