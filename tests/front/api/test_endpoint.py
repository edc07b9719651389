"""A failed generation raises in the SDK, and every generation is closed however it ends."""

import asyncio
import threading

import openai
import pytest

from appliance.front.errors import ApiError
from appliance.wire import Output
from tests.front.api.scripted import EVENTS, Api, refusal, serve, user
from tests.support.serving import NAME

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK warns about /v1/completions.

BODIES = {
    "/v1/chat/completions": {"model": NAME, "messages": user("Hi")},
    "/v1/completions": {"model": NAME, "prompt": "Hi"},
    "/v1/responses": {"model": NAME, "input": "Hi"},
}
FAILURES = {
    "raised": (ApiError(503, "The engine died.", code="engine_died"), 503, "engine_died"),
    "reported": ([Output(0, finish="error", error="died of NaN")], 500, "engine_error"),
}


def create(api, path, **fields):
    resources = {"chat": api.sdk.chat.completions, "completions": api.sdk.completions}
    return resources.get(path.split("/")[2], api.sdk.responses).create(**BODIES[path], **fields)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("path", BODIES)
def test_a_failure_is_raised_by_the_sdk_whole_or_streamed(path, failure):
    api, (ending, status, code) = Api(), FAILURES[failure]
    api.backend.edit = lambda batches: [batches[0], ending]
    with pytest.raises(openai.APIStatusError) as raised:
        create(api, path)
    assert raised.value.status_code == status
    assert api.backend.generation.closed

    stream = create(api, path, stream=True)
    assert next(stream)
    with pytest.raises(openai.APIError, match="died"):
        list(stream)
    assert api.backend.generation.closed
    assert (api.call.http.error_code, api.call.reply.completion_tokens) == (code, 1)


def test_a_failed_response_ends_with_both_events_and_is_not_stored():
    api = Api()
    api.backend.edit = lambda batches: [batches[0], FAILURES["raised"][0]]
    events = api.respond(stream=True).events
    EVENTS.validate_python(events)
    error, failed = events[-2:]
    assert (error["type"], error["code"]) == ("error", error["error"]["code"])
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["output"][0]["status"] == "incomplete"
    assert api.send("GET", f"/v1/responses/{failed['response']['id']}").status == 404


@pytest.mark.parametrize("path", BODIES)
def test_a_grammars_rejection_comes_before_the_200(path):
    api = Api()
    api.backend.edit = lambda _: [[Output(0, finish="rejected", error="unclosed group")]]
    error = refusal(api.post(path, **BODIES[path], stream=True, structured_outputs={"regex": "a"}))
    assert error["param"] == "structured_outputs"
    assert "unclosed group" in error["message"]
    assert api.backend.generation.closed


@pytest.mark.parametrize("waits_for", ["verdict", "token", "client"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_cancelled_handler_closes_its_generation(path, stream, waits_for):
    api = Api()
    body = BODIES[path] | {"stream": stream, "structured_outputs": {"regex": ".*"}}
    api.backend.edit = lambda batches: [*batches[: 0 if waits_for == "verdict" else 2], None]

    async def send(message):
        if waits_for == "client":
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(serve(api, path, body, send))
        while api.backend.generation is None:
            await asyncio.sleep(0.001)
        assert not api.backend.generation.closed
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert api.backend.generation.closed
    assert api.call.reply.prompt_tokens > 0


@pytest.mark.parametrize("path", BODIES)
def test_all_that_one_read_returns_goes_out_in_one_send(path):
    api, sent = Api().says("One, two and three."), []
    api.backend.edit = lambda batches: [[output for batch in batches for output in batch]]

    async def send(message):
        sent.append(message.get("body", b""))

    asyncio.run(serve(api, path, BODIES[path] | {"stream": True}, send))
    assert sum(b'"O' in data or b'"."' in data for data in sent[:-1]) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_echoed_off_the_event_loop(monkeypatch, stream):
    api, threads = Api(), []
    tokenizer = type(api.model.text.tokenizer)
    monkeypatch.setattr(
        tokenizer, "decode", lambda *_: threads.append(threading.current_thread().name) or ""
    )
    assert api.complete(prompt=[50] * 3000, echo=True, n=2, stream=stream).status == 200
    assert [name.rpartition("_")[0] for name in threads] == ["render"] * 2


def test_templating_and_tokenizing_are_off_the_event_loop(monkeypatch):
    api, threads = Api(), []
    prompt = api.model.text.prompt_builder.prompt
    monkeypatch.setattr(
        api.model.text.prompt_builder,
        "prompt",
        lambda *given: threads.append(threading.current_thread().name) or prompt(*given),
    )
    api.chat()
    api.chat(messages=user("x" * 3_000_000))
    assert [name.rpartition("_")[0] for name in threads] == ["plan", "plan-large"]
