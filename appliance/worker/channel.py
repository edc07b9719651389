"""The engine process's sockets, and the loop that turns the engine between them."""

import os
from typing import TYPE_CHECKING

import msgspec
import zmq

from appliance.process import ipc_address
from appliance.wire import Spawn, ToEngine, ToFront

if TYPE_CHECKING:
    from appliance.engine.loop import Engine

_LINGER_MILLISECONDS = 5000  # for last words, when the front is slow to bind its socket
_MESSAGES_A_TURN = 256  # a flood of requests does not hold the running ones up
_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)


class Channel:
    """Starts ZeroMQ's threads, so it must come after the sandbox."""

    def __init__(self, spawn: Spawn) -> None:
        folder = os.open(spawn.runtime_folder, os.O_PATH)  # open for as long as the addresses count
        self._context = zmq.Context()
        self._requests = self._context.socket(zmq.PULL)
        self._requests.bind(ipc_address(folder, spawn.inbox))
        self._reports = self._context.socket(zmq.PUSH)
        self._reports.connect(ipc_address(folder, spawn.outbox))
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToEngine).decode

    def send(self, message: ToFront) -> None:
        """Waits if the front has fallen a thousand messages behind."""
        self._reports.send(self._encode(message))

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MILLISECONDS)

    def serve(self, engine: "Engine", heartbeat_seconds: float) -> None:
        """Never returns. Every turn is reported, so the reports are also the heartbeat."""
        requests = self._requests
        idle_milliseconds = max(1, round(heartbeat_seconds * 1000))
        while True:
            for _ in range(_MESSAGES_A_TURN):
                if not requests.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    break
                engine.receive(self._decode(requests.recv()))
            report = engine.turn()
            self.send(report)
            if not engine.busy:
                requests.poll(idle_milliseconds)
            elif not report.progressed:
                requests.poll(1)  # it waits for a transfer or a grammar
