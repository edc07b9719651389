"""Varied object schemas of the kinds that clients send."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(**keywords):
    return {"type": "string", **keywords}


SHORT = text(maxLength=8)
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}

SCHEMAS = {
    "empty": record(),
    "scalars": record(a=SHORT, b=SMALL, c={"type": "boolean"}, d={"type": "null"}),
    "free-text": record(title=text(), Body=text(description="Anything.")),
    "lengths": record(code=text(minLength=2, maxLength=4)),
    "patterns": record(a=text(pattern=r"^[A-Z]{2}-\d{3}$"), b=text(pattern="x|^y", maxLength=6)),
    "formats": record(day=text(format="date"), id=text(format="uuid"), ip=text(format="ipv4")),
    "numbers": record(
        ratio={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        even={"type": "integer", "multipleOf": 2, "minimum": -10, "maximum": 10},
        safe={"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
    ),
    "enums": record(
        unit={"enum": ["C", "F", "7", ""]},
        mixed={"enum": [1, "one", None, True, [1, "a"], {"k": "v"}]},
        fixed={"const": "a\nb"},
    ),
    "nullable": record(
        a={"type": ["string", "null"], "maxLength": 5},
        b={"anyOf": [SMALL, {"type": "null"}], "default": None, "title": "B"},
    ),
    "union": record(value={"anyOf": [SHORT, SMALL, {"type": "array", "items": SMALL}]}),
    "optional": record(a=SMALL, b=SHORT, c=SMALL, d=SMALL) | {"required": ["c"]},
    "all-optional": record(a=SMALL, b=SHORT) | {"required": []},
    "arrays": record(
        few={"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3},
        pair={"type": "array", "prefixItems": [SMALL, SHORT], "items": False, "minItems": 2},
    ),
    "map": {"type": "object", "additionalProperties": SMALL},
    "anything": record(value={}),
    "keys": record(**{"two words": SMALL, "a:b": SMALL, 'é"': SMALL}),
    "references": record(part={"$ref": "#/$defs/Part"}, kind={"allOf": [{"$ref": "#/$defs/Kind"}]})
    | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"Part": record(kind={"$ref": "#/$defs/Kind"}), "Kind": {"enum": ["x", "y"]}},
    },
    "inherited": {
        "type": "object",
        "allOf": [
            {"properties": {"a": SMALL}, "required": ["a"]},
            {"properties": {"b": {"const": "x", "enum": ["x", "y"]}}, "required": ["b"]},
        ],
    },
    "idle-keywords": record(
        path=text(format="path", maxLength=4),
        maybe={"anyOf": [{"not": {}}, SMALL]},
        long={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        double={"type": "number", "minimum": -1.797e308, "maximum": 1.797e308},
        list={"type": "array", "items": SMALL, "maxItems": 2, "uniqueItems": False},
        map={"type": "object", "propertyNames": text(), "additionalProperties": SMALL},
    ),
    "tree": record(n=SMALL, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    "tagged": record(
        pet={"oneOf": [record(kind={"const": "cat"}, n=SMALL), record(kind={"const": "dog"})]}
    ),
}
