"""Seeded mutations of good bodies, on every route: never a 500, and always the field's name."""

import copy
import json
import random
import re

import pytest

from tests.front.api.scripted import Api, user
from tests.front.text.models import EFFORT, PUBLISHED_DATA
from tests.front.text.schemas import SCHEMAS
from tests.support.serving import NAME

pytestmark = pytest.mark.slow

SCHEMA = SCHEMAS["references"] | {"description": "A part."}
FUNCTION = {"name": "f", "description": "Does.", "parameters": SCHEMAS["arrays"], "strict": True}
OTHER = {"name": "g", "parameters": SCHEMA}
SAMPLING = {"model": NAME, "stream": False, "temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1}
SAMPLING |= {"stop": ["END"], "logit_bias": {"5": 1}, "stop_token_ids": [7], "min_tokens": 0}
SAMPLING |= {"priority": 0, "cache_salt": "s", "repetition_penalty": 1.1, "min_p": 0.0}
CALL = {"name": "f", "arguments": '{"few": ["a"]}'}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *user("Hi"),
    {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "c", "function": CALL}]},
    {"role": "tool", "tool_call_id": "c", "content": "3"},
]
TOOLS = [{"type": "function", "function": function} for function in (FUNCTION, OTHER)]
GOOD = {
    "/v1/chat/completions": SAMPLING
    | {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required", "max_tokens": 3, "n": 2}
    | {"logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"enable_thinking": True}}
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    "/v1/completions": SAMPLING
    | {"prompt": ["Hi", [1, 2]], "max_tokens": 3, "n": 2, "echo": True, "logprobs": 1}
    | {"structured_outputs": {"regex": "[a-z]+"}, "stream_options": {"include_usage": True}},
    "/v1/responses": SAMPLING
    | {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "3"},
        ],
        "instructions": "Be brief.",
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "max_output_tokens": 3,
    },
    "/tokenize": {"messages": MESSAGES, "tools": TOOLS, "continue_final_message": False},
    "/detokenize": {"model": NAME, "tokens": [1, 2, 3]},
}
VALUES = [
    *[None, True, False, 0, 1, -1, 3, 0.5, -1e308, 2**31, 2**63, -(2**63) - 1, 10**30],
    *[
        "",
        " ",
        "a",
        "(",
        "\x00",
        "\ud800",
        "é" * 2000,
        "<|im_end|>",
        "#",
        "#/$defs",
        "object",
        "none",
    ],
    *[[], [[]], [None], [1], ["a"], {}, {"": {}}, {"type": "text"}, {"$ref": "#"}, {"enum": []}],
]
KEYS = [
    "x",
    "type",
    "items",
    "anyOf",
    "allOf",
    "oneOf",
    "$ref",
    "enum",
    "const",
    "pattern",
    "format",
]
KEYS += ["maxLength", "minItems", "required", "properties", "previous_response_id", "stream", "id"]


def places(node):
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def mutate(good, chooser):
    body = json.loads(json.dumps(good))
    for _ in range(chooser.choice([1, 1, 2])):
        spots = list(places(body))
        node, key = chooser.choice(spots)
        other, other_key = chooser.choice(spots)
        value = copy.deepcopy(chooser.choice([chooser.choice(VALUES)] * 3 + [other[other_key]]))
        action = chooser.random()
        if action < 0.15 and key not in ("max_tokens", "max_output_tokens"):
            del node[key]
        elif action < 0.4 and isinstance(node, dict):
            node[chooser.choice(KEYS)] = value
        else:
            node[key] = value
    for limit in ("max_tokens", "max_output_tokens"):
        if body.get(limit, 1) is None:  # Without a limit the reply would fill the context.
            body[limit] = 1
    return body


def throw(send, path, seed, rounds):
    """Returns how many of the mutated bodies were served."""
    chooser, served = random.Random(f"{path} {seed}"), 0
    assert send("POST", path, json.dumps(GOOD[path]).encode()).status == 200
    for _ in range(rounds):
        body = mutate(GOOD[path], chooser)
        raw = json.dumps(body).encode()
        reply = send("POST", path, raw)
        assert reply.status in (200, 400, 404), (reply.text, raw)
        served += reply.status == 200
        if reply.status != 200 and (error := reply.json["error"])["code"] != "invalid_json":
            assert error["param"] is not None, (error, raw)
            field = re.split(r"[.\[]", error["param"])[0]
            assert field in {*body, *GOOD[path], "prompt"}, (error, raw)
            assert field in error["message"] or error["code"] == "context_length_exceeded"
    return served


@pytest.mark.parametrize("template", ["qwen_xml", "gemma4"])
@pytest.mark.parametrize("path", GOOD)
def test_in_process(path, template):
    rounds = 100 * EFFORT
    assert 0 < throw(Api(template).send, path, template, rounds) < rounds


@pytest.mark.parametrize("path", GOOD)
def test_against_a_running_server(tiny_server, path):
    rounds = 60 * EFFORT
    engine = tiny_server.engine().pid
    assert 0 < throw(tiny_server.call, path, "served", rounds) < rounds
    assert tiny_server.engine().pid == engine
    assert not tiny_server.logged("request_crashed")


def test_what_real_clients_send_is_accepted():
    file = PUBLISHED_DATA / "client-requests.jsonl"
    if not file.exists():
        pytest.skip("the recorded requests are not here")
    api = Api("mistral")
    for recorded in map(json.loads, file.read_text().splitlines()):
        reply = api.send("POST", recorded["path"], recorded["body"])
        assert reply.status == 200, (recorded["case"], reply.text)
