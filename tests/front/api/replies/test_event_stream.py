"""A waiting stream sends keep-alives, and the SDK ignores them."""

import asyncio

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from appliance.front.api.replies import event_stream
from appliance.front.api.replies.event_stream import COMMENT, EventStream
from appliance.wire import Output
from tests.front.api.scripted import Api, Generation, user
from tests.support.serving import NAME

PATIENCE = 0.005
LOOK = {"name": "look", "parameters": {"type": "object"}, "strict": False}
SAID = '<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


@pytest.fixture(autouse=True)
def slow_engine(monkeypatch):
    """Delays each output for so long that a keep-alive is due before it."""
    read = Generation.read

    async def slowly(self):
        for _ in range(3):
            await asyncio.sleep(PATIENCE)
        return await read(self)

    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", PATIENCE)
    monkeypatch.setattr(Generation, "read", slowly)


def slow_api():
    api = Api().says(SAID)
    api.backend.step = 5
    return api


def test_a_chat_gets_empty_chunks_before_its_first_token_and_while_reasoning_is_hidden():
    api, tools = slow_api(), [{"type": "function", "function": LOOK | {"strict": True}}]
    chunks = api.chat(stream=True, include_reasoning=False).events
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    begun = next(i for i, delta in enumerate(deltas) if delta)
    assert begun > 0
    assert deltas[begun : begun + 2] == [{"role": "assistant", "content": ""}, {}]

    ask = {"model": NAME, "messages": user("Hi"), "tools": tools, "n": 2, "logprobs": True}
    with api.sdk.chat.completions.stream(**ask) as stream:
        choices = stream.get_final_completion().choices
    for choice in choices:
        assert (choice.message.role, choice.message.content) == ("assistant", "So.")
        assert [call.function.arguments for call in choice.message.tool_calls] == ["{}"]
        assert len(choice.logprobs.content) == len(api.backend.script)


def test_a_completion_gets_empty_chunks_for_a_choice_that_still_runs():
    choices = [chunk["choices"][0] for chunk in Api().complete(stream=True, n=2).events]
    assert choices[0] == {"index": 0, "text": "", "logprobs": None, "finish_reason": None}
    for index in range(2):
        own = [choice for choice in choices if choice["index"] == index]
        assert "".join(choice["text"] for choice in own) == "Hello there"
        assert own[-1]["finish_reason"] == "stop"


def test_a_response_gets_snapshots_that_agree_with_its_other_events():
    api, tools = slow_api(), [{"type": "function", **LOOK}]
    events = api.respond(stream=True, tools=tools).events
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    texts, counts = [], set()
    for event in events:
        texts += [""] * (event["type"] == "response.output_item.added")
        if "delta" in event:
            texts[-1] += event["delta"]
        if event["type"] == "response.in_progress":
            items = event["response"]["output"]
            counts.add(len(items))
            assert texts == [
                it["content"][0]["text"] if "content" in it else it["arguments"] for it in items
            ]
    assert counts == {0, 1, 2, 3}
    with api.sdk.responses.stream(model=NAME, input="Hi", tools=tools) as stream:
        assert stream.get_final_response().output_text == "So."


def test_a_refusal_that_comes_after_the_first_keep_alive_is_an_event():
    api = Api()
    api.backend.edit = lambda _: [[Output(0, finish="rejected", error="too hard")]]
    reply = api.chat(stream=True, structured_outputs={"regex": "a+"})
    assert (reply.status, reply.events[-1]["error"]["code"]) == (200, "invalid_schema")


def test_a_reply_that_a_thread_uses_is_left_alone_and_nothing_follows_the_last_write():
    class Reply:
        def opening(self):
            return b"first"

    async def run():
        sent = []

        async def send(message):
            sent.append(message.get("body"))

        with EventStream(send, Reply()) as stream:
            await stream.write(b"")
            await stream.during(asyncio.sleep(4 * PATIENCE))
            await stream.write(b"last", last=True)
        await asyncio.sleep(4 * PATIENCE)
        return sent

    status, first, *between, last = asyncio.run(run())
    assert (status, first, set(between), last) == (None, b"first", {COMMENT}, b"last")
