"""Writes the numbers of an alternative as a terminal, in decimal and in scientific notation.

Every run of digits has a limit, so a number always ends, and is finite as a 64-bit float.
"""

import functools
import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import count

from appliance.front.text.grammar.json_schema.alternatives import Alternative, Bound, exact
from appliance.front.text.grammar.json_schema.keywords import Number
from appliance.front.text.grammar.json_schema.ranges import digit_regex, one_of
from appliance.front.text.grammar.json_schema.schema import to_json

WHOLE_DIGITS = 78  # A 256-bit integer has that many.
FRACTION_DIGITS = 24  # JavaScript writes a float with up to 22.
# A step's multiples are recognized by their last digits if there are this few endings.
MAX_ENDINGS = 1000
MAX_DIVISOR = 4096  # The automaton of llguidance has a state for each remainder.
LARGEST_EXACT = 2**53 - 1  # llguidance holds bounds as 64-bit floats.
SMALLEST_FLOAT, LARGEST_FLOAT = exact(math.ulp(0)), exact(sys.float_info.max)
ANY_FRACTION = rf"(?:\.[0-9]{{1,{FRACTION_DIGITS}}})?"
# Where no bound but zero matters, a mantissa may have any size, as in 15e3.
ANY_MANTISSA = rf"(?:0|[1-9][0-9]{{0,{WHOLE_DIGITS - 1}}}){ANY_FRACTION}[eE][+-]?[0-9]{{1,2}}"
NOT_WHOLE = r"/-?[0-9]+\.0*[1-9][0-9]*|.*[eE]-0*[1-9].*/"


class NumberSet:
    """The numbers from `low` to `high` that are multiples of `step`. None means no such limit."""

    def __init__(self, found: Alternative) -> None:
        self._is_integer = found.kind == "integer"
        self._fractional = found.fractional
        steps = [*map(exact, found.divisors), *[Fraction(1)] * self._is_integer]
        self.step = _common_multiple(steps) if steps else None
        self.low = found.low and self._inclusive(found.low, 1)
        self.high = found.high and self._inclusive(found.high, -1)

    def is_empty(self) -> bool:
        if self._fractional and self.step is not None and self.step.denominator == 1:
            return True
        if self.low is None or self.high is None:
            return False
        is_whole = self.low == self.high and self.low.denominator == 1
        return self.low > self.high or (self._fractional and is_whole)

    def listed(self, most: int) -> tuple[Number, ...] | None:
        """Returns all the numbers, if there are at most `most`."""
        if self.low is None or self.high is None or self.step is None:
            return None
        length = (self.high - self.low) // self.step + 1
        if length > most:
            return None
        numbers = (self.low + index * self.step for index in range(length))
        kept = (number for number in numbers if number.denominator > 1 or not self._fractional)
        return tuple(int(number) if number.denominator == 1 else float(number) for number in kept)

    def has_endings(self) -> bool:
        """Says whether the last digits of a number tell if it is a multiple of the step."""
        return self.step is None or _period(self.step) is not None

    def integer_schema(self) -> str | None:
        """Returns the schema for llguidance's own JSON, which can divide by any small integer."""
        low = -LARGEST_EXACT if self.low is None else max(int(self.low), -LARGEST_EXACT)
        high = LARGEST_EXACT if self.high is None else min(int(self.high), LARGEST_EXACT)
        if self.step is None or self.step.denominator != 1 or self.step > MAX_DIVISOR or low > high:
            return None
        bounds = {"minimum": low, "maximum": high, "multipleOf": int(self.step)}
        return to_json({"type": "integer", **bounds, "x-guidance": {"whitespace_flexible": False}})

    def terminal(self) -> str:
        """Returns the set's terminal. `has_endings` must be true."""
        signs, zero = [], Fraction(0)
        if self.high is None or self.high >= 0:
            signs.append(_unsigned(max(self.low or zero, zero), self.high, self._is_integer))
        if self.low is None or self.low < 0:
            nearest, farthest = max(-(self.high or zero), zero), self.low and -self.low
            signs.append("-" + _unsigned(nearest, farthest, self._is_integer))
        parts = [f"/{one_of(signs)}/", *[NOT_WHOLE] * self._fractional]
        if self.step is not None and not (self._is_integer and self.step == 1):
            parts.append(f"/-?{_multiples(self.step)}/")
        return " & ".join(parts)

    def _inclusive(self, bound: Bound, inward: int) -> Fraction:
        number, exclusive = bound
        if self.step is not None:
            steps = exact(number) / self.step * inward
            return (math.floor(steps) + 1 if exclusive else math.ceil(steps)) * self.step * inward
        if exclusive and abs(number) < sys.float_info.max:
            # A decimal between the bound and the next float would be read as the bound itself.
            return exact(math.nextafter(number, inward * math.inf))
        return exact(number) + inward * exclusive


