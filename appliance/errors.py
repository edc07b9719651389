"""The errors that the front and the engine share."""

import re

MAX_CAUSE_CHARACTERS = 400


class ConfigError(Exception):
    """The config, the key file or the model cannot be served. The exit status is 78.

    The message is one line that says what is wrong, where, and what to do.
    """


def cause_of(error: str) -> str:
    """Shortens an llguidance error, and removes the quoted grammar that the client never wrote."""
    # llguidance catches its own panics, and the known ones are all caused by size.
    if error.startswith("panic"):
        return "it is too large or too complex for the grammar compiler"
    if error.startswith("NoExtension"):
        return "no text can match it"
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d* \||\^)", line)]
    cause = re.sub(r"at \d+\(\d+\): |<non-verbose/>", "", " ".join(lines)).strip()
    half = MAX_CAUSE_CHARACTERS // 2  # The reason may come before or after a quoted pattern.
    return cause if len(cause) <= 2 * half else f"{cause[:half]} ... {cause[-half:]}"
