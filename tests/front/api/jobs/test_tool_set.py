"""Namespaces and custom tools on Responses, from the request to the calls in the reply."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.front.api.scripted import Api, refusal, user

SAVE = {"type": "function", "name": "save"}
NOTES = {"type": "namespace", "name": "notes", "description": "The notebook.", "tools": [SAVE]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
TOOLS = [NOTES, PATCH]
EVENTS = TypeAdapter(list[ResponseStreamEvent])


def calling(name, arguments):
    return Api().says(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    )


@pytest.mark.parametrize("written", ["notes.save", "save"])
def test_a_call_comes_back_in_its_namespace(written):
    api = calling(written, {})
    events = api.respond(tools=TOOLS, stream=True).events
    EVENTS.validate_python(events)
    (call,) = events[-1]["response"]["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("notes", "save", "{}")
    assert '"notes.save"' in api.prompt
    assert "The notebook." in api.prompt


def test_one_name_may_replacement_text_two_namespaces_but_not_twice_in_one():
    tools = [SAVE, NOTES, NOTES | {"name": "files"}]
    for written, namespace in [("save", None), ("files.save", "files")]:
        (call,) = calling(written, {}).respond(tools=tools).json["output"]
        assert (call.get("namespace"), call["name"]) == (namespace, "save")
    twice = NOTES | {"tools": [SAVE, SAVE]}
    assert refusal(Api().respond(tools=[twice]))["param"] == "tools[0].tools[1].name"


def test_a_custom_call_has_its_text_as_input():
    events = calling("patch", {"input": '-a\n+"b"'}).respond(tools=TOOLS, stream=True).events
    EVENTS.validate_python(events)
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", '-a\n+"b"')
    assert [event["delta"] for event in events if "delta" in event] == [call["input"]]


def test_a_custom_call_that_is_cut_short_has_no_input():
    api = calling("patch", {"input": "a long patch " * 9})
    (call,) = api.respond(tools=TOOLS, max_output_tokens=len(api.backend.script) - 20).json[
        "output"
    ]
    assert (call["status"], call["input"]) == ("incomplete", "")


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("notes.save", {}, "function_call_output"),
        ("patch", {"input": "x"}, "custom_tool_call_output"),
    ],
)
def test_the_next_turn_shows_the_call_as_the_model_wrote_it(name, arguments, kind):
    api = calling(name, arguments)
    first = api.respond(tools=TOOLS).json
    result = {"type": kind, "call_id": first["output"][0]["call_id"], "output": "Done."}
    api.respond(tools=TOOLS, input=[*user("Hi"), *first["output"], result])
    echoed = api.prompt
    assert json.dumps({"name": name, "arguments": arguments}) in echoed
    assert "Done." in echoed
    api.respond(tools=TOOLS, input=[result], previous_response_id=first["id"])
    assert api.prompt == echoed


def test_a_regex_format_is_enforced_and_a_lark_one_is_shown_and_named():
    api = Api()
    api.respond(
        tools=[PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "q+"}}]
    )
    assert ("q" in api.request.grammar.source, api.call.planning.ignored) == (True, [])
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: WORD"}
    api.respond(tools=[PATCH | {"format": lark}])
    assert ("start: WORD" in api.prompt, api.call.planning.ignored) == (True, ["tools[].format"])
    assert (
        refusal(api.respond(tools=[PATCH | {"format": {"type": "grammar"}}]))["param"]
        == "tools[0].format"
    )


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ({"type": "custom", "name": "patch"}, "patch"),
        ({"type": "function", "name": "save"}, "notes.save"),
        (
            {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "notes"}]},
            "notes.save",
        ),
    ],
)
def test_a_choice_narrows_them(choice, allowed):
    api = Api()
    echoed = api.respond(tools=TOOLS, tool_choice=choice).json["tool_choice"]
    source = api.request.grammar.source
    assert [name for name in ("patch", "notes.save") if name in source] == [allowed]
    assert echoed == choice | ({"mode": "auto"} if "tools" in choice else {})
