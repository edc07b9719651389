"""Functions for JSON that has been parsed but not validated, so any value may have any type."""

from typing import Any

Json = dict[str, Any]


def objects_in(value: object) -> list[Json]:
    """Returns the objects in a list, or none if the value is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def drop_nulls(node: object, *within: str) -> None:
    """Removes null members from an object or a list of them, and from those under `within`."""
    for item in [node] if isinstance(node, dict) else objects_in(node):
        for key in [key for key, value in item.items() if value is None]:
            del item[key]
        for key in item.keys() & within:
            drop_nulls(item[key], *within)
