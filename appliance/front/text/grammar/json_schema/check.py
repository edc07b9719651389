"""Validates a finished reply against a schema that its grammar could not fully enforce.

The validator never sees the client's own text. It gets the schema as the grammar read it: in one
draft, with every reference resolved and every pattern restated. So the two cannot disagree on what
the schema means, and nothing can make the validator fetch a document.
"""

import json
from typing import Any

import jsonschema_rs
import msgspec

from appliance.front.text.chat import Schema
from appliance.front.text.errors import UnenforceableError
from appliance.front.text.grammar.json_schema.keywords import NEVER, SchemaDocument, Subschema
from appliance.front.text.grammar.json_schema.pattern_syntax import parse, restated
from appliance.front.text.grammar.json_schema.schema import to_json
from appliance.front.text.grammar.json_schema.string_formats import FORMATS, INEXACT_FORMATS

PATTERN_OPTIONS = jsonschema_rs.FancyRegexOptions(size_limit=64 << 20, syntax="engine")
ONE_SCHEMA = {"not", "if", "then", "else", "items", "contains", "propertyNames"}
ONE_SCHEMA |= {"additionalProperties", "unevaluatedItems", "unevaluatedProperties"}
SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
# These are written in another form, or not at all.
RESTATED = {"", "$ref", "pattern", "format", "properties", "patternProperties"}
RESTATED |= {"dependencies", "dependentRequired", "dependentSchemas"}
FIELDS, EMPTY = msgspec.structs.fields(Subschema), Subschema()


def check_for(schema: Schema) -> str:
    """Returns the normalized schema that `violation` takes.

    Raises UnenforceableError if the schema cannot be validated.
    """
    check = to_json(_Restatement(SchemaDocument(schema)).whole(schema))
    try:
        _validator(check)
    except jsonschema_rs.ValidationError as error:
        cause = "a pattern is too complex" if error.kind.name == "format" else error.message
        raise UnenforceableError(cause) from None
    return check


def violation(check: str, text: str) -> str | None:
    """Says how the JSON `text` breaks the schema, or returns None if it is valid.

    The grammar guarantees the syntax. So a text that is not JSON was truncated by one of the
    client's own stop strings, and is not validated.
    """
    try:
        _validator(check).validate(json.loads(text))
    except json.JSONDecodeError:
        return None
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"/{step}" for step in error.instance_path)
        return f"the value{f' at {path[:200]}' * bool(path)} breaks `{error.kind.name}`"
    return None


def _validator(check: str) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(
        json.loads(check), validate_formats=True, pattern_options=PATTERN_OPTIONS, offline=True
    )


class _Restatement:
    """Rewrites a schema so that every subschema is a definition, which makes the result flat."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._numbers: dict[Subschema, int] = {}
        self._schemas: list[Subschema] = []

    def whole(self, root: Schema) -> dict[str, Any]:
        start = self._reference(root)
        # The list grows while it is read.
        definitions = {str(index): self._body(each) for index, each in enumerate(self._schemas)}
        return {"allOf": [start], "$defs": definitions}

    def _reference(self, part: object) -> Schema | bool:
        schema = self._document.read(part)
        if schema is NEVER:
            return False
        if schema not in self._numbers:
            self._numbers[schema] = len(self._schemas)
            self._schemas.append(schema)
        return {"$ref": f"#/$defs/{self._numbers[schema]}"}

    def _body(self, schema: Subschema) -> Schema | bool:
        if schema.dynamic_ref is not None or schema.recursive_ref is not None:
            raise UnenforceableError("it has a $dynamicRef or a $recursiveRef")
        if [] in (schema.type, schema.enum, schema.any_of, schema.one_of):
            return False
        body: Schema = {}
        for field in FIELDS:
            keyword, value = field.encode_name, getattr(schema, field.name)
            if keyword in ONE_SCHEMA and value is not getattr(EMPTY, field.name):
                body[keyword] = self._reference(value)
            elif keyword in SCHEMA_LISTS and value:
                body[keyword] = [*map(self._reference, value)]
            elif keyword in ("type", "required") and isinstance(value, list):
                body[keyword] = [*dict.fromkeys(value)]
            elif keyword not in RESTATED and value != getattr(EMPTY, field.name):
                body[keyword] = value
        body["properties"] = {key: self._reference(it) for key, it in schema.properties.items()}
        body["patternProperties"] = {
            # Two patterns may be restated alike, so each gets a different number of empty groups.
            restated(parse(pattern)) + "(?:)" * index: self._reference(part)
            for index, (pattern, part) in enumerate(schema.pattern_properties.items())
        }
        if schema.format in INEXACT_FORMATS:
            body["format"] = schema.format
        body["allOf"] = [*body.get("allOf", ()), *self._further(schema)]
        return {
            key: value for key, value in body.items() if key == "const" or value not in ([], {})
        }

    def _further(self, schema: Subschema) -> list[Schema | bool]:
        """Returns schemas for the keywords that one body could need twice."""
        patterns = [schema.pattern, FORMATS.get(schema.format or "")]
        further: list[Schema | bool] = [
            {"pattern": restated(parse(pattern))} for pattern in patterns if pattern is not None
        ]
        for key, needs in schema.dependents():
            needed = self._reference(self._document.needed(needs))
            further.append({"dependentSchemas": {key: needed}})
        if schema.ref is not None:
            if (target := self._document.target(schema)) is None:
                raise UnenforceableError("a $ref must point inside the schema")
            further.append(self._reference(target))
        return further
