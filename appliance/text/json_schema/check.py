"""Checks a finished reply against a schema of which its grammar left keywords out."""

import json

import jsonschema_rs


def violation(check: str, text: str) -> str | None:
    """Says how `text` breaks the schema. Text that a stop string has cut short is not judged."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        return None
    try:
        jsonschema_rs.Draft202012Validator(json.loads(check), offline=True).validate(value)
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"/{step}" for step in error.instance_path)
        return f"the value{f' at {path[:200]}' * bool(path)} breaks `{error.kind.name}`"
    return None
