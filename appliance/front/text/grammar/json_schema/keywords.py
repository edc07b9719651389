"""Reads a JSON schema's keywords, checks their types, and resolves its references."""

from typing import Annotated, Any, Literal, get_args
from urllib.parse import unquote, urljoin

import msgspec
from msgspec import UNSET, Meta, Struct, field

from appliance.front.text.chat import Schema
from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.json_schema.schema import COMBINERS, children, pointed_at, to_json

Kind = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
Count = Annotated[int, Meta(ge=0)]
Number = int | float
MAX_URI_CHARACTERS = 4096
ONLY_IN_DRAFT_3 = frozenset(["extends", "disallow", "divisibleBy"])


class Subschema(Struct, eq=False, rename="camel"):
    """The keywords that constrain a value, with the meaning that draft 2020-12 gives them.

    The schemas inside it are still as the client wrote them.
    """

    type: Kind | list[Kind] | None = None
    enum: list[Any] | None = None
    const: Any = UNSET
    ref: str | None = field(default=None, name="$ref")
    dynamic_ref: str | None = field(default=None, name="$dynamicRef")
    recursive_ref: str | None = field(default=None, name="$recursiveRef")
    all_of: list[Any] = []
    any_of: list[Any] | None = None
    one_of: list[Any] | None = None
    negation: Any = field(default=None, name="not")
    condition: Any = field(default=None, name="if")
    then: Any = True
    otherwise: Any = field(default=True, name="else")

    minimum: Number | None = None
    maximum: Number | None = None
    exclusive_minimum: Number | None = None
    exclusive_maximum: Number | None = None
    multiple_of: Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)] | None = None

    min_length: Count = 0
    max_length: Count | None = None
    pattern: str | None = None
    format: str | None = None

    prefix_items: list[Any] = []
    items: Any = None
    unevaluated_items: Any = None
    min_items: Count = 0
    max_items: Count | None = None
    unique_items: bool = False
    contains: Any = None
    min_contains: Count = 1
    max_contains: Count | None = None

    properties: dict[str, Any] = {}
    pattern_properties: dict[str, Any] = {}
    additional_properties: Any = None
    unevaluated_properties: Any = None
    property_names: Any = True
    required: list[str] = []
    min_properties: Count = 0
    max_properties: Count | None = None
    dependencies: dict[str, Any] = {}
    dependent_required: dict[str, list[str]] = {}
    dependent_schemas: dict[str, Any] = {}

    # This is not a keyword. It says whether the properties that combiners declare come first.
    combiners_first: bool = field(default=False, name="")

    def constant_lists(self) -> list[list[Any]]:
        """Returns the lists from `const` and `enum`. A valid value must be in each of them."""
        lists = [None if self.const is UNSET else [self.const], self.enum]
        return [constants for constants in lists if constants is not None]

    def dependents(self) -> list[tuple[str, Any]]:
        """Returns pairs of a key and what its presence requires: a schema or a list of keys."""
        stated = (self.dependencies, self.dependent_required, self.dependent_schemas)
        return [pair for pairs in stated for pair in pairs.items()]

    def counts(self, kind: Kind) -> tuple[int, int | None]:
        """Returns the bounds on characters, items or properties."""
        if kind == "string":
            return self.min_length, self.max_length
        if kind == "array":
            return self.min_items, self.max_items
        return (self.min_properties, self.max_properties) if kind == "object" else (0, None)


KEYWORDS = frozenset(entry.encode_name for entry in msgspec.structs.fields(Subschema))
COUNTS = frozenset(
    end + name for end in ("min", "max") for name in ("Length", "Items", "Contains", "Properties")
)
_FOR_KIND = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "minItems maxItems uniqueItems prefixItems",
    "object": "minProperties maxProperties properties patternProperties required dependencies",
}
# Keywords for another type are dropped without validation, because people write things like
# `"required": true` on a string.
FOR_OTHER_KINDS = {
    kind: {
        keyword
        for other, keywords in _FOR_KIND.items()
        for keyword in keywords.split()
        if other != kind.replace("integer", "number")
    }
    for kind in get_args(Kind)
}
ALWAYS, NEVER = Subschema(), Subschema(type=[])


