"""Tests admission, and how the engine's outputs reach their requests."""

import asyncio
import contextlib
import types
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.config import Config, Policy
from appliance.front.call import HttpCall, HttpRecord
from appliance.front.errors import ApiError
from appliance.front.ipc.engine_client import MAX_ROUND_SECONDS, EngineClient
from appliance.front.telemetry.metrics import Metrics
from appliance.front.tenancy import ratelimit
from appliance.front.tenancy.tenant import Tenant
from appliance.wire import (
    Abort,
    Bundle,
    Output,
    Pixels,
    PixelsWanted,
    Ready,
    Report,
    Request,
    Score,
    Start,
    Stats,
    ToFront,
)
from tests.front.loop import in_a_loop


def attached(**limits):
    tables = {"model": {"source": "none"}, "auth": {"keys_file": "none"}}
    config = msgspec.convert({**tables, "engine": {"max_running": 2}, "limits": limits}, Config)
    engine_client, sent = EngineClient(config, Metrics("0", "toy")), []
    engine_client.attach(Ready("cpu", "reference", 64, 64, 0), sent.append)
    return engine_client, sent


def unbundled(sent):
    return [r for each in sent for r in (each.requests() if isinstance(each, Bundle) else [each])]


def submit(engine_client, *choices, tokens=3, call=None):
    requests = [Request(0, [1] * tokens, 8, choices=count) for count in choices or (1,)]
    return engine_client.submit(requests, call or HttpCall())


@in_a_loop
async def test_outputs_reach_their_own_request_numbered_from_zero():
    engine_client, sent = attached()
    first, second = submit(engine_client), submit(engine_client, 2, 1)
    assert [request.id for request in unbundled(sent)] == [0, 1, 3]
    engine_client.route([Output(n, [10 + n], finish="stop") for n in (3, 0, 1, 2, 99)])
    assert [(o.sequence, o.tokens) for o in await first.read()] == [(0, [10])]
    assert [(o.sequence, o.tokens) for o in await second.read()] == [
        (2, [13]),
        (0, [11]),
        (1, [12]),
    ]
    assert await first.read() == await second.read() == []


@in_a_loop
async def test_bare_tokens_of_one_sequence_are_joined_and_no_others():
    engine_client, _ = attached()
    generation, start, score = submit(engine_client, 3), Start(0, 0.0), Score(-1.0, [])
    engine_client.route([Output(0), Output(0, [1], start=start), Output(0, [2]), Output(1, [3])])
    engine_client.route([Output(1, [4, 5]), Output(1, [6], finish="stop")])
    engine_client.route([Output(2, [7], [score]), Output(2, [8], [score])])
    assert await generation.read() == [
        Output(0),
        Output(0, [1, 2], start=start),
        Output(1, [3, 4, 5]),
        Output(1, [6], finish="stop"),
        Output(2, [7], [score]),
        Output(2, [8], [score]),
    ]


@pytest.mark.parametrize("streams", [1, 300])
def test_many_streams_get_their_tokens_in_rounds_but_an_end_at_once(monkeypatch, streams):
    now = [100.0]
    clock = types.SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr("appliance.front.ipc.engine_client.time", clock)

    async def step(outputs):
        """Routes the outputs. Returns the readers, and the indexes of those that woke at once."""
        readers = [asyncio.create_task(generation.read()) for generation in generations]
        await asyncio.sleep(0)
        now[0] += 0.004
        with mock.patch.object(asyncio.get_running_loop(), "call_later") as step.later:
            engine_client.route(outputs)
        await asyncio.sleep(0)
        return readers, [n for n, reader in enumerate(readers) if reader.done()]

    async def scenario():
        generations.extend(submit(engine_client) for _ in range(streams))
        assert len((await step([Output(n, [1]) for n in range(streams)]))[1]) == streams
        last = Output(0, [2], finish="stop" if streams > 1 else None)
        readers, served = await step([last, *(Output(n, [2]) for n in range(1, streams))])
        assert served == [0]
        assert step.later.call_count == (streams > 1)
        for (seconds, run_round), _ in step.later.call_args_list:
            assert seconds == pytest.approx(MAX_ROUND_SECONDS - 0.004)
            run_round()  # even if the engine reports nothing more
        assert [output.tokens for (output,) in await asyncio.gather(*readers)] == [[2]] * streams

    (engine_client, _), generations = attached(), []
    asyncio.run(scenario())


@in_a_loop
async def test_stop_and_close_abort_at_once_and_only_what_still_runs():
    engine_client, sent = attached()
    generation = submit(engine_client, 3)
    engine_client.route([Output(0, [5]), Output(1, [6], finish="length")])
    generation.stop(0)
    engine_client.route([Output(0, [7])])
    assert [output.tokens for output in await generation.read()] == [[6]]
    generation.close()
    generation.close()
    assert sent[1:] == [Abort([0]), Abort([2])]


