"""The engine process's sockets, and its main loop: receive, step, report."""

import os
import time
from typing import TYPE_CHECKING

import msgspec
import zmq

from appliance.system.process import ipc_address
from appliance.wire import Bundle, Report, Request, Spawn, ToEngine, ToFront

if TYPE_CHECKING:
    from appliance.engine.core import EngineCore

_LINGER_MILLISECONDS = 5000  # lets `Failed` arrive even if the front is slow to bind its socket
# Each turn of the loop reads all waiting messages, so that no request waits for steps behind other
# tenants' messages. This limit only keeps steps going if messages come as fast as they are read.
_MESSAGES_A_TURN = 1 << 16
# Pixels end the wait as they arrive, but a transfer or a compilation may be under way too.
_PIXELS_POLL_MILLISECONDS = 5
_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)


class Channel:
    """Connects to the front. It starts ZeroMQ's threads, so create it after the sandbox."""

    def __init__(self, spawn: Spawn) -> None:
        folder = os.open(spawn.runtime_folder, os.O_PATH)  # The addresses need it to stay open.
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
        """Runs the engine for ever. It reports even when idle, which is the heartbeat.

        Steps shorter than `gather_seconds` share a report, unless a sequence starts or ends.
        """
        requests = self._requests
        idle_milliseconds = max(1, round(heartbeat_seconds * 1000))
        gathered: list[Report] = []
        due = 0.0
        while True:
            for _ in range(_MESSAGES_A_TURN):
                if not requests.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    break
                if gathered:  # The next step may prefill a prompt, and take long.
                    self.send(_merged(gathered))
                    gathered = []
                message = self._decode(requests.recv())
                self._note_intake(message)
                engine.receive(message)
            report = engine.step()
            now = time.monotonic()
            gathered.append(report)
            if now < due and engine.busy and _can_wait(report):
                continue
            self.send(_merged(gathered))
            gathered, due = [], now + gather_seconds
            if not engine.busy:
                requests.poll(idle_milliseconds)
            elif not report.progressed or (not report.outputs and engine.awaits_compiler):
                requests.poll(1)  # It waits for a transfer or a grammar.
            elif engine.awaits_pixels and not (report.steps or engine.is_computing):
                requests.poll(_PIXELS_POLL_MILLISECONDS)

    def _note_intake(self, message: ToEngine) -> None:
        """Records the last request that was read, in a file that the front reads after a crash."""
        if self._intake is not None and isinstance(message, Request | Bundle):
            first = message.first if isinstance(message, Bundle) else message
            os.pwrite(self._intake, (first.id + 1).to_bytes(8), 0)


def _can_wait(report: Report) -> bool:
    """A report can wait if all that it has are further tokens of sequences that go on."""
    if not report.outputs or report.wanted_pixels:
        return False
    return all(each.tokens and not (each.start or each.finish) for each in report.outputs)


def _merged(reports: list[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    sizes = (report.tenant_bytes for report in reversed(reports))
    return msgspec.structs.replace(
        reports[-1],
        outputs=[output for report in reports for output in report.outputs],
        progressed=True,
        steps=[step for report in reports for step in report.steps],
        admitted=[event for report in reports for event in report.admitted],
        preempted=[sequence for report in reports for sequence in report.preempted],
        tenant_bytes=next((each for each in sizes if each is not None), None),
    )
