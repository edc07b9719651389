"""A lenient key's extra fields are dropped and named, and a strict key's are refused."""

import json

import pytest

from appliance.config import Policy
from tests.front.api.scripted import CONTEXT, Api, lenient, refusal, user
from tests.front.text.models import PUBLISHED_DATA
from tests.support.serving import NAME

LOOK = {"type": "function", "name": "look"}
NEW = {"new": {"a": 1}}
HINT = {"cache_control": {"type": "ephemeral"}}
PART = {"type": "text", "text": "Hi"}
LOOSE = {"type": "object", "properties": {"a": {"$dynamicRef": "#a"}, "b": {"type": "integer"}}}


def shaped(**more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": LOOSE, **more}}}


DROPPED = [
    ("chat", NEW, "new"),
    ("complete", NEW, "new"),
    ("chat", {"messages": [{**user("Hi")[0], **NEW}] * 3}, "messages[].new"),
    ("chat", {"messages": user([PART | NEW])}, "messages[].content[].new"),
    ("chat", {"stream_options": NEW}, "stream_options.new"),
    ("chat", {"tools": [{"function": {"name": "look", **NEW}}]}, "tools[].function.new"),
    ("chat", {"chat_template_kwargs": {"new": 1}}, "chat_template_kwargs.new"),
    ("chat", {"web_search_options": {}}, "web_search_options"),
    ("chat", {"max_tokens": CONTEXT}, "max_tokens"),
    ("chat", shaped(), "response_format.$dynamicRef"),
    ("complete", {"max_tokens": CONTEXT}, "max_tokens"),
    ("respond", {"max_output_tokens": CONTEXT}, "max_output_tokens"),
    ("respond", {"reasoning": NEW}, "reasoning.new"),
    ("respond", {"input": [{**user("Hi")[0], **NEW}]}, "input[].new"),
    ("respond", {"tools": [LOOK, {"type": "web_search"}]}, "tools.web_search"),
]


@pytest.mark.parametrize(("route", "fields", "name"), DROPPED)
def test_it_is_dropped_and_named_and_a_strict_key_is_told_so(route, fields, name):
    api = lenient()
    assert getattr(api, route)(**fields).status == 200
    assert api.call.planning.ignored == [name]
    assert "lenient" in refusal(getattr(Api(), route)(**fields))["message"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat", {"temperature": -1}),
        ("chat", {"audio": {"voice": "a"}}),
        ("chat", {"messages": [{"role": "usr", "content": "Hi"}]}),
        ("chat", {"messages": user("word " * CONTEXT)}),
        ("chat", shaped(strict=True)),
        ("respond", {"tools": [{"type": "fuction", "name": "look"}]}),
        ("respond", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
    ],
)
def test_a_wrong_value_is_refused_for_every_key(route, fields):
    assert refusal(getattr(lenient(), route)(**fields, **NEW))["param"] != "new"
    assert "lenient" not in refusal(getattr(Api(), route)(**fields))["message"]


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FLAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
NESTED = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
AS_JSON = {"structured_outputs": {"json": SCHEMA}}
UPDATE = {"type": "configuration_update", "text": {"format": FLAT}}


@pytest.mark.parametrize(
    ("route", "theirs", "ours"),
    [
        (
            "chat",
            {"structured_outputs": {"json_object": True}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            "chat",
            {"structured_outputs": {"json": SCHEMA, "disable_additional_properties": True}},
            {"structured_outputs": {"json": SCHEMA | {"additionalProperties": False}}},
        ),
        ("chat", {"json_schema": SCHEMA}, AS_JSON),
        ("chat", {"response_format": FLAT}, AS_JSON),
        ("chat", {"response_format": {"type": "json_object", "schema": SCHEMA}}, AS_JSON),
        ("chat", {"text": {"format": FLAT}}, AS_JSON),
        ("respond", {"response_format": NESTED}, AS_JSON),
        ("respond", {"text": {"format": NESTED}}, AS_JSON),
        ("respond", {"input": [UPDATE, *user("Hi")]}, AS_JSON),
        ("complete", {"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        (
            "complete",
            {"grammar": 'root ::= "a"'},
            {"structured_outputs": {"grammar": 'root ::= "a"'}},
        ),
        ("complete", {"n_predict": 3}, {"max_tokens": 3}),
        ("chat", {"max_output_tokens": 3, "max_completion_tokens": 9}, {"max_tokens": 3}),
        ("respond", {"max_completion_tokens": 3}, {"max_output_tokens": 3}),
        (
            "chat",
            {"tools": [{"type": "function", "function": {"name": "look"}, "strict": True}]},
            {"tools": [{"type": "function", "function": {"name": "look", "strict": True}}]},
        ),
    ],
)
def test_a_constraint_under_another_name_is_enforced(route, theirs, ours):
    api, requests = lenient().says('{"a": 1}'), []
    for fields in (theirs, ours, {}):
        assert getattr(api, route)(seed=1, **fields).status == 200
        requests.append(api.request)
    assert requests[0] == requests[1] != requests[2]


def test_stop_sequences_stop_and_two_shapes_are_refused():
    (choice,) = lenient().chat(stop_sequences=[" there"]).json["choices"]
    assert choice["message"]["content"] == "Hello"
    assert refusal(lenient().chat(json_schema={}, **AS_JSON))["param"] == "json_schema"


def test_known_hints_change_nothing_for_any_key():
    api, tool = Api(), {"type": "function", "function": {"name": "look"}}
    api.chat(seed=1, tools=[tool])
    plain = api.request
    messages = [{"role": "user", "id": "1", "content": [PART | HINT], **HINT}]
    assert (
        api.chat(seed=1, messages=messages, tools=[tool | HINT], client_metadata={}).status == 200
    )
    assert (api.request, api.call.planning.ignored) == (plain, [])


def test_an_output_limit_is_cut_to_the_context_and_the_refusal_blames_it():
    api = lenient()
    api.chat(max_tokens=32000)
    assert len(api.request.prompt) + api.request.max_tokens == CONTEXT
    error = refusal(Api().chat(max_tokens=32000))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "max_tokens")
    assert "too long" not in error["message"]


def test_the_policy_caps_the_output():
    strict, api = Api(policy=Policy(max_output_tokens=5)), lenient(max_output_tokens=5)
    for send in (strict.chat, strict.complete, strict.respond):
        assert (send().status, strict.request.max_tokens) == (200, 5)
    assert "at most 5" in refusal(strict.chat(max_tokens=6))["message"]
    api.chat(max_completion_tokens=6)
    assert (api.request.max_tokens, api.call.planning.ignored) == (5, ["max_completion_tokens"])


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00", "\ufffd\ufffd😀"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
    ],
)
def test_half_an_emoji_becomes_the_replacement_character(written, text):
    api = Api()
    body = f'{{"model": "{NAME}", "prompt": "{written}"}}'.encode()
    assert (api.send("POST", "/v1/completions", body).status, api.prompt) == (200, text)


def test_what_coding_agents_send_is_accepted():
    file = PUBLISHED_DATA / "agent-requests.jsonl"
    if not file.exists():
        pytest.skip("the recorded requests are not here")
    api = lenient()
    api.backend.context = 16384
    for recorded in map(json.loads, file.read_text().splitlines()):
        reply = api.send("POST", recorded["path"], recorded["body"])
        assert reply.status == 200, (recorded["case"], reply.text)
