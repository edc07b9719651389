"""Works out what a parser needs to know of the tools: their names and their parameters' types.

This is done once for a request, in time that is linear in the size of its schemas. The parsers of
all its choices share the result, and never look at a schema themselves.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from appliance.front.text.chat import Schema, Tool
from appliance.front.text.errors import SchemaError
from appliance.front.text.grammar.json_schema.schema import TYPES, pointed_at, type_of

Types = frozenset[str]

ANY_TYPE: Types = frozenset((*TYPES, "integer"))
NO_TYPE: Types = frozenset()
MAX_DEPTH = 32  # A value behind more references and alternatives than this may have any type.


class Signature(Struct, frozen=True):
    """The JSON types that a tool's parameters may have. "number" always comes with "integer"."""

    declared: dict[str, Types] = {}
    undeclared: Types = ANY_TYPE

    def types_of(self, key: str) -> Types:
        return self.declared.get(key, self.undeclared)


class Signatures:
    """Looks up the tools that a reply may call, under each name that a model may give them."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._by_name = {tool.name: signature_of(tool.parameters) for tool in tools}
        self._by_short_name: dict[str, list[str]] = {}
        for name in self._by_name:
            _, _, rest = name.partition(".")
            for short in {rest, name.rpartition(".")[2]} - {"", name}:
                self._by_short_name.setdefault(short, []).append(name)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def __contains__(self, called: object) -> bool:
        return isinstance(called, str) and self.full_name(called) in self._by_name

    def full_name(self, called: str) -> str:
        """Returns the name of the only tool that `called` can mean, or else `called` itself.

        Models leave out a tool's namespace, or add the namespace `functions`.
        """
        for name in (called, called.removeprefix("functions.")):
            if name in self._by_name:
                return name
            if len(owners := self._by_short_name.get(name, [])) == 1:
                return owners[0]
        return called

    def get(self, called: str) -> Signature:
        """Returns the tool's signature. An unknown tool takes any parameters of any type."""
        return self._by_name.get(self.full_name(called)) or Signature()

    def text_parameter(self, called: str) -> str:
        """Returns the key that arguments in plain text belong under, or "" if that is not clear."""
        if called not in self:
            return "input"
        declared = self.get(called).declared
        is_clear = len(declared) == 1 and {"string"} in declared.values()
        return next(iter(declared)) if is_clear else ""


def signature_of(parameters: Schema) -> Signature:
    """Returns the types that each parameter may have. When in doubt, it allows more types."""
    reader = _TypeReader(parameters)
    certain: dict[str, Types] = {}  # These come from subschemas that always apply.
    possible: dict[str, Types] = {}  # These come from subschemas that are alternatives.
    undeclared = NO_TYPE
    for part, is_certain in reader.parts(parameters):
        for key, schema in _members(part, "properties").items():
            if is_certain:
                certain[key] = certain.get(key, ANY_TYPE) & reader.types(schema)
            else:
                possible[key] = possible.get(key, NO_TYPE) | reader.types(schema)
        patterns = _members(part, "patternProperties").values()
        undeclared |= reader.union([part.get("additionalProperties", False), *patterns])
    declared = {key: types | undeclared for key, types in possible.items()}
    declared |= {
        key: types for key, types in certain.items() if types != ANY_TYPE or key not in possible
    }
    return Signature(
        {key: types or ANY_TYPE for key, types in declared.items()}, undeclared or ANY_TYPE
    )


class _TypeReader:
    """Reads each part of one schema once, however many references lead to it."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._types: dict[int, Types] = {}  # The key is a subschema's `id`.
        self._visited: set[int] = set()

    def parts(
        self, schema: object, depth: int = 0, *, is_certain: bool = True
    ) -> Iterator[tuple[Schema, bool]]:
        """Yields the subschemas that describe the same value, and whether it has to match each."""
        if not isinstance(schema, dict) or id(schema) in self._visited or depth > MAX_DEPTH:
            return
        self._visited.add(id(schema))
        yield schema, is_certain
        for part in self._conjuncts(schema):
            yield from self.parts(part, depth + 1, is_certain=is_certain)
        for options in _alternatives(schema):
            for option in options:
                yield from self.parts(option, depth + 1, is_certain=False)

    def types(self, schema: object, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return NO_TYPE if schema is False else ANY_TYPE
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY_TYPE  # A circular reference finds this entry.
            types = _stated_types(schema)
            for part in self._conjuncts(schema):
                types &= self.types(part, depth + 1)
            for options in _alternatives(schema):
                types &= self.union(options, depth + 1)
            self._types[id(schema)] = types
        return self._types[id(schema)]

    def union(self, schemas: Iterable[object], depth: int = 0) -> Types:
        return NO_TYPE.union(*(self.types(schema, depth) for schema in schemas))

    def _conjuncts(self, schema: Schema) -> list[object]:
        parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        try:
            return [*parts, pointed_at(self._root, schema["$ref"])] if "$ref" in schema else parts
        except SchemaError:  # A broken reference matters only to a grammar, which reports it.
            return parts


def _members(schema: Schema, keyword: str) -> Schema:
    members = schema.get(keyword)
    return members if isinstance(members, dict) else {}


def _alternatives(schema: Schema) -> list[list[object]]:
    return [schema[word] for word in ("anyOf", "oneOf") if isinstance(schema.get(word), list)]


def _stated_types(schema: Schema) -> Types:
    """Returns the types that `type`, `const` and `enum` allow."""
    stated = schema.get("type")
    names = stated if isinstance(stated, list) else [stated]
    types = _with_integers(name for name in names if isinstance(name, str)) & ANY_TYPE or ANY_TYPE
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return types & _with_integers(map(type_of, values)) if isinstance(values, list) else types


def _with_integers(names: Iterable[str]) -> Types:
    types = frozenset(names)
    return types | {"integer"} if "number" in types else types
