"""Drops the fields and tools that a lenient tenant may send and a strict one may not."""

import functools
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, inspect

ADVICE = "a key whose policy is lenient would have it dropped"
# A tool that the client runs has one of these keys. A hosted tool has only a type and options.
CLIENT_TOOL_KEYS = ("name", "function", "custom")
CLIENT_TOOL_TYPES = ("function", "custom", "namespace")
CANNOT_READ = "this server cannot read it"


def note(subject: str, reason: str = CANNOT_READ) -> str:
    """Returns the text that the model gets in place of a part that was dropped."""
    return f"[{subject} was left out here, because {reason}.]"


def drop_unknown_fields(fields: dict[str, Any], kind: type[Struct]) -> list[str]:
    """Drops unknown fields and returns their paths, with `[]` in place of each index."""
    return list(dict.fromkeys(_prune(fields, _type_of(kind), "")))


def drop_hosted_tools(fields: dict[str, Any]) -> list[str]:
    """Drops hosted tools and returns their names. A tool that `tool_choice` forces is kept."""
    tools, choice = fields.get("tools"), fields.get("tool_choice")
    if not isinstance(tools, list):
        return []
    choice = choice if isinstance(choice, dict) else {}
    dropped = dict.fromkeys(
        t["type"] for t in tools if is_hosted(t) and t["type"] != choice.get("type")
    )
    fields["tools"] = [tool for tool in tools if not (is_hosted(tool) and tool["type"] in dropped)]
    if isinstance(allowed := choice.get("tools"), list):
        choice["tools"] = [tool for tool in allowed if not is_hosted(tool)]
    return [f"tools.{kind}" for kind in dropped]


def is_hosted(tool: object) -> bool:
    return (
        isinstance(tool, dict)
        and isinstance(tool.get("type"), str)
        and tool["type"] not in CLIENT_TOOL_TYPES
        and not any(key in tool for key in CLIENT_TOOL_KEYS)
    )


@functools.cache
def _type_of(kind: type[Struct]) -> inspect.Type:
    return inspect.type_info(kind)


def _prune(value: object, expected: inspect.Type, path: str) -> Iterator[str]:
    """Deletes unknown keys and yields their paths. A value of the wrong type is left as it is."""
    for option in expected.types if isinstance(expected, inspect.UnionType) else [expected]:
        if isinstance(option, inspect.ListType) and isinstance(value, list):
            for item in value:
                if isinstance(item, dict):
                    yield from _prune(item, option.item_type, f"{path}[]")
        elif isinstance(option, inspect.StructType) and isinstance(value, dict):
            if option.tag_field and value.get(option.tag_field, option.tag) != option.tag:
                continue
            known = {field.encode_name: field.type for field in option.fields}
            for key in list(value):
                inner = f"{path}.{key}" if path else key
                if key in known and isinstance(value[key], dict | list):
                    yield from _prune(value[key], known[key], inner)
                elif key not in known and key != option.tag_field:
                    del value[key]
                    yield inner
            return
