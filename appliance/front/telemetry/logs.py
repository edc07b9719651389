"""Turns everything that either process logs or prints into structured lines on standard error."""

import atexit
import contextlib
import io
import json
import logging
import os
import select
import sys
import threading
import traceback
from collections import deque
from functools import partial
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from appliance.errors import ConfigError
from appliance.system.progress import ProgressRenderer

MAX_TEXT_CHARACTERS = 2000
MAX_BACKLOG_LINES = 20_000
_FLUSH_SECONDS = 2
_SYSLOG_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def configure() -> None:
    """Sets the log up to write JSON lines, or a readable form on a terminal."""
    if structlog.is_configured():
        return
    writer = _Writer(sys.stderr.fileno())
    atexit.register(flush)
    renderer: Processor = structlog.processors.JSONRenderer()
    if _is_journal(sys.stderr.fileno()):
        renderer = partial(_with_priority, renderer)
    if on_terminal := sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer()
    else:
        sys.stderr = _StrayText()  # libraries, warnings and the interpreter all write there
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="timestamp"),
            _order_fields,
            _describe_exception,
            ProgressRenderer(renderer, on_terminal=on_terminal),
        ],
        logger_factory=lambda *_: writer,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda _kind, error, _trace: _crashed(error)
    threading.excepthook = lambda failure: _crashed(failure.exc_value)


def flush() -> None:
    """Gives a slow reader of the log a moment to take its last lines."""
    structlog.get_config()["logger_factory"]().flush()


def report_fatal(error: Exception) -> None:
    """Logs why the server gives up. Only the messages of our own errors are safe to log."""
    configure()
    if isinstance(error, ConfigError | OSError):
        structlog.get_logger().error("fatal", error=str(error))
    else:
        structlog.get_logger().error("fatal", error="a fault of the program", exc_info=error)


def relay_engine_line(line: bytes) -> None:
    """Logs a line of the engine's output, which is one of its own records or any other text."""
    log = structlog.get_logger().bind(process="engine")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if (
        isinstance(fields, dict)
        and "event" in fields
        and str(fields.get("level")) in _SYSLOG_PRIORITIES
    ):
        event, level = str(fields.pop("event")), fields.pop("level")
        own = {name: value for name, value in fields.items() if name not in ("self", "process")}
        getattr(log.bind(**own), level)(event)
    elif text := line.decode(errors="replace").rstrip():
        log.warning("output", text=text[:MAX_TEXT_CHARACTERS])


class _Writer:
    """Writes whole lines and never waits. Lines that the reader has no room for go to a thread."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._room = select.poll()
        self._room.register(descriptor, select.POLLOUT)
        self._backlog: deque[bytes] = deque()  # a line leaves it only once it is written
        self._dropped = 0
        self._changed = threading.Condition()

    def msg(self, line: str) -> None:
        data = f"{line}\n".encode(errors="replace")
        with self._changed:
            if not self._backlog and len(data) <= select.PIPE_BUF and self._room.poll(0):
                self._write(data)
            elif len(self._backlog) >= MAX_BACKLOG_LINES:
                self._dropped += 1
            else:
                self._backlog.append(data)
                if len(self._backlog) == 1:
                    threading.Thread(target=self._catch_up, daemon=True).start()

    debug = info = warning = error = critical = msg

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)

    def _catch_up(self) -> None:
        while True:
            self._write(self._backlog[0])
            with self._changed:
                if len(self._backlog) == 1 and self._dropped:
                    structlog.get_logger().warning("log_lines_dropped", count=self._dropped)
                    self._dropped = 0
                self._backlog.popleft()
                if not self._backlog:
                    self._changed.notify_all()
                    return

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk or a closed pipe stops no request
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:  # whoever shares the descriptor may have set O_NONBLOCK
                    select.select([], [self._descriptor], [])


class _StrayText(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.strip():
            structlog.get_logger().warning("output", text=text.strip()[:MAX_TEXT_CHARACTERS])
        return len(text)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # asyncio adds the repr of tasks and callbacks below its first line, arguments included.
        text = record.getMessage().strip()
        text = text.partition("\n")[0].partition("(")[0] if record.name == "asyncio" else text
        structlog.get_logger().log(
            min(max(record.levelno // 10 * 10, logging.INFO), logging.CRITICAL),
            "library_message",
            logger=record.name,
            text=text[:MAX_TEXT_CHARACTERS],
            exc_info=record.exc_info and record.exc_info[1],
        )


def _is_journal(descriptor: int) -> bool:
    """systemd names the journal's stream in a variable, which a redirected child inherits too."""
    status = os.fstat(descriptor)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def _with_priority(render: Processor, logger: Any, method: str, event: EventDict) -> str:
    """journald takes the prefix off the line, and stores it as the priority."""
    return f"<{_SYSLOG_PRIORITIES[event['level']]}>{render(logger, method, event)!s}"


def _crashed(error: BaseException | None) -> None:
    structlog.get_logger().error("crashed", exc_info=error)


def _order_fields(_logger: Any, _method: str, event: EventDict) -> EventDict:
    """Names the front unless the event names its process, and puts the common fields first."""
    return {"timestamp": None, "level": None, "process": "front", "event": None, **event}


def _describe_exception(_logger: Any, _method: str, event: EventDict) -> EventDict:
    """Logs an exception's type and stack, but not its message, which may quote a request."""
    error = event.pop("exc_info", None)
    error = sys.exception() if error is True else error
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, BaseException):
        frames = traceback.walk_tb(error.__traceback__)
        event["error_type"] = type(error).__qualname__
        event["stack"] = [f"{f.f_code.co_filename}:{n} {f.f_code.co_name}" for f, n in frames][-30:]
    return event
