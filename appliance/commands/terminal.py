"""Shows progress and warnings as plain text, for the commands that do not serve."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import structlog

from appliance.system.progress import LABELS, Event, ProgressRenderer, describe

_RECORD_FIELDS = frozenset(vars(logging.makeLogRecord({})))


@contextlib.contextmanager
def plain_log() -> Iterator[None]:
    """Sends progress and warnings to standard error, and drops all other events."""
    structlog.configure(
        processors=[_drop_routine, ProgressRenderer(_as_text, on_terminal=sys.stderr.isatty())],
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    engine_log, relay = logging.getLogger("appliance"), _EngineRelay()
    level = engine_log.level
    engine_log.addHandler(relay)
    engine_log.setLevel(logging.INFO)
    try:
        yield
    finally:
        engine_log.removeHandler(relay)
        engine_log.setLevel(level)
        structlog.reset_defaults()


class _EngineRelay(logging.Handler):
    """An engine in this process logs through the standard library, with its fields as `extra`."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: value for name, value in vars(record).items() if name not in _RECORD_FIELDS}
        structlog.get_logger().log(record.levelno, record.getMessage(), **fields)


def _drop_routine(_logger: Any, method: str, event: Event) -> Event:
    if method in ("debug", "info") and not (event["event"] in LABELS and "share" in event):
        raise structlog.DropEvent
    return event


def _as_text(_logger: Any, method: str, event: Event) -> str:
    if event["event"] in LABELS:
        return describe(event)
    name = event.pop("event")
    return f"{method}: {name}: {', '.join(f'{field}={value}' for field, value in event.items())}"
