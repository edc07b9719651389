"""The types that a parser gives to parameters, and the work that it takes to find them."""

import pytest

from appliance.front.text.chat import Expectation, Tool
from appliance.front.text.formats import signatures
from appliance.front.text.formats.signatures import ANY_TYPE, signature_of
from appliance.front.text.output_stream import OutputOptions, OutputStream
from tests.front.text.models import fold, sample

TEXT, NULL = {"type": "string"}, {"type": "null"}
DEFINED = {"text": TEXT, "circle": {"$ref": "#/$defs/circle"}}


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"type": "number"}, {"number", "integer"}),
        ({"anyOf": [{"$ref": "#/$defs/text"}, NULL]}, {"string", "null"}),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "integer"}]}, {"integer"}),
        ({"enum": ["1", None]}, {"string", "null"}),
        ({"type": "string", "enum": ["1", 1]}, {"string"}),
        ({"const": True}, {"boolean"}),
        *((unhelpful, ANY_TYPE) for unhelpful in ({}, False, 7, {"type": [{}]}, {"type": "text"})),
        *(({"$ref": to}, ANY_TYPE) for to in ("#/$defs/circle", "#/nothing", "other.json", 7)),
    ],
)
def test_the_types_of_a_parameter(schema, types):
    assert signature_of({"properties": {"a": schema}, "$defs": DEFINED}).types_of("a") == types


def test_parameters_are_found_behind_references_and_in_alternatives():
    either = [{"properties": {"a": TEXT, "b": TEXT}}, {"properties": {"a": NULL}}]
    schema = {"$ref": "#/$defs/root", "$defs": {"root": {"oneOf": either}}}
    assert signature_of(schema).declared == {"a": {"string", "null"}, "b": {"string"}}


def test_each_part_of_a_schema_is_read_once_and_no_choice_reads_it_again(monkeypatch):
    levels = 12  # references that would unfold to 4,096 alternatives
    defined = {
        f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"} for _ in "ab"]} for i in range(levels)
    }
    schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": defined | {f"d{levels}": TEXT}}
    read, stated_types = [], signatures._stated_types
    monkeypatch.setattr(signatures, "_stated_types", lambda it: read.append(it) or stated_types(it))
    model, expected = sample("qwen_xml"), Expectation(tools=(Tool("f", None, schema),))
    read.clear()
    options = OutputOptions(expected=expected, hidden=frozenset(), starts_text=False)
    assert len(read) == 3 * levels + 2

    schema.clear()
    stream = OutputStream(model.text, options)
    tokens = model.encode("<tool_call><function=f><parameter=a>12</parameter></function>")
    pieces = [piece for token in tokens for piece in stream.push(token)]
    assert fold(pieces + stream.finish(cut=False)[0])["calls"] == [["f", '{"a": "12"}']]
