"""The benchmarks' server and client, with small defaults that suit a test."""

import psutil

from benchmarks import server
from benchmarks.server import (
    COMMAND,
    KEY,
    NAME,
    OTHER_KEY,
    SMALL_MODEL,
    Client,
    Reply,
    eventually,
    free_port,
    toml,
)

__all__ = [
    "COMMAND",
    "KEY",
    "NAME",
    "OTHER_KEY",
    "SMALL_MODEL",
    "SMALL_REVISION",
    "Client",
    "Reply",
    "Server",
    "eventually",
    "free_port",
    "is_gone",
    "toml",
]

SMALL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


class Server(server.Server):
    """A server on one CPU thread with small caches. A folder is taken to hold random weights."""

    def __init__(self, source=SMALL_MODEL, /, **tables):
        is_trained = source == SMALL_MODEL
        defaults = {
            "model": {"revision": SMALL_REVISION} if is_trained else {"sanity_check": False},
            "engine": {"device": "cpu", "threads": 1, "max_running": 32},
            "cache": {"device_mib": 256, "host_mib": 64},
        }
        merged = {table: values | tables.get(table, {}) for table, values in defaults.items()}
        super().__init__(source, **tables | merged)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
