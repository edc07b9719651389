"""The Responses API: its events, its items and its store."""

import pydantic
import pytest
from openai.types.responses import Response

from tests.front.api.scripted import EVENTS, Api, refusal, user
from tests.support.serving import NAME

TOOLS = [{"type": "function", "name": "look", "parameters": {"type": "object"}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n</tool_call>'
RICH = f"<think>\nHm.\n</think>\n\nI <look>.\n{CALL}\n{CALL}"
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}


def anonymous(node):
    if isinstance(node, list):
        return [anonymous(item) for item in node]
    if not isinstance(node, dict):
        return node
    changing = ("id", "call_id", "created_at", "completed_at")
    return {key: anonymous(value) for key, value in node.items() if key not in changing}


def test_events_come_in_order_and_build_the_response():
    events = Api().says(RICH).respond(tools=TOOLS, stream=True, **LOGPROBS).events
    EVENTS.validate_python(events)
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    thought = part("reasoning_text")
    call = item("function_call_arguments.delta", "function_call_arguments.done")
    assert [kind for i, kind in enumerate(kinds) if i == 0 or kind != kinds[i - 1]] == [
        *["created", "in_progress", *thought, *part("output_text")],
        *[*call, *call, "completed"],
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    deltas = [e for e in events if "delta" in e]
    texts = ["".join(e["delta"] for e in deltas if e["item_id"] == item["id"]) for item in output]
    assert texts == ["Hm.", "I <look>.", '{"at": "sky"}', '{"at": "sky"}']
    assert texts == [item.get("arguments") or item["content"][0]["text"] for item in output]
    scored = "".join(entry["token"] for entry in output[1]["content"][0]["logprobs"])
    assert scored.rstrip() == "I <look>."  # Its last token also has the newline before the call.


def test_streamed_equals_whole_wherever_the_reply_is_cut():
    api = Api().says(RICH)
    for limit in range(1, len(api.backend.script) + 1, 3):
        fields = {"tools": TOOLS, "max_output_tokens": limit, **LOGPROBS}
        api.backend.step = 1
        whole = api.respond(**fields).json
        Response.model_validate(whole)
        api.backend.step = 1 + limit % 5
        last = api.respond(**fields, stream=True).events[-1]
        assert anonymous(last["response"]) == anonymous(whole)
        if limit < len(api.backend.script):
            assert last["type"] == "response.incomplete"
            assert whole["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("stop", [None, "t?!", "k\n<x", ["tt?", "é!", " 🍣?"]])
@pytest.mark.parametrize(
    ("before", "text", "after"),
    [
        ("", "tt é 🍣 t", ""),
        ("", "a <tool_call> <t", ""),
        ("<think>t</think>\n\n", "tt 🍣\n", ""),
        ("<think>k</think>", "k", f"\n{CALL}"),
    ],
)
def test_logprobs_are_those_of_the_text_whatever_is_held_back(before, text, after, stop):
    api = Api()
    api.backend.script = api.model.spell(before + text + after) + api.model.encode("</s>")
    output = api.respond(tools=TOOLS, stop=stop, **LOGPROBS).json["output"]
    (part,) = [item["content"][0] for item in output if item["type"] == "message"]
    assert part["text"] == text
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]) == text.encode()


def test_the_sdks_stream_helper_parses_a_format():
    class Pet(pydantic.BaseModel):
        legs: int

    api = Api().says('{"legs": 4}')
    with api.sdk.responses.stream(model=NAME, input="A pet.", text_format=Pet) as stream:
        assert stream.get_final_response().output_parsed == Pet(legs=4)
    assert "legs" in api.request.grammar.source


def test_three_ways_to_continue_make_the_prompt_that_chat_makes():
    api = Api().says(RICH)
    first = api.respond(tools=TOOLS, instructions="Not carried over.").json
    calls = first["output"][2:]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "blue"}
        for call in calls
    ]
    references = [{"type": "item_reference", "id": first["output"][0]["id"]}]
    references += [{"id": item["id"]} for item in first["output"][1:]]
    prompts = set()
    for fields in (
        {"input": results, "previous_response_id": first["id"]},
        {"input": [*user("Hi"), *first["output"], *results]},
        {"input": [*user("Hi"), *references, *results]},
    ):
        assert api.respond(tools=TOOLS, **fields).status == 200
        prompts.add(api.prompt)

    function = {"name": "look", "arguments": '{"at": "sky"}'}
    turn = {"role": "assistant", "reasoning": "Hm.", "content": "I <look>."}
    turn["tool_calls"] = [{"id": call["call_id"], "function": function} for call in calls]
    answers = [{"role": "tool", "tool_call_id": c["call_id"], "content": "blue"} for c in calls]
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    api.chat(messages=[*user("Hi"), turn, *answers], tools=tools)
    assert prompts == {api.prompt}


def test_a_response_belongs_to_its_key():
    api = Api()
    first = api.respond(stream=True).events[-1]["response"]
    path = f"/v1/responses/{first['id']}"
    assert [api.send(method, path, key="second").status for method in ("GET", "DELETE")] == [
        404,
        404,
    ]
    error = refusal(api.respond(key="second", previous_response_id=first["id"]))
    assert error["code"] == "previous_response_not_found"
    assert "Send the whole" in error["message"]
    reference = [{"id": first["output"][0]["id"]}]
    assert refusal(api.respond(key="second", input=reference))["param"] == "input[0].id"
    assert api.send("GET", path).json == first
    assert refusal(api.send("GET", f"{path}?stream=true"))["param"] == "stream"


def test_a_conversation_outlives_the_deletion_of_its_start():
    api = Api()
    first = api.sdk.responses.create(model=NAME, input="Locker 41.")
    second = api.sdk.responses.create(model=NAME, input="And?", previous_response_id=first.id)
    api.sdk.responses.delete(first.id)
    assert api.send("GET", f"/v1/responses/{first.id}").status == 404
    assert refusal(api.respond(input=[{"id": first.output[0].id}]))["code"] == "item_not_found"
    api.respond(previous_response_id=second.id)
    assert "Locker 41." in api.prompt


@pytest.mark.parametrize(("store_mib", "store"), [(0, None), (0, True), (1, False)])
def test_what_is_not_stored_says_so(store_mib, store):
    api = Api(store_mib=store_mib)
    response = api.respond(store=store).json
    assert response["store"] is False
    assert api.send("GET", f"/v1/responses/{response['id']}").status == 404


def test_a_response_too_large_for_the_store_says_so():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "x" * 2**20}]}
    assert Api("llama3").respond(input=[thought, *user("Hi")]).json["store"] is False


def test_a_turn_outlives_a_parent_that_is_deleted_while_it_is_generated():
    api = Api()
    first = api.respond(input="Locker 41.").json
    second = api.respond(input="Key 7.", previous_response_id=first["id"]).json

    def delete_both(batches):
        for response in (first, second):
            assert stored._store.delete("first", response["id"])
        return batches

    stored = next(r for r in api.router.routes if r.path.endswith("{id}")).endpoint.__self__
    api.backend.edit = delete_both
    third = api.respond(input="And?", previous_response_id=second["id"]).json
    prompt, api.backend.edit = api.prompt, lambda batches: batches
    api.respond(previous_response_id=third["id"])
    assert api.prompt.startswith(prompt)
    assert "Locker 41." in prompt


@pytest.mark.parametrize("route", ["compact", "input_tokens"])
def test_the_routes_that_are_not_here_are_not_found(route):
    assert Api().post(f"/v1/responses/{route}", input="Hi").status == 404
