"""What a request makes the front hold counts against a limit, and against its tenant's share."""

import contextlib
import gc
import tracemalloc

import pytest

from appliance.fair_share import FairLimit
from appliance.front.errors import ApiError
from appliance.front.http.reply import SLICE_BYTES
from appliance.front.tenancy.memory import RequestMemory
from appliance.front.tenancy.tenant import Tenant
from tests.front.api.scripted import Api, user
from tests.front.http.rig import Rig, post, read_reply
from tests.support.serving import eventually

LARGE = 1 << 20


def limited(capacity, reserve):
    return {"bodies": FairLimit(capacity, reserve)}


def opened(limits, name):
    return RequestMemory(limits, Tenant(name))


def fits(memory, size_bytes):
    with contextlib.suppress(ApiError):
        memory.hold(size_bytes)
        return True
    return False


def test_a_key_that_fills_the_limit_leaves_room_for_another_until_it_ends():
    limit = limited(100, 100)
    first, again, other = (opened(limit, key) for key in "aab")
    assert [fits(first, 60), fits(again, 40), fits(again, 1)] == [True, True, False]
    assert [fits(other, 30), fits(other, 100)] == [True, False]
    first.release()
    first.hold(1000)  # a thread may still be working for it
    assert fits(again, 30)


def test_a_request_that_is_alone_may_grow_past_the_limit_and_give_memory_back():
    limit = limited(100, 10)
    alone, later = opened(limit, "a"), opened(limit, "a")
    assert [fits(alone, 90), fits(alone, 90), fits(later, 1)] == [True, True, False]
    alone.hold(-150)
    assert fits(later, 70)


class Counting(Api):
    """`held` is what the last request had counted when it ended, and `peak` the most."""

    def __init__(self):
        super().__init__("qwen_xml", store_mib=16)
        router = self.router

        async def counted(scope, receive, send):
            def hold(size_bytes):
                self.held += size_bytes
                self.peak = max(self.peak, self.held)

            self.held = self.peak = 0
            self.call.memory.hold = self.call.memory.hold_tokens = hold
            await router(scope, receive, send)

        self.router = counted


def test_a_stored_response_counts_while_it_is_sent():
    api = Counting()
    tools = [{"type": "function", "name": "f", "description": "z" * LARGE}]
    stored = api.respond(tools=tools, tool_choice="none").json["id"]
    assert api.held > 3 * LARGE  # the response repeats its tools
    assert api.send("GET", f"/v1/responses/{stored}").status == 200
    assert api.held > LARGE


def test_a_stored_history_counts_while_it_is_continued():
    api = Counting()
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "z" * LARGE}]}
    stored = api.respond(input=[thought, *user("Hi")]).json["id"]
    assert api.respond(previous_response_id=stored).status == 200
    assert api.held > LARGE


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"client_metadata": {"a": [[]] * 20_000}}),
        ("/v1/completions", {"prompt": ["a" * 4000] * 10}),
        ("/v1/completions", {"prompt": "a" * 4000, "n": 100, "echo": True}),
        ("/v1/completions", {"prompt": "a", "n": 100, "logprobs": 20}),
        ("/tokenize", {"prompt": "a" * 200_000, "return_token_strs": True}),
    ],
)
def test_what_a_small_body_grows_into_counts(path, fields):
    api = Counting()
    messages = {"messages": user("Hi")} if "chat" in path else {}
    assert api.post(path, **messages, **fields).status == 200
    assert api.held > LARGE


def test_a_stream_gives_back_what_its_client_has_read():
    api = Counting().says("a" * 1000)
    api.backend.step = 200
    assert api.chat(stream=True, logprobs=True, top_logprobs=20).status == 200
    assert api.peak > 20 * api.held


@pytest.mark.parametrize("ending", ["answered", "refused", "abandoned"])
def test_an_ended_request_is_freed_without_a_garbage_collection(tmp_path, request, ending):
    paths = {"answered": "/echo", "refused": "/refuse", "abandoned": "/wait"}
    sent = post(paths[ending], b'"a"' + b" " * 8 * LARGE)
    with Rig(tmp_path) as rig:
        gc.disable()
        request.addfinalizer(gc.enable)
        tracemalloc.start()
        request.addfinalizer(tracemalloc.stop)
        with rig.connect() as client:
            client.sendall(sent)
            assert eventually(lambda: rig.running) if ending == "abandoned" else read_reply(client)
        assert eventually(lambda: rig.calls)
        assert eventually(lambda: tracemalloc.get_traced_memory()[0] < LARGE, 10)


def test_an_unread_reply_is_not_copied_into_the_connections_buffer(tmp_path):
    with Rig(tmp_path) as rig, rig.connect() as client:
        client.sendall(post("/echo", b"x" * 12 * LARGE))
        assert eventually(lambda: rig.http.connections)
        (connection,) = rig.http.connections
        assert eventually(lambda: not connection._writable.is_set())
        assert connection._transport.get_write_buffer_size() <= 3 * SLICE_BYTES
