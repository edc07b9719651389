"""A Responses function that omits `strict` is strict where its schema allows that."""

import pytest

from tests.front.api.scripted import Api, refusal

AT = {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]}


def look(**more):
    return {"type": "function", "name": "look", "parameters": AT, **more}


def with_at(schema):
    return AT | {"properties": {"at": schema}}


@pytest.mark.parametrize(
    ("tool", "is_strict"),
    [
        (look(), True),
        (look(strict=None), True),
        (look(parameters=AT | {"required": [], "additionalProperties": False}), True),
        (look(strict=False), False),
        (look(parameters=AT | {"required": []}), False),
        (look(parameters=with_at({"type": "object"})), False),
        (look(parameters=None), False),
        (look(parameters=with_at({"type": "array", "uniqueItems": True})), False),
        (look(parameters=AT | {"properties": {"at": {"$ref": "#/nothing"}}}), False),
    ],
)
def test_the_arguments_are_enforced_and_the_response_says_so(tool, is_strict):
    api = Api()
    api.backend.context = 1 << 15
    (echoed,) = api.respond(tools=[tool]).json["tools"]
    assert (echoed["strict"], api.request.grammar is not None) == (is_strict, is_strict)


def test_a_member_of_a_namespace_is_strict_by_default_and_a_chat_tool_is_not():
    api = Api()
    (echoed,) = api.respond(tools=[{"type": "namespace", "name": "sky", "tools": [look()]}]).json[
        "tools"
    ]
    assert (echoed["tools"][0]["strict"], api.request.grammar is not None) == (True, True)
    api.chat(tools=[{"type": "function", "function": {"name": "look", "parameters": AT}}])
    assert api.request.grammar is None


def test_a_tool_that_asks_to_be_strict_is_still_refused():
    broken = look(name="other", strict=True, parameters=with_at({"$ref": "#/nothing"}))
    assert refusal(Api().respond(tools=[look(), broken]))["code"] == "invalid_schema"
