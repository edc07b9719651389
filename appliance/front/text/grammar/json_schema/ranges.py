"""Sets of integers as sorted ranges, and regular expressions for their digits."""

from collections.abc import Iterable

# Each range includes both of its ends. The ranges are sorted, and neither overlap nor touch.
Ranges = tuple[tuple[int, int], ...]
DIGITS = "0123456789abcdef"


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return tuple(merged)


def intersection(ours: Ranges, theirs: Ranges) -> Ranges:
    overlaps = ((max(a, c), min(b, d)) for a, b in ours for c, d in theirs)
    return tuple((first, last) for first, last in overlaps if first <= last)


def complement(ranges: Ranges, largest: int) -> Ranges:
    """Returns the integers from 0 to `largest` that `ranges` lacks."""
    firsts = [0, *(last + 1 for _, last in ranges)]
    lasts = [*(first - 1 for first, _ in ranges), largest]
    return tuple(gap for gap in zip(firsts, lasts, strict=True) if gap[0] <= gap[1])


def by_quotient(ranges: Ranges, unit: int) -> dict[Ranges, Ranges]:
    """Divides each integer by `unit`, and maps each set of remainders to its quotients."""
    remainders: dict[int, list[tuple[int, int]]] = {}
    for first, last in ranges:
        for quotient in range(first // unit, last // unit + 1):
            start = quotient * unit
            part = max(first - start, 0), min(last - start, unit - 1)
            remainders.setdefault(quotient, []).append(part)
    groups: dict[Ranges, list[tuple[int, int]]] = {}
    for quotient, parts in remainders.items():
        groups.setdefault(tuple(parts), []).append((quotient, quotient))
    return {parts: union(quotients) for parts, quotients in groups.items()}


def one_of(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def digit_regex(ranges: Ranges, width: int, *, base: int = 10, shortest: int | None = None) -> str:
    """Matches the integers as `width` digits, with leading zeros and in either case.

    Trailing zeros may be left out down to `shortest` digits, as they may in a fraction.
    """
    shortest = width if shortest is None else shortest
    if width == 0:
        return ""
    if ranges in (((0, base**width - 1),), ((0, 0),)):
        return f"{_digit_class(((0, min(ranges[0][1], base - 1)),))}{{{shortest},{width}}}"
    options = [
        _digit_class(leading)
        + digit_regex(rest, width - 1, base=base, shortest=max(shortest - 1, 0))
        for rest, leading in by_quotient(ranges, base ** (width - 1)).items()
    ]
    return one_of([*options, ""] if shortest == 0 == ranges[0][0] else options)


def _digit_class(digits: Ranges) -> str:
    text = "".join(DIGITS[first : last + 1] for first, last in digits)
    text += text.lstrip(DIGITS[:10]).upper()
    return text if len(text) == 1 else f"[{text}]"
