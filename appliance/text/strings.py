"""The string keywords of JSON Schema as a lexeme, for formats that write strings unescaped."""

import re

from appliance.text.chat import Schema
from appliance.text.errors import SchemaError
from appliance.text.lark import ANY_TEXT, Lark, quoted, regex
from appliance.text.narrowing import DATE
from appliance.text.schema import count_of

_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = r"[0-9a-fA-F]{1,4}"
_GROUPS = rf"({_GROUP}(:{_GROUP}){{0,2}})?"
# Each matches only valid values, though not every one.
FORMATS = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::{_GROUPS}",
    "uri": r"[a-z][a-z0-9+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+(#[\w.~/?=&-]*)?",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
REGEX_UNIT = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def string_terminal(lark: Lark, schema: Schema, *, strict: bool) -> str:
    conditions = []
    if "enum" in schema:
        conditions.append(" | ".join(map(quoted, schema["enum"])))
    least, most = count_of(schema, "minLength"), count_of(schema, "maxLength")
    if least or most is not None:
        conditions.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
    if (pattern := schema.get("pattern")) is not None:
        if not isinstance(pattern, str):
            raise SchemaError("pattern must be a string")
        conditions.append(_search(pattern))
    if (name := schema.get("format")) is not None:
        if isinstance(name, str) and name in FORMATS:
            conditions.append(regex(FORMATS[name]))
        elif strict:
            raise SchemaError(f"the format {name!r} is not one of {', '.join(FORMATS)}")
    if not conditions:
        return ANY_TEXT
    return lark.terminal(" & ".join(f"({condition})" for condition in conditions))


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere, except where one of its branches is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for unit in REGEX_UNIT.findall(pattern):
        depth += (unit == "(") - (unit == ")")
        if unit == "|" and depth == 0:
            branches.append([])
        elif depth and unit in "^$":
            raise SchemaError("this model's tool format cannot enforce an anchor inside a group")
        else:
            branches[-1].append(unit)
    options = []
    for units in branches:
        before = "" if units[:1] == ["^"] else ANY_TEXT
        after = "" if units[-1:] == ["$"] else ANY_TEXT
        inner = units[0 if before else 1 : None if after else -1]
        options.append(f"{before} {regex(''.join(inner))} {after}")
    return " | ".join(options)
