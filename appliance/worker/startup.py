"""The engine's side of the socket over which it talks to the front while it starts."""

import os
import sys
import time
from typing import TypeVar

import msgspec

from appliance.wire import Passage, Phase, Spawn

_T = TypeVar("_T")
_RENEWAL_SECONDS = 1  # a phase that is announced again sooner than this is not sent again


class FrontSocket:
    """The socket is the engine's standard input. Each message is a line of JSON."""

    def __init__(self) -> None:
        self.spawn = _receive(Spawn)
        self._phase: Phase | None = None
        self._sent_at = 0.0

    def announce(self, phase: Phase) -> None:
        """The write is not buffered, so the front learns of the phase even if it crashes."""
        now = time.monotonic()
        if phase != self._phase or now - self._sent_at >= _RENEWAL_SECONDS:
            self._phase, self._sent_at = phase, now
            os.write(sys.stdin.fileno(), msgspec.json.encode(phase) + b"\n")

    def passages(self) -> list[Passage]:
        """Waits for the sanity check's passages, which the front sends once it has a tokenizer."""
        return _receive(list[Passage])


def _receive(kind: type[_T]) -> _T:
    return msgspec.json.decode(sys.stdin.buffer.readline(), type=kind)
