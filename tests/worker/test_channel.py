"""Short steps share a report, and a mangled message harms no other request."""

import contextlib
import os

import msgspec
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.wire import (
    Output,
    Report,
    Request,
    Sampling,
    Spawn,
    Start,
    Stats,
    StepStats,
    ToEngine,
    ToFront,
)
from appliance.worker.channel import Channel
from tests.engine.rig import Rig, words

STEPS = [
    [Output(0, [1], start=Start(0, 0.0))],
    [Output(0, [2])],
    [Output(0, [3])],
    [Output(0, [4]), Output(1)],  # a grammar has compiled
    [Output(0, [5])],
    [Output(0, [6], finish="length")],
]


class Scripted:
    busy = True
    awaits_compiler = awaits_pixels = False

    def __init__(self):
        self._steps = iter(STEPS)

    def step(self):
        outputs = next(self._steps)
        token = outputs[0].tokens[0]
        sizes = {"a": (token, 0)} if token in (2, 3) else None
        return Report(outputs, Stats(), steps=[StepStats(0.0, 1, 0, token)], tenant_bytes=sizes)


@pytest.mark.parametrize(
    ("gather_seconds", "expected"),
    [(0, [[1], [2], [3], [4], [5], [6]]), (600, [[1], [2, 3, 4], [5, 6]])],
)
def test_only_plain_tokens_wait_and_none_is_lost(tmp_path_factory, gather_seconds, expected):
    folder = tmp_path_factory.mktemp("ipc")
    with zmq.Context() as context, context.socket(zmq.PULL) as front:
        front.bind(f"ipc://{folder}/out")
        channel = Channel(Spawn(None, os.getpid(), str(folder), "in", "out", ()))
        with contextlib.closing(channel), contextlib.suppress(StopIteration):
            channel.serve(Scripted(), 1, gather_seconds)
        front.setsockopt(zmq.RCVTIMEO, 30_000)
        reports = [msgspec.msgpack.decode(front.recv(), type=ToFront) for _ in expected]
    assert [[t for output in r.outputs for t in output.tokens] for r in reports] == expected
    assert [[step.decode_tokens for step in report.steps] for report in reports] == expected
    assert [r.tenant_bytes for r in reports if r.tenant_bytes][-1] == {"a": (3, 0)}


REQUEST = msgspec.msgpack.encode(
    Request(
        50, [3] * 20, 6, Sampling(logit_bias={2: 1.0}), 2, (4,), 1, 2, True, None, "a", "b", 0, 17
    )
)
EDITS = st.tuples(st.integers(0, len(REQUEST) - 1), st.integers(0, 255))


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(EDITS, min_size=1, max_size=2))
def test_a_mangled_request_does_not_decode_or_harms_no_other(edits):
    data = bytearray(REQUEST)
    for place, byte in edits:
        data[place] = byte
    try:
        message = msgspec.msgpack.decode(data, type=ToEngine)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return
    rig = Rig(context=256, device=20)
    bystander = rig.ask(words(20, 1), 5)
    sampling = msgspec.structs.asdict(message.sampling)
    fields = msgspec.structs.asdict(message)
    del fields["id"], fields["sampling"]
    rig.ask(**fields, **{name: sampling[name] for name in ("temperature", "top_k", "logit_bias")})
    rig.run()
    rig.check_answer(bystander)