@in_a_loop
async def test_a_cancelled_reader_aborts_from_its_finally():
    engine_client, sent = attached()

    async def stream():
        with contextlib.closing(submit(engine_client)) as generation:
            await generation.read()

    task = asyncio.create_task(stream())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert sent[-1] == Abort([0])


@in_a_loop
async def test_the_queue_is_bounded_in_sequences_and_all_or_none_are_admitted():
    engine_client, sent = attached(max_waiting=1)
    first = submit(engine_client, 2)
    with pytest.raises(ApiError) as refusal:
        submit(engine_client, 1, 1)
    assert (refusal.value.status, refusal.value.headers, len(sent)) == (
        429,
        {"Retry-After": "1"},
        1,
    )
    first.close()
    submit(engine_client, 100)  # it is admitted when it is alone, or it could never run


@in_a_loop
async def test_the_queue_is_bounded_in_tokens_until_a_prompt_has_been_read():
    engine_client, _ = attached(max_waiting_tokens=10)
    submit(engine_client, tokens=8)
    with pytest.raises(ApiError, match="queue_full"):
        submit(engine_client, tokens=8)
    engine_client.route([Output(0, [1], start=Start(0, 0.0))])
    submit(engine_client, tokens=8).close()
    submit(engine_client, tokens=8)


@pytest.mark.parametrize("limits", [{"max_waiting": 6}, {"max_waiting_tokens": 24}])
@in_a_loop
async def test_a_full_queue_refuses_the_key_that_holds_the_most_before_tokenizing(limits):
    engine_client, sent = attached(**limits)
    flood, other = HttpCall(Tenant("flood")), HttpCall(Tenant("other", Policy(share=3)))
    submit(engine_client, *[1] * 8, call=flood)
    with pytest.raises(ApiError, match="queue_full"):
        engine_client.check_room(flood)
    engine_client.check_room(other)
    submit(engine_client, call=other)
    assert [request.share for request in unbundled(sent)] == [1] * 8 + [3]


@in_a_loop
async def test_a_body_as_large_as_one_just_refused_is_refused_untokenized():
    engine_client, _ = attached(max_waiting_tokens=10_000)
    large, small = (HttpCall(http=HttpRecord(body_bytes=size)) for size in (30_000, 3000))
    waiting = submit(engine_client, tokens=7000, call=large)
    engine_client.check_room(large)
    with pytest.raises(ApiError, match="queue_full"):
        submit(engine_client, tokens=7000, call=large)
    with pytest.raises(ApiError, match="queue_full"):
        engine_client.check_room(large)
    engine_client.check_room(small)
    waiting.close()
    engine_client.check_room(large)


@pytest.fixture
def limited(monkeypatch):
    """Makes a call whose tenant has 100 tokens a minute, on a clock that stands still."""
    monkeypatch.setattr(ratelimit, "monotonic", lambda: 0)
    call = HttpCall()
    call.tenant.rate_limiter.apply(Policy(tokens_per_minute=100))
    return call


def tokens_left(call):
    return int(call.tenant.rate_limiter.tokens.headers()["x-ratelimit-remaining-tokens"])


@in_a_loop
async def test_a_token_rate_is_charged_the_uncached_prompt_and_the_output_read_or_not(limited):
    engine_client, _ = attached()
    generation = submit(engine_client, 2, tokens=50, call=limited)
    assert tokens_left(limited) == 100 - 50 - 2 * 8
    engine_client.route([Output(choice, [1, 2], start=Start(32, 0.0)) for choice in (0, 1)])
    assert tokens_left(limited) == 100 - 18 - 2 * 8
    generation.close()
    generation.close()
    assert tokens_left(limited) == 100 - 18 - 2 * 2


@pytest.mark.parametrize(("leaves", "admitted"), [(False, 5), (True, 9)])
@in_a_loop
async def test_concurrent_or_abandoned_requests_pass_a_token_rate_by_one(limited, leaves, admitted):
    engine_client, _ = attached()
    for _ in range(admitted):
        generation = submit(engine_client, tokens=12, call=limited)
        if leaves:
            generation.close()
    for refused in (engine_client.check_room, lambda call: submit(engine_client, call=call)):
        with pytest.raises(ApiError, match="rate_limit_exceeded"):
            refused(limited)


@in_a_loop
async def test_a_request_that_the_engine_lost_costs_no_tokens(limited):
    engine_client, _ = attached()
    submit(engine_client, tokens=50, call=limited)
    engine_client.lose_engine(first_unread_id=1)
    assert tokens_left(limited) == 100


@in_a_loop
async def test_a_lost_engine_fails_open_requests_after_their_tokens_and_replays_none():
    engine_client, _ = attached()
    unfinished, finished = submit(engine_client), submit(engine_client)
    engine_client.route([Output(0, [1]), Output(1, [2], finish="stop")])
    engine_client.lose_engine(first_unread_id=2)
    with pytest.raises(ApiError, match="restarting"):
        submit(engine_client)
    sent = []
    engine_client.attach(Ready("cpu", "reference", 64, 64, 0), sent.append)
    assert len(await unfinished.read()) == len(await finished.read()) == 1
    with pytest.raises(ApiError, match="engine_error"):
        await unfinished.read()
    assert await finished.read() == sent == []


