"""A request does not wait for steps behind another tenant's messages."""

import contextlib
import os

import msgspec
import zmq

from appliance.wire import Request, Spawn
from appliance.worker.channel import Channel


class OneTurn:
    def __init__(self):
        self.owners = []

    def receive(self, request):
        self.owners.append(request.owner)

    def step(self):
        raise StopIteration


def test_a_turn_takes_in_all_that_has_come(tmp_path_factory):
    spawn = Spawn(None, os.getpid(), str(tmp_path_factory.mktemp("ipc")), "in", "out", ())
    owners, engine = ["a"] * 3000 + ["b"], OneTurn()
    with contextlib.closing(Channel(spawn)) as channel:
        # Within one process a message has arrived once it is sent.
        channel._requests.bind("inproc://front")
        with channel._context.socket(zmq.PUSH) as front:
            front.connect("inproc://front")
            for number, owner in enumerate(owners):
                request = Request(number, [1], 1, owner=owner)
                front.send(msgspec.msgpack.encode(request), zmq.NOBLOCK)
            with contextlib.suppress(StopIteration):
                channel.serve(engine, 1)
    assert engine.owners == owners
