"""The engine process's sockets, and its main loop: receive, step, report."""

import os
import time
from typing import TYPE_CHECKING

import msgspec
import zmq

from appliance.system.process import ipc_address
from appliance.wire import Bundle, Output, Report, Request, Spawn, Stats, ToEngine, ToFront

if TYPE_CHECKING:
    from appliance.engine.core import EngineCore

_LINGER_MILLISECONDS = 5000  # for last words, when the front is slow to bind its socket
# A request must not wait for steps behind another key's, so a turn takes in all that has come. The
# front's queue bounds that; this only keeps steps going if messages come as fast as they are read.
_MESSAGES_A_TURN = 1 << 16
_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)


class Channel:
    """Starts ZeroMQ's threads, so it must come after the sandbox."""

    def __init__(self, spawn: Spawn) -> None:
        folder = os.open(spawn.runtime_folder, os.O_PATH)  # open for as long as the addresses count
        self._context = zmq.Context()
        self._requests = self._context.socket(zmq.PULL)
        self._requests.setsockopt(zmq.RCVHWM, 0)
        self._requests.bind(ipc_address(folder, spawn.inbox))
        self._reports = self._context.socket(zmq.PUSH)
        self._reports.connect(ipc_address(folder, spawn.outbox))
        self._intake = spawn.intake_descriptor
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToEngine).decode

    def send(self, message: ToFront) -> None:
        """Waits if the front has fallen a thousand messages behind."""
        self._reports.send(self._encode(message))

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MILLISECONDS)

    def serve(
        self, engine: "EngineCore", heartbeat_seconds: float, gather_seconds: float = 0
    ) -> None:
        """Never returns. Turns are reported even when idle, so the reports are the heartbeat too.

        Steps shorter than `gather_seconds` share a report, unless a sequence starts or ends.
        """
        requests = self._requests
        idle_milliseconds = max(1, round(heartbeat_seconds * 1000))
        report = Report([], Stats())
        gathered: list[Output] = []
        due = 0.0
        while True:
            for _ in range(_MESSAGES_A_TURN):
                if not requests.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    break
                if gathered:  # the next step may read a prompt, and be long
                    self.send(Report(gathered, report.stats))
                    gathered = []
                message = self._decode(requests.recv())
                self._note_intake(message)
                engine.receive(message)
            report = engine.step()
            now = time.monotonic()
            if now < due and report.outputs and engine.busy and all(map(_can_wait, report.outputs)):
                gathered += report.outputs
                continue
            self.send(Report(gathered + report.outputs, report.stats) if gathered else report)
            gathered, due = [], now + gather_seconds
            if not engine.busy:
                requests.poll(idle_milliseconds)
            elif not report.progressed or (not report.outputs and engine.awaits_compiler):
                requests.poll(1)  # it waits for a transfer or a grammar

    def _note_intake(self, message: ToEngine) -> None:
        """The front reads this once the engine is dead, so it cannot be a message."""
        if self._intake is not None and isinstance(message, Request | Bundle):
            first = message.first if isinstance(message, Bundle) else message
            os.pwrite(self._intake, (first.id + 1).to_bytes(8), 0)


def _can_wait(output: Output) -> bool:
    return bool(output.tokens) and output.start is None and output.finish is None
