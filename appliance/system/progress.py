"""Reports how far a download, a checksum or the loading of weights has come.

Progress is a log event with the fields `share` and `total_mib`, which is logged a few times a
second. `ProgressRenderer` draws it as a bar on a terminal, and drops most of the events elsewhere.
"""

import math
import shutil
import threading
import time
from collections.abc import Callable, MutableMapping
from typing import Any

from appliance.system.resources import MIB

LABELS = {
    "model_downloading": "Downloading",
    "model_verifying": "Computing checksums",
    "weights_loading": "Loading the weights",
}
REPORT_SECONDS = 0.25
LOG_SECONDS = 5
_BAR_WIDTH = 30
_REPLACE_PREVIOUS_LINE = "\x1b[F\x1b[K"

Event = MutableMapping[str, Any]


class Progress:
    """Counts the bytes of one task, which several threads may share."""

    def __init__(self, event: str, total_bytes: int) -> None:
        self._event, self._total_bytes = event, total_bytes
        self._done_bytes = 0
        self._reported_at = -REPORT_SECONDS
        self._lock = threading.Lock()

    def advance(self, size_bytes: int) -> None:
        import structlog  # a start that has nothing to report does without this import

        with self._lock:
            if not size_bytes or self._done_bytes >= self._total_bytes:
                return
            self._done_bytes += size_bytes
            share, now = min(self._done_bytes / self._total_bytes, 1), time.monotonic()
            if share == 1 or now - self._reported_at >= REPORT_SECONDS:
                self._reported_at = now
                share, total_mib = math.floor(1000 * share) / 1000, self._total_bytes // MIB
                structlog.get_logger().info(self._event, share=share, total_mib=total_mib)


class ProgressRenderer:
    """The last processor of a structlog pipeline. It passes every other event on to `render`."""

    def __init__(self, render: Callable[[Any, str, Event], Any], *, on_terminal: bool) -> None:
        self._render, self._on_terminal = render, on_terminal
        self._open_bar: str | None = None  # the event whose unfinished bar is the last line
        self._logged_at = time.monotonic()

    def __call__(self, logger: Any, method: str, event: Event) -> Any:
        name, share = event.get("event"), event.get("share")
        if name not in LABELS or not (isinstance(share, int | float) and 0 <= share <= 1):
            self._open_bar = None
            return self._render(logger, method, event)
        if self._on_terminal:
            start = _REPLACE_PREVIOUS_LINE if self._open_bar == name else ""
            self._open_bar = name if share < 1 else None
            columns = shutil.get_terminal_size().columns  # a line that wraps cannot be replaced
            return start + describe(event, min(_BAR_WIDTH, columns - 45))[: columns - 1]
        if share < 1 and time.monotonic() - self._logged_at < LOG_SECONDS:
            from structlog import DropEvent

            raise DropEvent
        self._logged_at = time.monotonic()
        return self._render(logger, method, event)


def describe(event: Event, bar_width: int = 0) -> str:
    """Returns a progress event as a line for people to read."""
    share, total_bytes = event["share"], event.get("total_mib", 0) * MIB
    bar = f"[{'#' * int(share * bar_width):-<{bar_width}}] " if bar_width > 0 else ""
    size = f" of {format_size(total_bytes)}" if total_bytes else ""
    return f"{LABELS[event['event']]:<20}{bar}{int(share * 100):3}%{size}"


def format_size(size_bytes: float) -> str:
    for unit, name in ((1024 * MIB, "GiB"), (MIB, "MiB")):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f} {name}"
    return f"{size_bytes / 1024:.1f} KiB"
