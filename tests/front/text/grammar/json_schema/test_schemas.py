"""A grammar allows every valid value of its schema, and no invalid one is returned as good."""

import json
import random
from typing import Annotated, Literal

import pydantic
import pytest

from appliance.front.text.chat import Expectation, OutputShape, Tool
from appliance.front.text.errors import InputError, SchemaError, UnenforceableError
from appliance.front.text.formats.reply_grammar import build_grammar
from appliance.front.text.grammar.json_schema.check import violation
from tests.engine.structured_output.grammars import UNENFORCEABLE, accepts, compiled
from tests.front.text.grammar.json_schema.judging import Judge
from tests.front.text.grammar.json_schema.walks import errors_in, random_reply
from tests.front.text.models import EFFORT, sample
from tests.front.text.parsing.calls import written
from tests.front.text.schemas import SMALL, record, text

FORMATS = ["hermes", "qwen_xml", "gemma4"]
FLAG = {"type": "boolean"}


def unique(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


def loose(keywords=(), /, **properties):
    return record(**properties) | {"required": []} | dict(keywords)


def mapping(**keywords):
    return {"type": "object", "additionalProperties": FLAG, **keywords}


# Each case of a grammar that is exact has a schema, values to keep, and values to bar.
CASES = {
    "enum set": (unique({"enum": ["a", "b", 1, True]}), [[], ["b", True, "a", 1]], [["a", "a"]]),
    "counted set": (
        unique(SMALL | {"maximum": 3}, minItems=2, maxItems=3),
        [[3, 0]],
        [[1], [1, 1]],
    ),
    "listed keys": (mapping(propertyNames={"enum": ["a", "b"]}), [{"b": True}], [{"c": True}]),
    "key pattern": (mapping(propertyNames={"pattern": "^x"}), [{"xy": True}], [{"y": True}]),
    "counted keys": (
        loose({"minProperties": 1, "maxProperties": 2}, a=FLAG, b=FLAG, c=FLAG),
        [{"c": True}, {"a": True, "c": True}],
        [{}, dict.fromkeys("abc", True)],
    ),
    "nested key patterns": (
        {"type": "object", "patternProperties": {".": SMALL, "^x": {"maximum": 5}}},
        [{"a": 9, "x": 5}, {"x": 5, "a": 9}],
        [{"x": 9}],
    ),
    "decimal": (
        text(pattern=r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
        ["-12.50", ".5", "7"],
        ["", "-."],
    ),
    "email": (
        text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z.]+$"),
        ["jo.b@example.org"],
        ["jo..b@example.org"],
    ),
    "escapes": (text(pattern=r"^(?!\s*$)[^x]+$"), ['a"\\\n\x01é'], [" \n", "x"]),
    "not listed": (text(**{"not": {"enum": ["a"]}}), ["", "ab"], ["a"]),
    "not a number": (SMALL | {"not": {"const": 5}}, [4, 6], [5]),
    "either format": (
        {"oneOf": [text(format="ipv4"), text(format="ipv6"), {"type": "null"}]},
        ["10.0.0.1", "::ffff:10.0.0.1", None],
        ["10.0.0"],
    ),
    "text or number": ({"type": ["string", "integer"]}, ["2 Main St", "-", "1.5", 2], [True]),
    "choice or list": ({"enum": ["all", [1]]}, ["all", [1]], [[2]]),
    "quarters": ({"type": "number", "multipleOf": 0.25}, [1.5, -0.75, 3, 2.0], [1.1]),
    "thirds": (SMALL | {"multipleOf": 3}, [0, 99], [1, 102]),
    "either key": (
        loose({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, a=FLAG, b=FLAG),
        [{"a": True}, {"b": True}],
        [{}, {"a": True, "b": True}],
    ),
    "dependency": (
        loose({"dependentRequired": {"a": ["b"]}}, a=FLAG, b=FLAG),
        [{}, {"b": True}, {"a": True, "b": True}],
        [{"a": True}],
    ),
    "condition": (
        record(a=FLAG, n=SMALL)
        | {
            "if": {"properties": {"a": {"const": True}}},
            "then": {"properties": {"n": {"const": 1}}},
        },
        [{"a": True, "n": 1}, {"a": False, "n": 2}],
        [{"a": True, "n": 2}],
    ),
    "unevaluated": (
        {"type": "object", "allOf": [{"properties": {"a": FLAG}}], "unevaluatedProperties": False},
        [{"a": True}],
        [{"b": True}],
    ),
    "long constant": ({"const": 1234567890123456789}, [1234567890123456789], [1234567890123456768]),
    "idle keyword": (text(required=True), ["a"], [[1]]),
}


# Each case of a grammar that is not has the keyword that it leaves out too.
CHECKED = {
    "names": ("uniqueItems", unique(text()), [["Alice", "Adam", "Anna"]], [["a", "b", "a"]]),
    "hundreds": ("uniqueItems", unique({"type": "number"}), [[100, 200, 300]], [[7, 7.0]]),
    "pairs": ("uniqueItems", unique({"type": "array"}), [[[1, 2], [3, 4]]], [[[1], [1]]]),
    "two keys": ("minProperties", mapping(minProperties=2), [{"ab": True, "ac": True}], [{}]),
    "contains": ("contains", {"type": "array", "contains": {"const": 3}}, [[4, 3]], [[4]]),
    "labels": (
        "pattern",
        text(pattern=r"^((?!-)[a-z-]+(?<!-)\.)+x$"),
        ["a-b.c.x"],
        ["a.-b.x", "a-.b.x"],
    ),
    "backreference": ("pattern", text(pattern=r"^(?<x>a|b)\k<x>\1$"), ["bbb"], ["aba"]),
    "word": ("pattern", text(pattern=r"\bcat\b"), ["a cat."], ["cats"]),
    "odd": ("not", {"type": "integer", "not": {"multipleOf": 2}}, [3], [4]),
    "whole or large": (
        "oneOf",
        {"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]},
        [1, 2.5],
        [3, 1.5],
    ),
    "host": ("format", text(format="hostname"), ["a-b.org"], [".".join(["a" * 60] * 5)]),
    "days": ("multipleOf", {"type": "integer", "multipleOf": 86_400}, [172_800], [86_401]),
    "branch's keys": (
        "unevaluatedProperties",
        {"type": "object", "anyOf": [{"properties": {"a": FLAG}}, {}]}
        | {"unevaluatedProperties": False},
        [{"a": True}, {}],
        [{"a": 1}, {"b": 1}],
    ),
}


def expecting(schema, template):
    if template is None:
        return sample(), Expectation(shape=OutputShape(schema))
    tool = Tool("f", None, schema, strict=True)
    return sample(template), Expectation(tools=(tool,), must_call=True, one_call=True)


def replies(model, constraint, expected, count):
    chooser = random.Random(0)
    texts = [random_reply(model, constraint, expected, chooser) for _ in range(count * EFFORT)]
    return [text for text in texts if text is not None]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("template", [None, "qwen_xml", "gemma4"])
def test_an_exact_grammar_keeps_the_valid_values_and_bars_the_others(template, name):
    inner, kept, barred = CASES[name]
    schema = record(v=inner)
    model, expected = expecting(schema, template)
    constraint = compiled(model, expected)
    assert Judge(schema).grammar.answer_check is None

    def is_accepted(value):
        if template:
            return accepts(constraint, written(model, ("f", {"v": value})))
        return accepts(constraint, model.encode(json.dumps({"v": value})))

    assert [value for value in kept if not is_accepted(value)] == []
    assert template == "qwen_xml" or not any(map(is_accepted, barred))  # to which all is a string
    for reply in replies(model, constraint, expected, 2):
        assert not errors_in(reply, schema)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "pup"] = "dog"


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    rooms: set[Literal["hall", "den"]]
    lit: dict[Literal["hall", "den"], bool]
    place: tuple[bool, pydantic.conint(multiple_of=5)]
    key: pydantic.UUID4


@pytest.mark.parametrize("template", [None, *FORMATS])
def test_pydantic_takes_what_its_schema_gave(template):
    model, expected = expecting(Home.model_json_schema(), template)
    texts = replies(model, compiled(model, expected), expected, 8)
    assert {type(Home.model_validate_json(text).pet) for text in texts} == {Cat, Dog}


@pytest.mark.parametrize("name", CHECKED)
def test_a_keyword_that_is_left_out_is_checked_or_for_a_lenient_shape_named(name):
    keyword, inner, kept, barred = CHECKED[name]
    judge, lenient = Judge(record(v=inner)), Judge(record(v=inner), lenient=True)
    assert [value for value in kept if not judge.returns(json.dumps({"v": value}))] == []
    assert [value for value in barred if judge.returns(json.dumps({"v": value}))] == []
    assert judge.grammar.unenforced_in_shape == ()
    assert (lenient.grammar.answer_check, lenient.grammar.unenforced_in_shape) == (None, (keyword,))


def test_text_between_tags_that_may_be_a_list_is_checked_once_it_is_read():
    schema = record(v={"anyOf": [text(), {"type": "array", "items": SMALL}]})
    model, expected = expecting(schema, "qwen_xml")
    constraint = compiled(model, expected)
    check = build_grammar(expected, *model.text.formats, {}).call_checks["f"]
    for value, is_valid in (("[1] Plan", True), ([1, 2], True), ([100], False)):
        tokens = written(model, ("f", {"v": value}))
        assert accepts(constraint, tokens)
        ((_, arguments),) = model.decode(tokens, expected)[0]["calls"]
        assert json.loads(arguments) == {"v": value}
        assert (violation(check, arguments) is None) == is_valid


def test_a_key_that_comes_twice_counts_once():
    judge, twice = Judge(record(v=mapping(minProperties=2))), '{"v": {"a": true, "a": true}}'
    assert judge.allows(twice)
    assert violation(judge.grammar.answer_check, twice) == "the value at /v breaks `minProperties`"


@pytest.mark.parametrize("template", FORMATS)
def test_each_strict_tool_has_its_own_check_and_the_others_name_what_they_lack(template):
    tools = (
        Tool("set", None, record(v=unique(text())), strict=True),
        Tool("plain", None, record(v=text()), strict=True),
        Tool("loose", None, record(v=CHECKED["contains"][1])),
    )
    built = build_grammar(
        Expectation(tools=tools, must_call=True), *sample(template).text.formats, {}
    )
    assert (list(built.call_checks), built.unenforced_in_tools) == (["set"], ("contains",))
    assert violation(built.call_checks["set"], '{"v": ["a", "b"]}') is None
    assert "uniqueItems" in violation(built.call_checks["set"], '{"v": ["a", "a"]}')


@pytest.mark.parametrize(
    ("keyword", "inner"),
    [
        ("$ref", {"$ref": "urn:elsewhere"}),
        ("$dynamicRef", {"$dynamicRef": "#node"}),
        ("pattern", text(pattern=r"\h")),
    ],
)
def test_what_no_check_can_enforce_is_refused_unless_it_is_lenient(keyword, inner):
    with pytest.raises(UnenforceableError):
        Judge(record(v=inner))
    with pytest.raises(InputError, match="parameters of f"):
        compiled(*expecting(record(v=inner), "hermes"))
    assert Judge(record(v=inner), lenient=True).grammar.unenforced_in_shape == (keyword,)


def test_only_a_lenient_shape_forgives_a_one_of_that_no_value_satisfies():
    schema = record(v={"oneOf": [text(title="A name"), text(title="An id")]})
    with pytest.raises(SchemaError, match="no value"):
        Judge(schema)
    lenient = Judge(schema, lenient=True)
    assert lenient.grammar.unenforced_in_shape == ("oneOf",)
    assert (lenient.allows('{"v": "a"}'), lenient.allows('{"v": 1}')) == (True, False)


def test_old_drafts_ignore_an_id_and_all_else_beside_a_ref():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": "file:///x/",
        "definitions": {"a": {"$id": "a.json"} | SMALL, "b": {"$id": "b/a.json"} | text()},
        "allOf": [{"$id": "b/", "$ref": "a.json", "maximum": 1}],
    }
    judge = Judge(schema)
    assert (judge.returns("5"), judge.returns('"a"')) == (True, False)


def test_the_keywords_of_draft_3_are_not_passed_over():
    with pytest.raises(SchemaError, match="draft 3"):
        Judge({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2})


def test_declared_properties_keep_their_order_and_other_keys_have_none():
    judge = Judge({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["b", "x", "y"]})
    orders = ["abcxy", "ybx", "xaybzc", "baxy", "acbxy", "axy", "bx", "bxxy"]
    allowed = [keys for keys in orders if judge.allows(f"""{{"{'": 1, "'.join(keys)}": 1}}""")]
    assert allowed == ["abcxy", "ybx", "xaybzc"]


@pytest.mark.parametrize(
    ("inner", "spellings", "others"),
    [
        (text(), ["Ren\\u00e9e", "a\\/b", "\\u0041", "\\uD83D\\ude00"], ["\\ud83d", "\\x41", "\n"]),
        (text(maxLength=1), ["\\ud83d\\ude00", "\\u00E9", "\\n"], ["\\u00e9e"]),
        ({"enum": ["é/<"]}, ["é/<", "\\u00e9\\/\\u003c"], ["\\u00e8/<"]),
        (text(pattern="^\\p{Lu}[à-ü]$"), ["\\u00c9\\u00e9", "\\ud801\\udc00é"], ["\\u00e9\\u00e9"]),
        (text(format="uri"), ["https:\\/\\/a.org\\/?a\\u0026b"], ["https:\\\\a"]),
        (text(**{"not": {"enum": ["é", "a"]}}), ["\\u00e8"], ["\\u00e9", "\\u00E9", "\\u0061"]),
    ],
)
def test_a_string_may_use_the_escapes_of_json(inner, spellings, others):
    judge = Judge(inner)
    assert [each for each in spellings + others if judge.allows(f'"{each}"')] == spellings


def test_an_escaped_key_is_the_same_key():
    judge = Judge({"properties": {"é": SMALL}, "required": ["é"]})
    assert judge.allows('{"\\u00e9": 1}')
    assert not judge.allows('{"é": 1, "\\u00e9": "a"}')


def test_json_may_be_indented_but_whitespace_ends():
    judge = Judge(record(a={"type": "array", "items": SMALL | {"multipleOf": 3}}))
    for style in ({"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert judge.allows(json.dumps({"a": [3, 6]}, **style))
    assert judge.allows('{ "a" : [ 3 ] }')
    for endless in (
        '{"a": [\n\n3]}',
        '{"a":\n[]}',
        '{"a": [3,  6]}',
        "{\n" + " " * 99 + '"a": []}',
    ):
        assert not judge.allows(endless)


@pytest.mark.parametrize("name", ["pattern", "empty", "type", "dangling", "circle"])
def test_a_wrong_schema_is_refused_however_lenient(name):
    with pytest.raises(SchemaError) as caught:
        sample().text.grammar(Expectation(shape=OutputShape(UNENFORCEABLE[name], lenient=True)))
    assert not isinstance(caught.value, UnenforceableError)


@pytest.mark.parametrize("template", ["hermes", "qwen_xml"])
def test_a_call_that_is_not_strict_has_its_parameters_in_any_order(template):
    model, schema = sample(template), record(a=SMALL, b=SMALL, c=SMALL) | {"required": ["a", "c"]}
    constraint = compiled(model, Expectation(tools=(Tool("f", None, schema),), must_call=True))
    for keys, allowed in (("cba", True), ("ca", True), ("cb", False), ("cda", False)):
        assert accepts(constraint, written(model, ("f", dict.fromkeys(keys, 1)))) == allowed


@pytest.mark.slow
def test_a_schema_that_multiplies_is_refused_within_the_bound():
    choices = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]
    with pytest.raises(SchemaError, match="too many ways"):
        sample().text.grammar(Expectation(shape=OutputShape({"allOf": choices})))


@pytest.mark.parametrize("space", ["", " ", "\n\n"])
def test_leading_whitespace_does_not_commit_a_model_to_a_thought(space):
    model, expected = sample(), Expectation("optional", shape=OutputShape(record(a=SMALL)))
    tokens = model.encode(space + '{"a": 1}</s>')
    assert accepts(compiled(model, expected), tokens)
    assert json.loads(model.decode(tokens, expected)[0]["text"]) == {"a": 1}


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("duration", ["PT1H5S", "P1Y2D", "PT0.5S", "P2W"], ["P", "PT", "P1DT", "P1D2Y", "P1Y2W"]),
        ("time", ["23:59:60Z", "08:30:06.25z"], ["10:00:60Z", "08:30:06"]),
        ("email", ["o'neil+a@b.org", '"a b"@[10.0.0.1]', "root@localhost"], ["a..b@c.org", "a@"]),
        ("ipv6", ["::", "1::", "1:2:3:4:5:6:7::", "1::2:10.0.0.1"], ["1::2::3", "1:2:3:4:5:6:7"]),
        ("uri", ["file:///a", "urn:a:b", "http://[::1]:80/?a#b"], ["/a", "http://a/é", "a:%"]),
        ("iri", ["http://a/é"], ["http://a/ b"]),
        ("uri-reference", ["", "../a:b", "//a", "#b"], ["1:b", "a b"]),
        ("idn-hostname", ["münchen.de"], ["-a.de", "a\u302e.de"]),
        ("regex", [r"^(\d{2}|[a-z]+?)$"], ["(a"]),
    ],
)
def test_a_format_keeps_its_unusual_values(name, valid, invalid):
    judge = Judge(text(format=name))
    assert [each for each in valid + invalid if judge.returns(json.dumps(each))] == valid
