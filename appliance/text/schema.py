"""Reads clients' JSON schemas, as far as the tool formats need to."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from appliance.text.chat import Schema, Tool
from appliance.text.errors import SchemaError

# llguidance has no limits of its own on these, and its time or its stack grows fast with each.
MAX_SUBSCHEMAS = 10_000
MAX_MEMBERS = {"properties": 1000, "required": 1000, "patternProperties": 32}
MAX_WALK_STEPS = 20_000
MAX_WALK_DEPTH = 32

TYPES = ("string", "number", "boolean", "null", "array", "object")
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
DATA_KEYWORDS = ("const", "enum", "default", "examples")
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def count_of(schema: Schema, keyword: str) -> int | None:
    count = schema.get(keyword)
    if count is not None and not (type(count) is int and 0 <= count < 2**31):
        raise SchemaError(f"{keyword} must be an integer from 0 to {2**31 - 1}")
    return count


def check(schema: Schema) -> None:
    """Refuses what must never reach the grammar compiler."""
    walker = Walker(schema, strict=False)
    for count, part in enumerate(subschemas(schema)):
        if count == MAX_SUBSCHEMAS:
            raise SchemaError(f"it has more than {MAX_SUBSCHEMAS} parts")
        for keyword, most in MAX_MEMBERS.items():
            if isinstance(members := part.get(keyword), dict | list) and len(members) > most:
                raise SchemaError(f"{keyword} may have at most {most} entries")
        if "x-guidance" in part:
            raise SchemaError("x-guidance is not accepted, since it can switch checks off")
        if "$ref" in part:
            if not (isinstance(part["$ref"], str) and part["$ref"].startswith("#")):
                raise SchemaError("a $ref must point inside the schema, so it starts with '#'")
            walker.follow(part)


def arguments_schema(tool: Tool) -> Schema:
    """The tool's parameters as an object that, unless it says so, has no undeclared ones."""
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


def moved(schema: Schema, pointer: str) -> Schema:
    """A copy whose references hold once it is placed at `pointer` in another schema."""
    copy: Schema = msgspec.json.decode(msgspec.json.encode(schema))
    copy.pop("$id", None)
    copy.pop("$schema", None)
    for part in subschemas(copy):
        target = part.get("$ref")
        if isinstance(target, str) and (target == "#" or target.startswith("#/")):
            part["$ref"] = pointer + target[1:]
    return copy


def subschemas(node: object) -> Iterator[Schema]:
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in NAMED_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword not in DATA_KEYWORDS:
                yield from subschemas(value)


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


