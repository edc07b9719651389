"""Measures a JSON text without decoding it, so that a body can be refused before that cost."""

from itertools import accumulate
from typing import NamedTuple

from appliance.front import limits

CHUNK_BYTES = 1 << 17  # No call on a chunk of this size holds the GIL for long.
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{}[],:'))
DEPTH_CHANGE = dict(zip(b"{[]}", (1, 1, -1, -1), strict=True))


class JsonSize(NamedTuple):
    """The nesting depth of a JSON text, and the counts of what it holds."""

    depth: int = 0
    containers: int = 0
    keys: int = 0
    values: int = 0

    def excess(self) -> str | None:
        if self.depth > limits.MAX_DEPTH:
            return f"JSON may nest at most {limits.MAX_DEPTH} levels deep"
        if self.containers > limits.MAX_CONTAINERS:
            return f"JSON may hold at most {limits.MAX_CONTAINERS} objects and arrays"
        if self.keys > limits.MAX_KEYS:
            return f"JSON may hold at most {limits.MAX_KEYS} keys"
        if self.values > limits.MAX_VALUES:
            return f"JSON may hold at most {limits.MAX_VALUES} values"
        return None


def text_bytes(raw: bytes) -> int:
    """Returns an upper bound on the memory that the strings of a JSON text take once decoded.

    One wide character makes Python store every character of its string in four bytes. Data URLs
    are checked one by one, so that an emoji in a message does not multiply the size of the images.
    """
    if _is_narrow(raw):
        return len(raw)
    narrow_bytes = end = 0
    for _ in range(limits.MAX_IMAGES):
        start = raw.find(b'"data:image/', end + 1)
        if start < 0 or (end := raw.find(b'"', start + 1)) < 0:
            break
        is_whole_string = b"\\" not in (raw[start - 1 : start], raw[end - 1 : end])
        if is_whole_string and _is_narrow(raw[start:end]):
            narrow_bytes += end - start
    return narrow_bytes + 4 * (len(raw) - narrow_bytes)


def _is_narrow(raw: bytes) -> bool:
    return raw.isascii() and (b"\\" not in raw or b"\\u" not in raw)


def excess_of(raw: bytes) -> str | None:
    """Returns a message about the limit that the JSON exceeds, or None if it exceeds none."""
    return size_of(raw).excess()


def size_of(raw: bytes) -> JsonSize:
    """Counts what a JSON text holds, and stops as soon as a limit is exceeded."""
    size = JsonSize()
    depth = containers = keys = values = 0
    in_string = False
    carried = b""
    for start in range(0, len(raw), CHUNK_BYTES):
        chunk = carried + raw[start : start + CHUNK_BYTES]
        if in_string and b'"' not in chunk and b"\\" not in chunk:
            continue  # Most chunks of a body with images are skipped here.
        chunk = chunk.replace(b"\\\\", b"")
        carried = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.replace(b'\\"', b"").translate(None, NOT_STRUCTURE).split(b'"')
        structure = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        keys += structure.count(b":")
        values += structure.count(b",")
        brackets = structure.translate(None, b",:")
        containers += brackets.count(b"{") + brackets.count(b"[")
        depths = list(accumulate(map(DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        size = JsonSize(max(depths), containers, keys, values)
        if size.excess() or depth < 0:  # The decoder also stops at an unmatched bracket.
            break
    return size