@functools.lru_cache(64)  # Most numbers of a schema have the same bounds, or none.
def _unsigned(low: Fraction, high: Fraction | None, is_integer: bool) -> str:
    largest = Fraction(10 ** max(WHOLE_DIGITS, len(str(int(low))) + 1))
    largest -= Fraction(1, 10**FRACTION_DIGITS)
    largest = largest if high is None else min(high, largest)
    if is_integer:
        return _whole_numbers(int(low), int(largest))
    top = LARGEST_FLOAT if high is None else min(high, LARGEST_FLOAT)
    options = [*_decimals(low, largest), *_scientific(max(low, SMALLEST_FLOAT), top)]
    return one_of([*options, ANY_MANTISSA] if low == 0 and high is None else options)


def constant_regex(number: Number, *, is_integer: bool) -> str:
    """Matches a listed number. A whole one may end in `.0` if it may be read as a float."""
    if is_integer or (isinstance(number, int) and abs(number) > 2**53):
        return str(number)
    size = abs(exact(number))
    options = [*_decimals(size, size)]
    if size and (isinstance(number, float) or not options):
        options += _scientific(size, size)
    return "-" * (number < 0) + one_of(options)


def _common_multiple(steps: list[Fraction]) -> Fraction:
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def _whole_numbers(low: int, high: int) -> str:
    shortest, longest = len(str(low)), len(str(high))
    if shortest == longest:
        return digit_regex(((low, high),), longest)
    options = [digit_regex(((low, 10**shortest - 1),), shortest)]
    if longest - shortest > 1:
        options.append(f"[1-9][0-9]{{{shortest},{longest - 2}}}")
    return one_of([*options, digit_regex(((10 ** (longest - 1), high),), longest)])


def _decimals(low: Fraction, high: Fraction) -> Iterator[str]:
    """Yields regexes that together match the range with no exponent."""
    scale: int = 10**FRACTION_DIGITS
    first, last = math.ceil(low * scale), math.floor(high * scale)
    # These are the whole parts that may have any fraction.
    free = range(-(-first // scale), (last + 1) // scale)
    if free:
        yield _whole_numbers(free[0], free[-1]) + ANY_FRACTION
    for whole in sorted({first // scale, last // scale}) if first <= last else ():
        if whole not in free:
            part = max(first - whole * scale, 0), min(last - whole * scale, scale - 1)
            fraction = rf"\.{digit_regex((part,), FRACTION_DIGITS, shortest=1)}"
            yield f"{whole}(?:{fraction})?" if part[0] == 0 else f"{whole}{fraction}"


def _scientific(low: Fraction, high: Fraction) -> Iterator[str]:
    """Yields regexes that together match a positive range, with one digit before the point."""
    if low > high:
        return
    first, last = _exponent(low), _exponent(high)
    if last - first > 1:
        yield f"[1-9]{ANY_FRACTION}{_exponents(first + 1, last - 1)}"
    for exponent in sorted({first, last}):
        unit, largest = Fraction(10) ** exponent, 10 - Fraction(1, 10**FRACTION_DIGITS)
        for mantissa in _decimals(max(low / unit, Fraction(1)), min(high / unit, largest)):
            yield mantissa + _exponents(exponent, exponent)


def _exponent(number: Fraction) -> int:
    estimate = len(str(number.numerator)) - len(str(number.denominator))
    return estimate - (number < Fraction(10) ** estimate)


def _exponents(first: int, last: int) -> str:
    """Python writes a leading zero, as in 1e-05."""
    options = [rf"\+?0?{_whole_numbers(max(first, 0), last)}"] if last >= 0 else []
    options += [f"-0?{_whole_numbers(max(-last, 1), -first)}"] if first < 0 else []
    return f"[eE]{one_of(options)}"


def _period(step: Fraction) -> int | None:
    """Returns the least n for which 10^n is a multiple of the step, if that has few multiples."""
    first = _exponent(step)
    for power in range(first, first + len(str(MAX_ENDINGS))):
        endings = Fraction(10) ** power / step
        if endings.denominator == 1 and _places(step) <= FRACTION_DIGITS:
            return power
    return None


def _places(step: Fraction) -> int:
    """Returns how many digits a step, which is a decimal, has after its point."""
    return next(places for places in count() if 10**places % step.denominator == 0)


def _multiples(step: Fraction) -> str:
    """Matches the unsigned multiples of a step that has a period, with any number of digits."""
    period, places = _period(step), _places(step)
    assert period is not None
    options = []
    for ending in range(0, 10 ** (period + places), int(step * 10**places)):
        digits = str(ending).zfill(period + places) if period + places else ""
        head, tail = digits[: max(period, 0)], digits[max(period, 0) :].rstrip("0")
        whole = f"(?:[0-9]*{head}|{int(head)})" if head else "[0-9]+"
        free = max(-period, 0)  # This many digits after the point are unconstrained.
        options.append(
            rf"{whole}\.[0-9]{{{free}}}{tail}0*" if tail else rf"{whole}(?:\.[0-9]{{0,{free}}}0*)?"
        )
    # In scientific notation, the last digit has to stand for a multiple of 10^period.
    for length in range(4):
        mantissa = rf"[1-9]\.[0-9]{{{length}}}" if length else "[1-9]"
        options.append(mantissa + _exponents(period + length, 999))
    return one_of(options)