@in_a_loop
async def test_only_a_request_that_the_lost_engine_never_read_may_be_sent_again():
    engine_client, _ = attached()
    read, partly_read, unread = [submit(engine_client, *choices) for choices in ([2], [1, 1], [1])]
    engine_client.route([Output(2, [1], finish="stop")])
    await partly_read.read()
    engine_client.lose_engine(first_unread_id=3)
    outcomes = []
    for generation in (read, partly_read, unread):
        with pytest.raises(ApiError) as failure:
            await generation.read()
        outcomes.append((failure.value.status, failure.value.code, failure.value.headers))
    lost = (500, "engine_error", {"x-should-retry": "false"})
    assert outcomes == [lost, lost, (503, "restarting", {"Retry-After": "1"})]


@pytest.mark.parametrize(("load_seconds", "expected"), [(0, 1), (45, 35), (600, 60)])
def test_a_restart_is_expected_to_take_as_long_as_the_last_load(
    monkeypatch, load_seconds, expected
):
    clock = types.SimpleNamespace(monotonic=mock.Mock(side_effect=[0, load_seconds, 1000, 1010]))
    monkeypatch.setattr("appliance.front.ipc.engine_client.time", clock)
    engine_client, _ = attached()
    engine_client.lose_engine(first_unread_id=0)
    with pytest.raises(ApiError) as refusal:
        engine_client.ready()
    assert refusal.value.headers == {"Retry-After": str(expected)}


@in_a_loop
async def test_a_request_is_ended_at_its_deadline():
    engine_client, sent = attached(request_seconds=0.01)
    with pytest.raises(ApiError, match="request_timeout"):
        await submit(engine_client).read()
    assert sent[-1] == Abort([0])


@in_a_loop
async def test_unread_outputs_are_bounded(monkeypatch):
    monkeypatch.setattr("appliance.front.ipc.generation.MAX_UNREAD_OUTPUTS", 10)
    engine_client, sent = attached()
    generation = submit(engine_client)
    engine_client.route([Output(0, [1])] * 100)
    (joined,) = await generation.read()
    assert (sent[-1], len(joined.tokens)) == (Abort([0]), 11)
    with pytest.raises(ApiError, match="slow_reader"):
        await generation.read()


async def ask_for_tiles(engine_client, *tiles):
    wanted = [PixelsWanted(0, tile) for tile in tiles]
    engine_client.receive(Report([], Stats(), wanted_pixels=wanted))
    for _ in range(3):
        await asyncio.sleep(0)


@in_a_loop
async def test_pixels_are_sent_while_any_choice_runs_and_their_decoding_ends_with_the_request():
    engine_client, sent = attached()
    slow = asyncio.get_running_loop().create_future()

    async def pixels(tile):
        return await slow if tile == 0 else bytes([tile])

    generation = engine_client.submit([Request(0, [1], 8, choices=2)], HttpCall(), pixels)
    generation.stop(0)
    await ask_for_tiles(engine_client, 0, 7)
    generation.close()
    await ask_for_tiles(engine_client, 8)
    assert sent[1:] == [Abort([0]), Pixels(0, 7, b"\7"), Abort([1])]
    assert slow.cancelled()


@pytest.mark.parametrize(
    ("error", "code"), [(ApiError(400, "Broken."), "invalid_request"), (KeyError, "internal_error")]
)
@in_a_loop
async def test_a_request_whose_pixels_cannot_be_made_fails_and_is_aborted(error, code):
    engine_client, sent = attached()
    pixels = mock.AsyncMock(side_effect=error)
    generation = engine_client.submit([Request(0, [1], 8)], HttpCall(), pixels)
    await ask_for_tiles(engine_client, 0)
    assert sent[1:] == [Abort([0])]
    with pytest.raises(ApiError, match=code):
        await generation.read()


REPORT = msgspec.msgpack.encode(
    Report([Output(0, [1], [Score(-1.0, [(1, -1.0)])], Start(0, 0.1), "stop", "why")], Stats())
)


@pytest.mark.slow
@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, len(REPORT)), st.binary(max_size=3)), max_size=3))
def test_a_mangled_report_is_refused_or_harmless(edits):
    data = bytearray(REPORT)
    for place, replacement in edits:
        data[place : place + 1] = replacement

    async def deliver():
        engine_client, _ = attached()
        mangled, bystander = submit(engine_client), submit(engine_client)
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            message = msgspec.msgpack.decode(data, type=ToFront)
            engine_client.route([output for output in message.outputs if output.sequence != 1])
        mangled.close()
        engine_client.route([Output(1, [7], finish="stop")])
        return await bystander.read()

    assert asyncio.run(deliver()) == [Output(0, [7], finish="stop")]
