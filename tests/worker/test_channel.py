"""Which turns of the engine share a report."""

import contextlib
import os

import msgspec
import pytest
import zmq

from appliance.wire import Output, Report, Spawn, Start, Stats, ToFront
from appliance.worker.channel import Channel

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

    def __init__(self):
        self._steps = iter(STEPS)

    def turn(self):
        return Report(next(self._steps), Stats())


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
