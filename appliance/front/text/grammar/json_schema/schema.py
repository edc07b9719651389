"""Walks clients' JSON schemas: their parts, their pointers and their limits."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from appliance.front.text.chat import Schema, Tool
from appliance.front.text.errors import SchemaError

MAX_SUBSCHEMAS = 10_000
MAX_MEMBERS = {"properties": 1000, "required": 1000, "patternProperties": 32}
MAX_WALK_DEPTH = 32

TYPES = ("string", "number", "boolean", "null", "array", "object")
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
DATA_KEYWORDS = ("const", "enum", "default", "examples")
NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
NAMED_SCHEMAS |= {"dependencies", "dependentSchemas"}


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def check(schema: Schema) -> None:
    """Refuses a schema that is too large, or that has options for llguidance."""
    for count, part in enumerate(subschemas(schema)):
        if count == MAX_SUBSCHEMAS:
            raise SchemaError(f"it has more than {MAX_SUBSCHEMAS} parts")
        for keyword, most in MAX_MEMBERS.items():
            if isinstance(members := part.get(keyword), dict | list) and len(members) > most:
                raise SchemaError(f"{keyword} may have at most {most} entries")
        if "x-guidance" in part:
            raise SchemaError("x-guidance is not accepted, since it can switch checks off")


def arguments_schema(tool: Tool) -> Schema:
    """Returns the tool's parameters as an object that has no undeclared ones unless it says so."""
    schema = {"type": "object"} | tool.parameters
    declared, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in declared for key in required)
        and not any(key in schema for key in (*COMBINERS, "patternProperties", "minProperties"))
    ):
        return {"additionalProperties": False} | schema
    return schema


def children(schema: Schema) -> Iterator[Schema]:
    """Yields the nested objects that may be schemas. A `$ref` can point under any keyword."""
    for keyword, value in schema.items():
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            value = list(value.values())
        if keyword not in DATA_KEYWORDS:
            parts = value if isinstance(value, list) else [value]
            yield from (part for part in parts if isinstance(part, dict))


def subschemas(schema: Schema) -> Iterator[Schema]:
    yield schema
    for child in children(schema):
        yield from subschemas(child)


def pointed_at(root: Schema, reference: object) -> object:
    if not (isinstance(reference, str) and (reference + "/").startswith("#/")):
        raise SchemaError(f"the $ref {reference!r} is not a pointer into the schema")
    node: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"the $ref {reference!r} points at nothing") from None
    return node


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")
