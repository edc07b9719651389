"""Which requests use a helper, and what a client gets when the helper refuses or fails."""

import asyncio
import json
import threading

import pytest
from msgspec import msgpack

from appliance.front.api.jobs import grammars
from appliance.front.helpers.pool import HelperError
from appliance.front.helpers.queue import HELPERS as RUNNING_HELPERS
from appliance.front.helpers.queue import HelperQueue
from appliance.front.helpers.tasks import BuildGrammar
from appliance.front.tenancy.tenant import Tenant
from tests.front.api.scripted import HELPERS, Api, refusal, serve, user
from tests.support.serving import NAME

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]


@pytest.fixture
def tasks(monkeypatch):
    """Records the tasks that helpers are given."""
    given, run = [], HELPERS.run
    monkeypatch.setattr(HELPERS, "run", lambda task, *rest: given.append(task) or run(task, *rest))
    return given


def test_a_request_without_a_grammar_goes_to_no_helper(tasks):
    api = Api()
    loose = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    replies = [api.chat(), api.chat(tools=loose), api.complete(), api.respond()]
    assert ([reply.status for reply in replies], tasks) == ([200] * 4, [])


def test_unchanged_tools_are_built_once_for_each_key_and_salt(tasks):
    api, counts = Api(), []
    for fields in ({}, {"messages": user("More")}, {"key": "second"}, {"cache_salt": "s"}, {}):
        assert api.chat(tools=TOOLS, **fields).status == 200
        assert "city" in api.request.grammar.source
        counts.append(len(tasks))
    assert counts == [1, 1, 2, 3, 3]


def test_a_burst_of_one_grammar_is_not_built_for_each_request(tasks):
    api = Api()
    body = {"model": NAME, "messages": user("Hi"), "tools": TOOLS}

    async def main():
        async def send(_):
            pass

        await asyncio.gather(*(serve(api, "/v1/chat/completions", body, send) for _ in range(20)))

    asyncio.run(main())
    assert 1 <= len(tasks) <= RUNNING_HELPERS


def test_a_full_cache_takes_from_the_key_that_holds_most(tasks, monkeypatch):
    monkeypatch.setattr(grammars, "CACHE_BYTES", 5000)
    api = Api()
    for key, regex in [("second", "a"), *(("first", "b" * n) for n in range(1, 9))]:
        api.complete(key=key, structured_outputs={"regex": regex})
    api.complete(key="second", structured_outputs={"regex": "a"})
    assert len(tasks) == 9
    api.complete(structured_outputs={"regex": "b"})
    assert len(tasks) == 10


def test_a_grammar_that_is_slow_to_compile_never_reaches_the_engine(monkeypatch):
    monkeypatch.setattr(grammars, "PREPARATION_SECONDS", 0.5)
    monkeypatch.setattr(grammars, "MIN_HELPER_SECONDS", 0.5)
    api = Api()
    error = refusal(api.complete(structured_outputs={"regex": "(?i)" + r"[\S]" * 4000}))
    assert (error["code"], error["param"]) == ("invalid_schema", "structured_outputs")
    assert "too much processor time" in error["message"]
    assert not api.backend.requests
    assert api.complete(structured_outputs={"regex": "a+"}).status == 200
    assert api.request.grammar.trial_bytes > 0


@pytest.mark.parametrize(("cause", "tries"), [("crash", 2), ("memory", 1), ("stack", 1)])
def test_only_a_failure_that_would_repeat_is_remembered(monkeypatch, cause, tries):
    api, given = Api(), []

    def fail(task, *_):
        given.append(task)
        raise HelperError(cause)

    monkeypatch.setattr(HELPERS, "run", fail)
    assert [refusal(api.chat(tools=TOOLS))["param"] for _ in range(2)] == ["tools"] * 2
    assert len(given) == tries


def test_a_helper_that_cannot_start_is_the_servers_fault(monkeypatch):
    def fail(*_):
        raise BlockingIOError

    monkeypatch.setattr(HELPERS, "run", fail)
    reply = Api().chat(tools=TOOLS)
    assert (reply.status, reply.json["error"]["code"]) == (503, "helper_unavailable")


def test_keys_take_turns_at_the_helpers():
    class Blocking:
        release = threading.Event()

        def run(self, task, *_):
            return task.markers["quick"] or self.release.wait(60)

    async def main():
        def ask(key, quick):
            task = BuildGrammar(b"", 0, None, {"quick": quick})
            return queue.run(Tenant(key), task, msgpack.Decoder(), 1)

        queue = HelperQueue(Blocking())
        flood = [asyncio.create_task(ask("first", 0)) for _ in range(50)]
        await asyncio.sleep(0)
        assert await ask("second", 1) == 1
        assert not any(task.done() for task in flood)
        Blocking.release.set()
        await asyncio.gather(*flood)

    asyncio.run(main())


TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
UNIQUE = {"type": "object", "properties": {"tags": TAGS}, "required": ["tags"]}


def tagged(*tags):
    return json.dumps({"tags": tags})


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_breaks_a_checked_keyword_never_finishes(stream):
    api, fields = Api(), {"structured_outputs": {"json": UNIQUE}, "stream": stream}
    assert '"finish_reason":"stop"' in api.says(tagged("a", "b")).chat(**fields).text
    reply = api.says(tagged("a", "a")).chat(**fields)
    assert '"finish_reason":"stop"' not in reply.text
    assert (reply.events[-1] if stream else reply.json)["error"]["code"] == "schema_violation"
    assert "error" not in api.chat(**fields, max_tokens=5).text  # A cut answer is not checked.


def test_a_call_that_breaks_a_checked_keyword_is_never_done_or_stored():
    api = Api()
    tools = [{"type": "function", "name": "f", "parameters": UNIQUE, "strict": True}]
    call = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    good = api.says(call % tagged("a", "b")).respond(tools=tools, stream=True).events
    assert good[-1]["type"] == "response.completed"
    bad = api.says(call % tagged("a", "a")).respond(tools=tools, stream=True).events
    assert not [event for event in bad if event["type"].endswith(".done")]
    assert bad[-2]["code"] == "schema_violation"
    assert api.send("GET", f"/v1/responses/{bad[-1]['response']['id']}").status == 404
