"""Connects the front to one engine process, for its messages, its log output and its exit."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from appliance.front.ipc.launcher import MAX_LINE_BYTES, EngineProcess, unusable_folder
from appliance.front.telemetry.logs import relay_engine_line
from appliance.system.process import ipc_address
from appliance.wire import Failed, Pixels, ToEngine, ToFront

MAX_MESSAGE_BYTES = 1 << 30
_MESSAGES_PER_TURN = 64
_EVENTS, _READABLE, _NO_WAIT = zmq.EVENTS, int(zmq.POLLIN), int(zmq.NOBLOCK)


class EngineLink:
    """Calls `deliver` with each message, and sets `exited` when the process has ended."""

    def __init__(
        self, child: EngineProcess, folder_descriptor: int, deliver: Callable[[ToFront], None]
    ) -> None:
        self.child = child
        self.exited = asyncio.Event()
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToFront).decode
        self._validate = msgspec.msgpack.Decoder(ToEngine).decode
        self._inbox_address = ipc_address(folder_descriptor, child.spawn.inbox)
        self._context = zmq.Context()
        self._reports = self._context.socket(zmq.PULL)
        self._reports.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        try:
            self._reports.bind(ipc_address(folder_descriptor, child.spawn.outbox))
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise unusable_folder(
                child.spawn.runtime_folder, os.strerror(error.errno or 0)
            ) from None
        self._requests = self._context.socket(zmq.PUSH)
        self._requests.setsockopt(
            zmq.SNDHWM, 0
        )  # admission limits the queue, so a send never waits
        self._reports_descriptor = self._reports.fileno()
        self._loop.add_reader(self._reports_descriptor, self.read_messages)
        self._loop.call_soon(self.read_messages)
        self._partial_line = b""
        self._loop.add_reader(child.output, self._read_output)
        self._pidfd: int | None = None
        # If the kernel or this Python has no pidfds, the end of the output shows the exit.
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(child.process.pid)
            self._loop.add_reader(self._pidfd, self._on_exit)

    def connect(self) -> None:
        """Call it once the engine is ready: by then it has bound its socket."""
        spawn = self.child.spawn
        if not Path(spawn.runtime_folder, spawn.inbox).exists():  # ZeroMQ would wait for it
            raise FileNotFoundError(f"its socket was removed from {spawn.runtime_folder}")
        self._requests.connect(self._inbox_address)

    def send(self, message: ToEngine) -> None:
        """Raises for an invalid message, which would otherwise end the engine and every request."""
        data = self._encode(message)
        is_pixels = isinstance(message, Pixels)  # these are too large to copy twice more
        if not is_pixels:
            self._validate(data)
        # The socket refuses only if the engine is gone, and then every request is about to fail.
        with contextlib.suppress(zmq.Again):
            self._requests.send(data, _NO_WAIT, copy=not is_pixels)

    def read_messages(self) -> None:
        """ZeroMQ's descriptor is edge-triggered, so this reads until nothing is left."""
        reports = self._reports
        for _ in range(_MESSAGES_PER_TURN):
            if reports.closed or not reports.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                return
            try:
                message = self._decode(reports.recv(_NO_WAIT))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                message = Failed("it sent a message that does not decode", bad_config=False)
            self._deliver(message)
        self._loop.call_soon(self.read_messages)

    async def close(self) -> str:
        """Ends the process, frees everything, and returns how it ended."""
        process = self.child.process
        self.child.kill()
        try:
            # A process that is stuck in a driver cannot be killed, so this may wait for long.
            while process.poll() is None:
                await asyncio.sleep(0.01)
        finally:
            while self._read_output():
                pass
            for descriptor in (self._reports_descriptor, self.child.output):
                self._loop.remove_reader(descriptor)
            self._context.destroy(linger=0)
            self.child.close()
            if self._pidfd is not None:
                self._loop.remove_reader(self._pidfd)
                os.close(self._pidfd)
            spawn = self.child.spawn
            for name in (spawn.inbox, spawn.outbox):
                Path(spawn.runtime_folder, name).unlink(missing_ok=True)
        if process.returncode >= 0:
            return f"it exited with status {process.returncode}"
        hint = ", perhaps for lack of memory" if process.returncode == -signal.SIGKILL else ""
        number = -process.returncode
        return f"it was ended by signal {number} ({signal.strsignal(number)}){hint}"

    def _on_exit(self) -> None:
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
        self.exited.set()

    def _read_output(self) -> bool:
        try:
            data = os.read(self.child.output, MAX_LINE_BYTES)
        except BlockingIOError:
            return False
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if not data or len(self._partial_line) > MAX_LINE_BYTES:
            lines.append(self._partial_line)
            self._partial_line = b""
        for line in lines:
            relay_engine_line(line)
        if not data:
            self._loop.remove_reader(self.child.output)
            if self._pidfd is None:
                self._on_exit()
        return bool(data)
