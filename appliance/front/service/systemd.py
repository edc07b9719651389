"""Tells systemd the server's state. Without `$NOTIFY_SOCKET` it does nothing."""

import asyncio
import os
import socket

import structlog

_log = structlog.get_logger()


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        self._watchdog_seconds = (
            int(microseconds) / 1e6 if is_ours and microseconds.isdigit() else 0
        )

    def send(self, *assignments: str) -> None:
        if not self._address:
            return
        text = "\n".join(assignment.replace("\n", " ") for assignment in assignments)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(1)
                sender.sendto(text.encode(errors="replace"), self._address)
        except OSError as error:
            _log.warning("notify_failed", error=str(error))

    async def feed_watchdog(self) -> None:
        """Shows that the front's event loop is running. The supervisor watches the engine."""
        while self._address and self._watchdog_seconds:
            self.send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)
