"""Rewrites of a schema for llguidance. None lets through a value that the schema did not."""

import msgspec

from appliance.text.chat import Schema
from appliance.text.errors import SchemaError
from appliance.text.schema import subschemas

LARGEST_EXACT = 2**53 - 1  # llguidance holds numbers as 64-bit floats
BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
# The formats that JSON Schema defines. Any other, such as "path" or "int64", is only a note.
DEFINED_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
)

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
# llguidance's own formats allow a 29 February in every year, and a 61st second in every minute.
CALENDAR = {
    "date": f"^{DATE}$",
    "date-time": rf"^{DATE}.\d\d:\d\d:[0-5]",
    "time": r"^\d\d:\d\d:[0-5]",
}


def simplified(schema: Schema) -> Schema:
    """Without the keywords that constrain nothing, and with numbers that a float holds exactly."""
    copy = _copy(schema)
    for part in list(subschemas(copy)):
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("propertyNames") in (True, {}, {"type": "string"}):
            del part["propertyNames"]
        if isinstance(part.get("format"), str) and part["format"] not in DEFINED_FORMATS:
            del part["format"]
        if isinstance(part.get("anyOf"), list):  # zod writes "undefined" as {"not": {}}
            part["anyOf"] = [False if option == {"not": {}} else option for option in part["anyOf"]]
        _check_exact([part.get("const"), part.get("enum")])
        for keyword, outward in BOUNDS.items():
            bound = part.get(keyword)
            if isinstance(bound, int | float) and bound * outward > LARGEST_EXACT:
                part[keyword] = outward * LARGEST_EXACT
            _check_exact(part.get(keyword))
    return copy


def with_real_dates(schema: Schema) -> Schema:
    copy = _copy(schema)
    for part in list(subschemas(copy)):
        name, conditions = part.get("format"), part.get("allOf", [])
        if isinstance(name, str) and name in CALENDAR and isinstance(conditions, list):
            part["allOf"] = [*conditions, {"pattern": CALENDAR[name]}]
    return copy


def _copy(schema: Schema) -> Schema:
    return msgspec.json.decode(msgspec.json.encode(schema), type=Schema)


def _check_exact(value: object) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(item)
    elif isinstance(value, int | float) and abs(value) > LARGEST_EXACT + 1:
        raise SchemaError("it demands a number beyond 2^53; write such a value as a string")
