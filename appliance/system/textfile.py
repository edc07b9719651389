"""Reads the text files that an operator writes: UTF-8, with or without a byte order mark."""

import os
from pathlib import Path

from appliance.errors import ConfigError

MAX_BYTES = 16 << 20
# Pasting from a web page, or joining two files, can leave these invisible characters in a line.
ODD_SPACES = "\u00a0\u200b\u202f\u3000\ufeff"


def read_lines(path: Path, what: str) -> list[str]:
    return [line.strip(" \t" + ODD_SPACES) for line in read_text(path, what).split("\n")]


def read_text(path: Path, what: str) -> str:
    """Returns the file's text with Unix line ends. `what` names the file in an error."""
    not_utf8 = "not UTF-8; save it as UTF-8"
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{what} {path} is over {MAX_BYTES >> 20} MiB; is it the right file?")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{what} {path}, line {line}: {not_utf8}") from None
    if "\0" in text:  # UTF-16 with no byte order mark decodes as UTF-8, with NULs
        raise ConfigError(f"{what} {path} is {not_utf8}")
    if not text and path.is_fifo():
        raise ConfigError(f"{what} {path} is a pipe that nothing writes to; make it a file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _open_without_waiting(path: str, flags: int) -> int:
    """A plain open would wait forever on a pipe that has no writer."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor
