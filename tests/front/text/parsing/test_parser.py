"""Reasoning and tool calls in every format: round trips, every cut, and fuzzing."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from appliance.front.text.chat import Expectation, OutputShape, Tool
from appliance.front.text.parsing.parser import ReplyParser
from tests.front.text.models import EFFORT, OWN, TEMPLATES, examples, fold, sample
from tests.front.text.parsing.calls import ARGUMENTS, NOTE, PING, TOOLS, calls_of, written

LOOSE = tuple(replace(tool, strict=False) for tool in TOOLS)  # with no grammar, slips are read


def parse(model, cuts, expected):
    parser = ReplyParser(expected, *model.text.formats)
    pieces = [piece for cut in cuts for piece in parser.push(cut)] + parser.finish()
    return fold(pieces), parser.in_call


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_format_is_found_from_the_template(template):
    dialect = sample(template).text.prompt_builder.dialect
    assert (dialect.tools.name if dialect.native_tools else "builtin") == TEMPLATES[template]


@pytest.mark.parametrize("kind", ["bytes", "spelt", "metaspace"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_rendered_calls_parse_back(template, kind):
    model = sample(template, kind)
    calls = [(NOTE.name, ARGUMENTS), (PING.name, {})]
    calls = calls[:1] if TEMPLATES[template] == "llama3" else calls
    reply, reason = model.decode(written(model, *calls), Expectation(tools=TOOLS))
    assert (calls_of(reply), reply["text"], reason) == (calls, "", "tool_calls")


texts = st.lists(
    st.text(max_size=4) | st.sampled_from([*'\n"\\{}[],: <', "12", "true"]), max_size=6
)
texts = texts.map("".join).filter(lambda text: "▁" not in text)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@pytest.mark.slow
@pytest.mark.parametrize("template", OWN)
@examples(30)
@given(texts, values, st.floats(allow_nan=False, allow_infinity=False))
def test_any_arguments_parse_back_with_their_whitespace_and_types(template, body, value, weight):
    model = sample(template)
    call = (NOTE.name, {"body": body, "extra": {"a": value}, "owner": body, "weight": weight})
    for tools in (TOOLS, LOOSE):
        reply, _ = model.decode(written(model, call), Expectation(tools=tools))
        assert calls_of(reply) == [call]


@pytest.mark.parametrize("template", OWN)
def test_arguments_stream_before_the_call_ends(template):
    model = sample(template)
    text = model.text.tokenizer.decode(written(model, (NOTE.name, {"body": "early late"})))
    parser = ReplyParser(Expectation(tools=TOOLS), *model.text.formats)
    ((name, arguments),) = fold(parser.push(text.partition(" late")[0]))["calls"]
    assert (name, arguments) == (NOTE.name, '{"body": "early')


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("template", OWN)
def test_a_call_cut_anywhere_says_length_and_leaks_no_markup(template, must_call):
    model = sample(template)
    tokens = written(model, (NOTE.name, {"body": "x", "count": 1}))
    expected = Expectation(tools=TOOLS, must_call=must_call)
    whole = model.decode(tokens, expected)[0]["calls"][0][1]
    for length in range(1, len(tokens)):
        reply, reason = model.decode(tokens[:length], expected, cut=True)
        undecided = template == "llama3" and not must_call  # it may yet be a JSON answer
        assert reason == "length"
        assert not reply["text"] or (undecided and f'"{NOTE.name}",' not in reply["text"])
        assert all(whole.startswith(arguments) for _, arguments in reply["calls"])


FRAGMENTS = [
    *["<think>", "</think>", "<|channel>thought", "<channel|>", "<tool_call>", "</tool_call>"],
    *["<|tool_call>", "<tool_call|>", '<|"|>', "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "call:"],
    *["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "`", "\n```\n", "or ", "(", ")"],
    *["<function=", "</function>", "<parameter=", "</parameter>", "take-note", "body", "owner"],
    *[
        '"name"',
        '"arguments"',
        '"parameters"',
        '"take-note"',
        "null",
        "12",
        "é",
        *'{}[]<>":,;\\ \n',
    ],
]


def mutated(text, chooser):
    for _ in range(chooser.randrange(5)):
        start = chooser.randrange(len(text) + 1)
        end = start + chooser.choice([0, 0, 1, 5, 30, 1000])
        text = (
            text[:start] + "".join(chooser.choices(FRAGMENTS, k=chooser.randrange(4))) + text[end:]
        )
    return text


@pytest.mark.slow
@pytest.mark.parametrize("template", OWN)
def test_fuzzed_replies_parse_alike_however_they_are_cut(template):
    rounds = 400 * EFFORT
    model, chooser = sample(template), random.Random(template)
    reasoning = model.text.formats[1]
    call = model.text.tokenizer.decode(written(model, (NOTE.name, ARGUMENTS)))
    seeds = [call, call + call, f"Sure.\n\n{call}\nDone.", f"```\n{call}\n```\nSo {call}"]
    if reasoning:
        thought = f"{reasoning.opener}\nHm.\n"
        seeds += [
            f"{thought}{reasoning.closer}\n\nYes.\n{call}",
            f"{thought}{call}{reasoning.closer}",
            f"Hm.\n{reasoning.closer}\nYes.\n{thought}{reasoning.closer}\n\n{call}",
        ]
    for _ in range(rounds):
        text = mutated(chooser.choice(seeds), chooser)
        expected = Expectation(
            reasoning=chooser.choice(["none", "optional", "open"]) if reasoning else "none",
            tools=chooser.choice([TOOLS, LOOSE, LOOSE, ()]),
            one_call=chooser.random() < 0.2,
            is_chat=chooser.random() < 0.5,
        )
        places = sorted(chooser.choices(range(len(text) + 1), k=8))
        cuts = [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
        whole, unfinished = parse(model, [text], expected)
        assert parse(model, text, expected) == parse(model, cuts, expected) == (whole, unfinished)
        if not (whole["calls"] or unfinished or expected.reasoning != "none" or expected.is_chat):
            assert whole["text"] == text
        if not unfinished:
            assert all(isinstance(arguments, dict) for _, arguments in calls_of(whole)), text


CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
PINGED = [["ping", "{}"]]


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        ("optional", "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("optional", " No <think>tag</think>", ("", " No <think>tag</think>", [])),
        ("optional", "<thi", ("", "<thi", [])),
        ("open", "Hm.</think>Yes.\n", ("Hm.", "Yes.\n", [])),
        ("open", "Hm.\n</thi", ("Hm.\n</thi", "", [])),
        ("open", f"Hm.\n{CALL}", (f"Hm.\n{CALL}", "", [])),  # no grammar has checked it
        ("open", "I use <tool_call> tags.</think>No.", ("I use <tool_call> tags.", "No.", [])),
        ("none", f"First.\n{CALL}\n{CALL}", ("", "First.", PINGED * 2)),
        ("none", '<tool_call>{"arguments": {"a": 1}, "name": "f"}', ("", "", [["f", '{"a": 1}']])),
        (
            "none",
            '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}',
            ("", "", [["f", '{"a":1}']]),
        ),
        ("none", '<tool_call>{"name": "ping"}</tool_call>', ("", "", PINGED)),
        (
            "none",
            '<tool_call>{"name": "f", "arguments": {"a":  "</tool_call>"}}</tool_call>',
            ("", "", [["f", '{"a":  "</tool_call>"}']]),
        ),
    ],
)
def test_what_models_write(reasoning, text, expected):
    reply, unfinished = parse(sample("hermes"), text, Expectation(reasoning, TOOLS))
    assert (tuple(reply.values()), unfinished) == (expected, False)


@pytest.mark.parametrize(
    "text", ['{"name": "Bob", "parameters": {}}', '{"name": "ping", "age": 3}', ' {"a": 1}', "{"]
)
def test_llama_may_answer_in_json(text):
    reply, _ = parse(sample("llama3"), text, Expectation(tools=TOOLS))
    assert (reply["text"], reply["calls"]) == (text, [])


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        ("string", "12", "12"),
        ("string", "null", "null"),
        ("integer", " 12 ", 12),
        ("integer", "twelve", "twelve"),
        ("boolean", "True", True),
        (["string", "null"], "None", None),
        (["string", "integer"], "12", 12),
        (["string", "integer"], "1.5", "1.5"),
    ],
)
def test_qwens_values_are_typed_by_the_schema(types, text, value):
    tool = Tool("f", None, {"properties": {"a": {"type": types}}})
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function>"
    reply, _ = parse(sample("qwen_xml"), call, Expectation(tools=(tool,)))
    assert calls_of(reply) == [("f", {"a": value})]


def test_qwens_undeclared_values_are_typed_by_additional_properties():
    tool = Tool("f", None, {"properties": {"a": {}}, "additionalProperties": {"type": "string"}})
    call = "<tool_call><function=f><parameter=b>\n6\n</parameter></function>"
    reply, _ = parse(sample("qwen_xml"), call, Expectation(tools=(tool,)))
    assert calls_of(reply) == [("f", {"b": "6"})]


def test_an_opener_inside_a_constrained_answer_is_text():
    text = '{"a": "<tool_call><function=ping></function>"}'
    reply, _ = parse(sample("qwen_xml"), text, Expectation(tools=TOOLS, shape=OutputShape({})))
    assert (reply["text"], reply["calls"]) == (text, [])


def test_one_call_ends_the_reply():
    model = sample("hermes")
    tokens = model.encode(f"{CALL}\n{CALL} And more.")
    reply, reason = model.decode(tokens, Expectation(tools=TOOLS, one_call=True), cut=True)
    assert (reply["calls"], reply["text"], reason) == (PINGED, "", "tool_calls")


def test_only_a_real_prefix_of_a_marker_is_held_back():
    parser = ReplyParser(Expectation(tools=TOOLS), *sample("hermes").text.formats)
    said = [fold(parser.push(cut))["text"] for cut in ["a <", "b <tool", "s> \n", "c"]]
    assert said == ["a ", "<b ", "<tools> ", "\nc"]
