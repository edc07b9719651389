"""The X-Ignored header, which names what was dropped from a lenient key's request."""

from collections.abc import Iterable
from urllib.parse import quote

MAX_HEADER_BYTES = 1024  # nginx takes 4 KiB of headers in all from an upstream
MAX_NAME_CHARACTERS = 80
_PLAIN = "[]$/:#=@*"  # beside letters, digits and _.-~


def ignored_header(names: Iterable[str]) -> bytes:
    """Each name once, percent-encoded. A cut name ends in "...", and a cut list in "+N more"."""
    distinct = dict.fromkeys(names)
    room = MAX_HEADER_BYTES - len(f"+{len(distinct)} more")
    shown: list[str] = []
    for name in distinct:
        text = quote(name[:MAX_NAME_CHARACTERS], _PLAIN, errors="replace") or '""'
        text += "..." if len(name) > MAX_NAME_CHARACTERS else ""
        room -= len(text) + len(", ")
        if room < 0:
            shown.append(f"+{len(distinct) - len(shown)} more")
            break
        shown.append(text)
    return ", ".join(shown).encode()
