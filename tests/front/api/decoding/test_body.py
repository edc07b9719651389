"""Strictness and bounds: a bad body gets a short 400 that names its field."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.front import limits
from appliance.front.api.decoding import json_size
from tests.front.api.scripted import Api, refusal, user
from tests.front.text.models import examples

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
BASE = {CHAT: {"messages": user("Hi")}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


BAD = [
    (CHAT, {"temprature": 1}, "temprature"),
    (CHAT, {"model": None}, "model"),
    (CHAT, {"temperature": 2.5}, "temperature"),
    (CHAT, {"seed": 2**64}, "seed"),
    (CHAT, {"priority": 2**31}, "priority"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 5000}, "max_completion_tokens"),
    (CHAT, {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"stop": ["a"] * 17}, "stop"),
    (CHAT, {"stop": ""}, "stop"),
    (CHAT, {"logit_bias": {"٣": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
    (CHAT, {"stop_token_ids": [99999]}, "stop_token_ids"),
    (CHAT, {"messages": user("a") * (limits.MAX_MESSAGES + 1)}, "messages"),
    (CHAT, {"messages": user("word " * 600_000)}, "messages"),
    (CHAT, {"messages": [{"role": "x" * 10**6, "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].tool_call_id"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"guided_json": {}}, "guided_json"),
    (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
    (CHAT, {"tools": [tool(name="a b")]}, "tools[0].function.name"),
    (CHAT, {"tools": [tool(), tool()]}, "tools[1].function.name"),
    (CHAT, {"tools": [tool(parameters={"type": "array"})]}, "tools[0].function.parameters"),
    (CHAT, {"tools": [tool(parameters=nested(limits.MAX_DEPTH))]}, "tools"),
    (CHAT, {"tools": [tool(parameters={"x-guidance": {}}, strict=True)]}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": schema({"x-guidance": {"lenient": True}})}, "response_format"),
    (CHAT, {"response_format": schema({"title": "x" * 2**18})}, "response_format"),
    (CHAT, {"response_format": schema(None)}, "response_format"),
    (
        CHAT,
        {"response_format": schema({}), "structured_outputs": {"regex": "a"}},
        "structured_outputs",
    ),
    (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    (CHAT, {"structured_outputs": {"regex": "a\\"}}, "structured_outputs"),
    (CHAT, {"structured_outputs": {"json": "[" * 10**5}}, "structured_outputs.json"),
    (CHAT, {"structured_outputs": {"whitespace": "a"}}, "structured_outputs.whitespace"),
    (CHAT, {"chat_template_kwargs": {"bos_token": "x"}}, "chat_template_kwargs.bos_token"),
    (
        CHAT,
        {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
    ),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, "prompt"),
    (TEXT, {"prompt": [[99999]]}, "prompt"),
    (TEXT, {"prompt": [2**70]}, "prompt[0]"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
    (TEXT, {"prompt": [[1] * 4000] * 8, "n": 128}, "prompt"),
    (TEXT, {"prompt": ["a"] * 8, "n": 128, "max_tokens": 2000}, "max_tokens"),
    (TEXT, {"prompt": [1] * 4000, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input[0].type"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"include": [1]}, "include[0]"),
    ("/tokenize", {}, "prompt"),
    ("/tokenize", {"prompt": "a", "tools": [tool()]}, "tools"),
    ("/detokenize", {"tokens": [99999]}, "tokens"),
]


@pytest.mark.parametrize(
    ("path", "fields", "param"), BAD, ids=[f"{i}-{b[2]}" for i, b in enumerate(BAD)]
)
def test_a_bad_field_is_named(path, fields, param):
    api = Api()
    error = refusal(api.post(path, **BASE.get(path, {}) | fields))
    assert error["param"] == param
    assert len(error["message"]) < 400
    assert not api.backend.requests


def test_responses_points_max_tokens_to_its_own_limit():
    assert "use max_output_tokens" in refusal(Api().respond(max_tokens=5))["message"]


def test_a_typo_gets_a_suggestion():
    assert "did you mean temperature?" in refusal(Api().chat(temprature=1))["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"functions": [], "function_call": "none", "audio": None, "modalities": ["text"]}),
        (CHAT, {"use_beam_search": False, "structured_outputs": {}, "top_k": -1, "tools": []}),
        (CHAT, {"early_stopping": False, "structured_outputs": {"regex": "a", "grammar": None}}),
        (RESPONSES, {"include": ["next.release"], "reasoning": {"experimental": None}}),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": None}}),
        (TEXT, {"response_format": {"type": "text", "json_schema": None}}),
        (RESPONSES, {"text": {"format": {"type": "json_object", "schema": None}}}),
        (CHAT, {"tools": [tool() | {"custom": None}], "tool_choice": tool() | {"custom": None}}),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "audio": None}]}),
        (CHAT, {"messages": user([{"type": "text", "text": "Hi", "image_url": None}])}),
        (TEXT, {"suffix": "", "best_of": 2, "n": 2, "stop": []}),
        (RESPONSES, {"background": False, "truncation": "disabled", "context_management": []}),
    ],
)
def test_a_refused_feature_that_does_nothing_is_accepted(path, fields):
    assert Api().post(path, **BASE[path] | fields).status == 200


def test_with_no_limit_given_the_choices_share_the_bound():
    api = Api()
    api.chat(n=128, logprobs=True, top_logprobs=20)
    assert api.request.max_tokens == limits.MAX_LOGPROBS // 21 // 128


@pytest.mark.parametrize(
    ("raw", "said"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"temperature": 1e999}', "temperature"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "seed"),
        (b"[" * 10**6, "levels deep"),
        (b"[" + b"{}," * 2_000_000 + b"{}]", "objects and arrays"),
        (b'{"logit_bias": {' + b'"1":1,' * 300_000 + b'"1":1}}', "keys"),
        (b'{"prompt": [' + b"1," * 3_000_000 + b"1]}", "values"),
    ],
    ids=range(11),
)
def test_a_malformed_or_bloated_body_is_refused(raw, said):
    assert said in refusal(Api().send("POST", TEXT, raw))["message"]


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(value, dict | list) else 0


tricky = st.text('"\\{}[],:a', max_size=6)


@pytest.mark.slow
@examples(200)
@given(
    st.recursive(tricky, lambda inner: st.lists(inner) | st.dictionaries(tricky, inner)),
    st.integers(1, 9),
)
def test_the_scan_sees_structure_and_never_strings_however_it_is_chunked(value, chunk_bytes):
    raw = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "CHUNK_BYTES", chunk_bytes)
        patch.setattr(limits, "MAX_DEPTH", depth_of([value]))
        assert json_size.excess_of(raw) is None
        patch.setattr(limits, "MAX_DEPTH", depth_of([value]) - 1)
        assert "levels deep" in json_size.excess_of(raw)
