"""The front's side of the socket over which an engine reports the phases of its start."""

import contextlib
import socket
from collections.abc import Sequence

import msgspec

from appliance.wire import Passage, Phase, Spawn

FIRST_PHASE = Phase("loading its libraries")
_MAX_LINE_BYTES = 64 << 10


class StartupSocket:
    """`engine_end` becomes the engine's standard input. Each message is a line of JSON."""

    def __init__(self) -> None:
        self._socket, self.engine_end = socket.socketpair()
        self._partial_line = b""
        self.phase = FIRST_PHASE

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Spawn | Sequence[Passage]) -> None:
        with contextlib.suppress(OSError):  # the engine's exit is noticed elsewhere
            self._socket.sendall(msgspec.json.encode(message) + b"\n")

    def read_phase(self) -> bool:
        """Updates `phase`, and returns whether the engine has announced one since the last call."""
        data = self._partial_line
        with contextlib.suppress(BlockingIOError, ConnectionError):
            data += self._socket.recv(1 << 20, socket.MSG_DONTWAIT)
        *lines, rest = data.split(b"\n")
        self._partial_line = rest[-_MAX_LINE_BYTES:]
        if not lines:
            return False
        try:
            self.phase = msgspec.json.decode(lines[-1], type=Phase)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False  # the phase before it then runs into its deadline
        return True

    def close(self) -> None:
        self._socket.close()
