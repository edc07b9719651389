"""Tells systemd the server's state. Without `$NOTIFY_SOCKET` it does nothing."""

import asyncio
import os
import re
import socket

import structlog


def notify(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        text = "\n".join(assignment.replace("\n", " ") for assignment in assignments)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(1)
                sender.sendto(text.encode(errors="replace"), re.sub("^@", "\0", address))
        except OSError as error:
            structlog.get_logger().warning("notify_failed", error=str(error))


async def feed_watchdog() -> None:
    """Shows that the front's event loop is running. The supervisor watches the engine."""
    is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    while is_ours and microseconds.isdigit() and int(microseconds):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 3)
