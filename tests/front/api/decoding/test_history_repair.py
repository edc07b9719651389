"""Another provider's items or a tool's media in a history do not end a lenient conversation."""

import pytest

from appliance.front.api.jobs import conversation
from appliance.front.api.schemas import responses
from tests.front.api.scripted import Api, lenient, refusal, user

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lG"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/gif;base64,R0lG"}
CALL = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
CALLED = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
LONG_ID = "c1__thought__" + "A" * 2000
LEFT_OUT = " was left out here"


def assistant(content="", **more):
    return {"role": "assistant", "content": content, **more}


def tool(content, call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def result(output, **more):
    return {"type": "function_call_output", "output": output, **more}


def text(words, kind="text"):
    return {"type": kind, "text": words}


CHATS = [
    (user([text("See:"), IMAGE]), "content[].image_url", "See:\n[An image" + LEFT_OUT),
    (user([{"type": "input_audio", "input_audio": {}}]), "content[].input_audio", "[A recording"),
    (user([{"type": "file", "file": {"file_id": "f"}}]), "content[].file", "[A file" + LEFT_OUT),
    (user([{"type": "hologram"}]), "content[].hologram", "[An attachment" + LEFT_OUT),
    (user([text("Words.", "input_text")]), "content[].input_text", "Words."),
    ([assistant([text(None), text("Yes.")])], "content[].text", "assistant\nYes."),
    (user(["Words."]), "content[].string", "Words."),
    (user([{"type": "tool_result", "content": [text("7")]}]), "content[].tool_result", "7"),
    ([assistant(tool_calls=[CALLED]), tool([IMAGE])], "content[].image_url", "[An image"),
    ([assistant(tool_calls=[CALLED]), tool({"type": "sun"})], "content", '{"type":"sun"}'),
    (
        [assistant([{"type": "thinking", "thinking": "Hm.", "signature": "x"}, text("Yes.")])],
        "content[].thinking",
        "<think>\nHm.\n</think>\n\nYes.",
    ),
    (
        [assistant([{"type": "thinking", "thinking": [text("Hm.")]}, text("Yes.")])],
        "content[].thinking",
        "<think>\nHm.\n</think>\n\nYes.",
    ),
    (
        [assistant([{"type": "redacted_thinking", "data": "x"}, text("Yes.")])],
        "content[].redacted_thinking",
        "assistant\nYes.",
    ),
    (
        [assistant([{"type": "server_tool_use", "input": {}}, text("Yes.")])],
        "content[].server_tool_use",
        "assistant\nYes.",
    ),
    ([assistant("Yes.", reasoning={"text": "Hm."})], "reasoning", "<think>\nHm."),
    ([assistant(function_call=CALLED["function"])], "function_call", '{"name": "look"'),
    ([{"role": "function", "name": "look", "content": "Blue."}], "role", "Blue."),
    (
        [
            assistant(
                tool_calls=[{"id": "c1", "type": "custom", "custom": {"name": "sh", "input": "ls"}}]
            )
        ],
        "tool_calls[].custom",
        '{"input": "ls"}',
    ),
    (
        [assistant(tool_calls=[CALLED | {"function": {"name": "look", "arguments": {"n": 1}}}])],
        "tool_calls[].function.arguments",
        '{"n": 1}',
    ),
    (
        [assistant(tool_calls=[CALLED | {"id": LONG_ID}]), tool("Blue.", LONG_ID)],
        "tool_call_id",
        "Blue.",
    ),
]
INPUTS = [
    (user([INPUT_IMAGE]), "content[].input_image", "[An image" + LEFT_OUT),
    (user([{"type": "input_file", "file_id": "f"}]), "content[].input_file", "[A file"),
    ([CALL, result([INPUT_IMAGE], call_id="c1")], "output[].input_image", "[An image"),
    ([CALL, result({"n": 1}, call_id="c1")], "output", '{"n":1}'),
    ([CALL | {"caller": {"type": "program", "caller_id": "p"}}], "caller", '{"name": "look"'),
    (
        [assistant([{"type": "thinking", "thinking": "Hm."}, text("Yes.", "output_text")])],
        "content[].thinking",
        "Hm.\n</think>\n\nYes.",
    ),
    (
        [{"type": "reasoning", "content": [text("Hm.")]}, assistant("Yes.")],
        "content",
        "Hm.\n</think>",
    ),
    *(
        ([{"type": kind, "id": "x_1", "status": "completed"}, assistant("Yes.")], kind, "Yes.")
        for kind in ("web_search_call", "mcp_call", "compaction", "shell_call_output", "new_kind")
    ),
]


@pytest.mark.parametrize(
    ("route", "field", "history", "name", "shown"),
    [("chat", "messages", *case) for case in CHATS]
    + [("respond", "input", *case) for case in INPUTS],
)
def test_it_is_read_or_left_out_and_named(route, field, history, name, shown):
    api, fields = lenient(), {field: [*user("Hi"), *history, *user("And?")]}
    reply = getattr(api, route)(**fields)
    assert reply.status == 200, reply.text
    assert f"{field}[].{name}" in api.call.planning.ignored
    assert shown in api.prompt
    assert "R0lG" not in api.prompt
    assert refusal(getattr(Api(), route)(**fields))["param"].startswith(field)


def test_a_stored_conversation_keeps_the_note_and_a_strict_key_is_told_of_leniency():
    api = lenient()
    first = api.respond(input=user([INPUT_IMAGE])).json
    api.respond(previous_response_id=first["id"])
    assert LEFT_OUT in api.prompt
    assert "lenient" in refusal(Api().respond(input=user([INPUT_IMAGE])))["message"]


def test_a_reference_to_an_unknown_item_is_dropped():
    api, history = lenient(), [{"type": "item_reference", "id": "rs_1"}, *user("And?")]
    assert (api.respond(input=history).status, api.call.planning.ignored) == (
        200,
        ["input[].item_reference"],
    )
    assert refusal(Api().respond(input=history))["code"] == "item_not_found"


def test_a_result_with_no_call_id_answers_the_oldest_call_that_it_can():
    calls = [responses.CallItem(f"c{i}", name) for i, name in enumerate(["a", "b", "a", "b"])]
    stated = [{"name": "b"}, {"call_id": "c0"}, {}, {}, {}]
    results = [responses.ResultItem("Done.", **fields) for fields in stated]
    for items in ([*calls, *results], map(conversation.stored_form, [*calls, *results])):
        answered = [message.call_id for message in conversation.from_items(items, 0, None)[1:]]
        assert answered == ["c1", "c0", "c2", "c3", ""]
    assert Api().respond(input=[*user("Hi"), CALL, result("Blue.")]).status == 200


def test_the_items_of_a_turn_are_joined_once(monkeypatch):
    made, message = [], conversation.ChatMessage
    monkeypatch.setattr(
        conversation, "ChatMessage", lambda *parts: made.append(parts) or message(*parts)
    )
    pair = [responses.CallItem("c", "look"), responses.MessageItem("assistant", "So.")]
    (turn,) = conversation.from_items(pair * 100, 0, None)
    assert (turn.content, len(turn.calls), len(made)) == ("\n".join(["So."] * 100), 100, 1)
