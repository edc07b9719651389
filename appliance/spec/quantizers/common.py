"""Reads the keys that several quantizers write alike: group sizes, blocks and lists of modules."""

import re

from appliance.spec.formats import NOTHING, Rule
from appliance.spec.settings import Settings

# The first matches every linear module, and the second all but the output head. Neither matches an
# embedding.
LINEARS = "(?!.*embed)."
LAYERS = "(?!.*(embed|lm_head))."


def read_group(settings: Settings) -> int:
    """Returns the number of inputs that share a scale, or 0 if all of them do."""
    if settings.get("group_size", int) == -1:
        return 0
    return settings.count("group_size", multiple_of=32)


def read_block(settings: Settings, key: str) -> tuple[int, int]:
    """Returns the numbers of outputs and of inputs that share a scale."""
    rows, group = settings.get(key, tuple[int, int])
    if rows < 1 or group < 1 or group % 32:
        settings.refuse(key, "a block must span a multiple of 32 inputs")
    return rows, group


def any_of(settings: Settings, key: str, patterns: list[str]) -> str:
    """Joins the regular expressions that were found under `key` into one."""
    joined = "|".join(f"(?:{pattern})" for pattern in patterns) or NOTHING
    try:
        re.compile(joined)
    except re.error as error:
        settings.refuse(key, f"it has a bad regular expression ({error})")
    return joined


def left_out(settings: Settings, *keys: str) -> Rule:
    """Leaves the listed modules, and all inside them, at 16 bits. Names may have wildcards."""
    names = [name.strip(".") for key in keys for name in settings.get(key, list[str], [])]
    either = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    return Rule(None, pattern=rf"(?:.*\.)?(?:{either or NOTHING})\b")
