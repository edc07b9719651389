"""Merges `model.config_overrides` into a config, and refuses an override that has no effect."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from appliance.errors import ConfigError

Table = Mapping[str, Any]

_Result = TypeVar("_Result")
_ROPE_TYPE_KEYS = {"rope_type", "type"}  # these are two spellings of one key
_ABSENT = object()


def merged(lower: Table, upper: Table) -> dict[str, Any]:
    """Returns `lower` with the values of `upper`. Tables that both have are merged in turn."""
    replaced = _ROPE_TYPE_KEYS if _ROPE_TYPE_KEYS & upper.keys() else set()
    result = {key: value for key, value in lower.items() if key not in replaced}
    for key, value in upper.items():
        are_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if are_tables else value
    return result


def read_with_overrides(read: Callable[[Table], _Result], overrides: Table) -> _Result:
    """Returns `read(overrides)`, after making sure that `read` pays attention to each override.

    An override counts if the result changes when it is left out, or when it has another value. So
    one that merely repeats the checkpoint's value, or a default, is accepted.
    """
    try:
        result = read(overrides)
    except ConfigError as error:
        if not overrides:
            raise
        raise ConfigError(f"with model.config_overrides applied, {error}") from error

    def changes_result(path: tuple[str, ...], value: object) -> bool:
        try:
            return read(_with_value(overrides, path, value)) != result
        except ConfigError:
            return True

    for path, value in _leaves(overrides):
        if not (changes_result(path, _ABSENT) or changes_result(path, _another(value))):
            raise ConfigError(
                f"model.config_overrides.{'.'.join(path)} would have no effect: this model does "
                "not read that key of its language model's config, or another key takes its place"
            )
    return result


def _leaves(table: Table, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _with_value(table: Table, path: tuple[str, ...], value: object) -> dict[str, Any]:
    key, *rest = path
    changed = {**table, key: _with_value(table[key], tuple(rest), value) if rest else value}
    return {key: value for key, value in changed.items() if value is not _ABSENT}


def _another(value: object) -> object:
    """Returns a value that changes the result, or is refused, wherever this one is read."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * value or 1
    return [["no key takes this value"]]