class Walker:
    """Unfolds one schema. If `strict`, it refuses whatever it would otherwise pass over."""

    def __init__(self, root: Schema, *, strict: bool) -> None:
        self.root = root
        self.strict = strict
        self._steps = 0

    def refuse(self, schema: Schema, *keywords: str) -> None:
        for keyword in keywords:
            if self.strict and schema.get(keyword, False) is not False:
                raise SchemaError(f"this model's tool format cannot enforce {keyword}")

    def follow(self, part: object) -> None:
        """Refuses references that lead only to more references."""
        for _ in range(MAX_WALK_DEPTH):
            if not (isinstance(part, dict) and f"{part.get('$ref')}/".startswith("#/")):
                return
            part = self.target(part["$ref"])
        raise SchemaError("its references go in a circle")

    def allows_anything(self, schema: Schema | bool) -> bool:
        return schema is True or (isinstance(schema, dict) and schema.keys() <= NOTES)

    def options(self, schema: object, depth: int = 0) -> list[Schema]:
        """Alternatives that each have one `type`, no combiner, and `enum` in place of `const`."""
        self._steps += 1
        if self._steps > MAX_WALK_STEPS or depth > MAX_WALK_DEPTH:
            raise SchemaError("its references and alternatives are too many or go in a circle")
        if isinstance(schema, bool):
            return [{"type": kind} for kind in TYPES] if schema else []
        if not isinstance(schema, dict):
            raise SchemaError("a schema must be an object or a boolean")
        self.refuse(schema, "not", "if", "$dynamicRef")
        keyword = next((keyword for keyword in COMBINERS if keyword in schema), None)
        if keyword is None:
            return self._by_type(schema)
        rest = {key: value for key, value in schema.items() if key != keyword}
        parts = [self.target(schema["$ref"])] if keyword == "$ref" else schema[keyword]
        if not isinstance(parts, list):
            raise SchemaError(f"{keyword} must be a list")
        if keyword == "allOf":
            for part in parts:
                rest = self._merged(rest, part)
            return self.options(rest, depth + 1)
        groups = [
            self.options(self._merged(rest, part), depth + 1) for part in parts if part is not False
        ]
        if keyword == "oneOf" and self.strict and not self._disjoint(groups):
            raise SchemaError("the alternatives of a oneOf may overlap; use anyOf")
        return [option for group in groups for option in group]

    def members(self, schema: Schema) -> tuple[list[tuple[str, Any, bool]], Any]:
        """An object's (key, schema, required); if it names none, the schema of any value."""
        self.refuse(schema, "patternProperties", "propertyNames", "minProperties", "maxProperties")
        self.refuse(schema, "dependencies", "dependentRequired", "dependentSchemas")
        self.refuse(schema, "unevaluatedProperties", "enum")
        declared, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(declared, dict):
            raise SchemaError("properties must be an object")
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise SchemaError("required must be a list of strings")
        others = schema.get("additionalProperties", True)
        needed = dict.fromkeys(required)
        members = [
            (key, declared.get(key, others), key in needed)
            for key in declared | needed
            if key in needed or declared[key] is not False
        ]
        return members, None if declared or members or others is False else others

    def standalone(self, part: Schema) -> Schema:
        """`part`, with all that its references point to."""
        if not any("$ref" in inner for inner in subschemas(part)):
            return part
        place = "#/$defs/root"
        return moved(part, place) | {"$defs": {"root": moved(self.root, place)}}

    def types_of_property(self, key: str) -> set[str]:
        """The types that the root object's `key` may have: all, if the schema is no help."""
        self._steps = 0
        types: set[str] = set()
        try:
            for option in self.options(self.root):
                declared = option.get("properties")
                if isinstance(declared, dict) and key in declared:
                    value = declared[key]
                else:
                    value = option.get("additionalProperties", not declared)
                types.update(inner["type"] for inner in self.options(value))
        except SchemaError:
            return set(TYPES)
        return types or set(TYPES)

    def _by_type(self, schema: Schema) -> list[Schema]:
        stated = schema.get("type", list(TYPES))
        types = stated if isinstance(stated, list) else [stated]
        if not all(kind in (*TYPES, "integer") for kind in types):
            raise SchemaError(f"{stated!r} is not a type")
        types = list(dict.fromkeys(types))
        plain = {key: value for key, value in schema.items() if key not in (*NOTES, "const")}
        if "const" not in schema and "enum" not in schema:
            return [plain | {"type": kind} for kind in types]
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if not isinstance(values, list):
            raise SchemaError("enum must be a list")
        if "const" in schema:
            only = to_json(schema["const"])
            values = [value for value in values if to_json(value) == only]
        self._steps += len(values) // 16
        groups: dict[str, list[Any]] = {}
        for value in values:
            kind = type_of(value)
            if kind in types or (kind == "integer" and "number" in types):
                groups.setdefault(kind, []).append(value)
        return [plain | {"type": kind, "enum": group} for kind, group in groups.items()]

    def target(self, reference: object) -> object:
        if not (isinstance(reference, str) and (reference + "/").startswith("#/")):
            raise SchemaError(f"the $ref {reference!r} is not a pointer into the schema")
        node: Any = self.root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(key)] if isinstance(node, list) else node[key]
            except (LookupError, TypeError, ValueError):
                raise SchemaError(f"the $ref {reference!r} points at nothing") from None
        return node

    def _merged(self, outer: Schema, inner: object) -> Schema:
        if inner is True:
            return outer
        if not isinstance(inner, dict):
            raise SchemaError("a part of it is no schema, or allows no value")
        merged = outer | inner
        self._steps += len(merged) // 16
        for keyword in (outer.keys() & inner.keys()) - NOTES:
            ours, theirs = outer[keyword], inner[keyword]
            if keyword == "required" and isinstance(ours, list) and isinstance(theirs, list):
                merged[keyword] = ours + theirs
            elif keyword == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
                merged[keyword] = ours | theirs
                self._steps += len(merged[keyword]) // 16
                if self.strict and any(ours[key] != theirs[key] for key in ours.keys() & theirs):
                    raise SchemaError("this model's tool format cannot combine two of a property")
            elif self.strict and ours != theirs:
                raise SchemaError(f"this model's tool format cannot combine two of {keyword}")
        for part in (outer, inner):  # its additionalProperties would bind the other's properties
            others = part.get("properties", {}) != merged.get("properties", {})
            if self.strict and others and "additionalProperties" in part:
                raise SchemaError("this model's tool format cannot combine these objects")
        return merged

    def _disjoint(self, groups: list[list[Schema]]) -> bool:
        """Whether no value fits two groups: they differ in type, or in a required constant."""
        options = [option for group in groups for option in group]
        objects = [option for option in options if option["type"] == "object"]
        kinds = [option["type"].replace("integer", "number") for option in options]
        others = [kind for kind in kinds if kind != "object"]
        if len(others) != len(set(others)):
            return False
        tags = [self._constants(option) for option in objects]
        return len(objects) < 2 or any(
            len({tag[key] for tag in tags if key in tag}) == len(tags) for key in tags[0]
        )

    def _constants(self, schema: Schema) -> dict[str, str]:
        return {
            key: to_json(value["const"])
            for key, value, required in self.members(schema)[0]
            if required and isinstance(value, dict) and "const" in value
        }
