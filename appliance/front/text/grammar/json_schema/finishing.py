"""Simplifies string and number alternatives, once all of their keywords are known."""

from contextlib import suppress
from itertools import pairwise

from msgspec.structs import replace

from appliance.front.text.errors import UnenforceableError
from appliance.front.text.grammar.json_schema.alternatives import NUMBERS, Alternative
from appliance.front.text.grammar.json_schema.numbers import NumberSet
from appliance.front.text.grammar.json_schema.strings import StringTerminals
from appliance.front.text.grammar.terminal_probe import TerminalProbe

MAX_LISTED_MULTIPLES = 256


def finished_scalar(
    found: Alternative, strings: StringTerminals, probe: TerminalProbe
) -> list[Alternative]:
    """Splits an alternative into non-empty ones that llguidance can compile."""
    if found.kind == "string":
        return finished_string(found, strings)
    if found.kind not in NUMBERS or found.constants is not None:
        return [found]
    parts = []
    for low, high in pairwise([None, *sorted(found.excluded), None]):
        part = replace(found, excluded=())
        part = part if low is None else part.above((low, True))
        parts += _finished_range(part if high is None else part.below((high, True)), probe)
    return parts


def finished_string(found: Alternative, strings: StringTerminals) -> list[Alternative]:
    try:
        return [] if strings.is_empty(found) else [found]
    except UnenforceableError:  # The combination of its patterns is too complex.
        return [replace(found, patterns=()).leaving_out("pattern")]


def _finished_range(found: Alternative, probe: TerminalProbe) -> list[Alternative]:
    numbers = NumberSet(found)
    if numbers.is_empty():
        return []
    if numbers.has_endings():
        return [found]
    if listed := numbers.listed(MAX_LISTED_MULTIPLES):
        return [Alternative(found.kind, listed, left_out=found.left_out)]
    with suppress(UnenforceableError):
        if (schema := numbers.integer_schema()) and not probe.has_no_value(schema):
            return [found]
    return [replace(found, divisors=()).leaving_out("multipleOf")]
