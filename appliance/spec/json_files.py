"""Reads a checkpoint's small JSON files, and names the file in any error."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from appliance.errors import ConfigError

T = TypeVar("T")


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None


def decode(file: Path, source: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(source, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None


def read_optional(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if there is no such file."""
    return decode(file, read_bytes(file), dict[str, Any]) if file.exists() else {}