class SchemaDocument:
    """A client's whole schema, whose parts are converted to `Subschema` as they are needed."""

    def __init__(self, root: Schema) -> None:
        dialect = str(root.get("$schema"))
        self._draft = next((n for n in (3, 4, 6, 7) if f"draft-0{n}" in dialect), 2020)
        self._root = root
        # The key is a part's identity, so the value keeps the part alive.
        self._read: dict[int, tuple[object, Subschema]] = {}
        self._made: dict[str, Subschema] = {}
        self._named: dict[str, Schema] = {"": root}  # The keys are URIs.
        self._bases: dict[int, str] = {}
        self._referrers: dict[Subschema, int] = {}
        self._index(root, "")

    def read(self, part: object) -> Subschema:
        if isinstance(part, Subschema):
            return part
        if isinstance(part, bool):
            return ALWAYS if part else NEVER
        if not isinstance(part, dict):
            raise SchemaError("a schema must be an object or a boolean")
        if id(part) not in self._read:
            self._read[id(part)] = part, self._convert(part)
        return self._read[id(part)][1]

    def shared(self, part: object) -> Subschema:
        """Reads a part. A bare reference is replaced by its target, so that both share one rule."""
        schema = self.read(part)
        if isinstance(part, dict) and schema.ref and KEYWORDS.intersection(part) == {"$ref"}:
            return self.target(schema) or schema
        return schema

    def needed(self, dependent: object) -> Subschema:
        """Reads the second half of a pair from `Subschema.dependents`."""
        is_list = isinstance(dependent, list)
        return self.made({"required": dependent}) if is_list else self.read(dependent)

    def made(self, schema: Schema) -> Subschema:
        """Reads a schema that is not in the document. The same text gives the same object."""
        text = to_json(schema)
        if text not in self._made:
            self._made[text] = self.read(schema)
        return self._made[text]

    def target(self, schema: Subschema) -> Subschema | None:
        """Returns the target of the schema's `$ref`, or None if it is outside the document."""
        reference = schema.ref or ""
        address = _joined(self._bases.get(self._referrers[schema], ""), reference)
        resource, _, fragment = address.partition("#")
        if fragment and not unquote(fragment).startswith("/"):
            if address not in self._named and reference.startswith("#"):
                raise SchemaError(f"the $ref {reference!r} points at nothing")
            return self.read(self._named[address]) if address in self._named else None
        if resource not in self._named:
            return None
        try:
            return self.read(pointed_at(self._named[resource], f"#{fragment}"))
        except SchemaError:
            if not reference.startswith("#"):
                raise
            # Generators give every part an id, and still mean the whole document by "#".
            return self.read(pointed_at(self._root, reference))

    def _convert(self, part: Schema) -> Subschema:
        kind = part.get("type")
        idle = FOR_OTHER_KINDS.get(kind, ()) if isinstance(kind, str) else ()
        stated = self._as_draft_2020(part)
        stated = {key: stated[key] for key in stated if key in KEYWORDS and key not in idle}
        if not stated:
            return ALWAYS
        try:
            schema = msgspec.convert(stated, Subschema)
        except msgspec.ValidationError as error:
            raise SchemaError(f"a keyword has a wrong value: {error}") from None
        if schema.negation is True or schema.negation == {}:  # This is zod's "undefined".
            return NEVER
        match part.get("discriminator"):
            case {"propertyName": str(tag)} if schema.one_of:  # OpenAPI and pydantic demand it.
                schema.required = [*schema.required, tag]
        first = next((key for key in part if key == "properties" or key in COMBINERS), None)
        schema.combiners_first = first in COMBINERS
        self._referrers[schema] = id(part)
        return schema

    def _as_draft_2020(self, part: Schema) -> Schema:
        """Translates the keywords of older drafts. Newer keywords are honoured in every draft."""
        if self._hides_siblings(part):
            return {"$ref": part["$ref"]}
        stated = dict(part)
        if isinstance(part.get("items"), list):
            stated |= {"prefixItems": part["items"], "items": part.get("additionalItems")}
        elif self._draft < 2020:
            stated.pop("prefixItems", None)
        for inclusive in ("minimum", "maximum"):
            exclusive = f"exclusive{inclusive.title()}"
            if isinstance(flag := part.get(exclusive), bool):
                stated[exclusive] = part.get(inclusive) if flag else None
        for keyword in stated.keys() & COUNTS:
            if isinstance(count := stated[keyword], float) and count.is_integer():
                stated[keyword] = int(count)
        return stated

    def _hides_siblings(self, part: Schema) -> bool:
        """Up to draft 7, whatever stands beside a `$ref` has no effect."""
        return self._draft <= 7 and "$ref" in part

    def _index(self, part: Schema, base: str) -> None:
        if self._draft == 3 and (part.get("required") is True or ONLY_IN_DRAFT_3 & part.keys()):
            raise SchemaError("it has keywords that only draft 3 knows; use a later draft")
        name = part.get("id" if self._draft <= 4 else "$id")
        if isinstance(name, str) and not self._hides_siblings(part):
            address = _joined(base, name).removesuffix("#")
            self._named.setdefault(address, part)
            base = address.partition("#")[0]
        for anchor in (part.get("$anchor"), part.get("$dynamicAnchor")):
            if isinstance(anchor, str):
                self._named.setdefault(f"{base}#{anchor}", part)
        if "$ref" in part:
            self._bases[id(part)] = base
        for child in children(part):
            self._index(child, base)


def _joined(base: str, reference: str) -> str:
    if len(base) + len(reference) > MAX_URI_CHARACTERS:
        raise SchemaError(f"an id or a $ref is longer than {MAX_URI_CHARACTERS} characters")
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        raise SchemaError(f"{reference!r} is not a URI") from None
