"""Decodes a request's JSON strictly, with errors that name the field at fault."""

import difflib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec

from appliance.front import limits
from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.field_aliases import adopt_constraints
from appliance.front.api.decoding.history_repair import mend_history
from appliance.front.errors import ApiError

CHUNK_BYTES = 1 << 17  # no call on this much holds the GIL for long
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{}[],:'))
DEPTH_CHANGE = dict(zip(b"{[]}", (1, 1, -1, -1), strict=True))
MAX_QUOTED_CHARACTERS = 200
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|(?=%b)(?<!%b)%b" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


class Refused(msgspec.Struct, frozen=True):
    """A feature that is not here. Its field is accepted only as null or with an `idle` value."""

    advice: str
    idle: tuple[object, ...] = ()
    is_hosted_tool: bool = False


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A JSON object in a request."""


class RequestBody(Strict, kw_only=True):
    model: Annotated[str, msgspec.Meta(max_length=limits.MAX_LABEL_CHARACTERS)] | None = None

    refused: ClassVar[Mapping[str, Refused]] = {}

    @classmethod
    def tidy(cls, fields: dict[str, Any]) -> None:
        """Puts the leeway that clients need into the form that the struct states."""


B = TypeVar("B", bound=RequestBody)


def invalid(param: str, problem: str, *, code: str = "invalid_request") -> ApiError:
    return ApiError(400, f"{param}: {problem}", code=code, param=param)


def decode(
    raw: bytes,
    kind: type[B],
    ignored: list[str] | None = None,
    hold: Callable[[int], None] = lambda _: None,
) -> B:
    """With `ignored`, the key is lenient, and what is dropped is named there.

    Before the body is parsed, `hold` is told about how many bytes of memory the result will take.
    """
    shape = _shape_of(raw)
    if excess := shape.excess():
        field = _field_with_excess(raw)
        raise invalid(field, excess) if field else ApiError(400, f"The body: {excess}")
    hold(text_bytes(raw) + 200 * shape.containers + 100 * shape.keys + 40 * shape.values)
    try:
        fields = parse_json(raw)
    except msgspec.ValidationError as error:
        raise _locate_number(raw, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = error if isinstance(error, msgspec.DecodeError) else "it is not UTF-8"
        raise ApiError(400, f"The body is not valid JSON: {cause}", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    for name in [name for name in fields if name in kind.refused]:
        value, refused = fields.pop(name), kind.refused[name]
        if value is None or value in refused.idle:
            continue
        if ignored is None or not refused.is_hosted_tool:
            problem = f"not supported; {refused.advice}"
            problem += f"; {leniency.ADVICE}" if refused.is_hosted_tool else ""
            raise invalid(name, problem, code="unsupported_parameter")
        ignored.append(name)
    kind.tidy(fields)
    if ignored is not None:
        ignored += leniency.drop_hosted_tools(fields)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(fields, kind)
        if "stop" in kind.__struct_fields__:  # the route generates
            adopt_constraints(fields, kind.__struct_fields__)
        ignored += dict.fromkeys(mend_history(fields))
        ignored += leniency.drop_unknown_fields(fields, kind)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _explain(str(error), kind, fields) from None


def parse_json(raw: bytes) -> Any:
    """JavaScript can cut a string inside an emoji. That half becomes U+FFFD, as it does there."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        mended, count = LONE_SURROGATE.subn(rb"\\ufffd", raw.replace(b"\\\\", rb"\u005c"))
        if not count:
            raise
        return msgspec.json.decode(mended)


class _Shape(NamedTuple):
    """What a JSON text holds, counted without decoding it."""

    depth: int = 0
    containers: int = 0
    keys: int = 0
    values: int = 0

    def excess(self) -> str | None:
        if self.depth > limits.MAX_DEPTH:
            return f"JSON may nest at most {limits.MAX_DEPTH} levels deep"
        if self.containers > limits.MAX_CONTAINERS:
            return f"JSON may hold at most {limits.MAX_CONTAINERS} objects and arrays"
        if self.keys > limits.MAX_KEYS:
            return f"JSON may hold at most {limits.MAX_KEYS} keys"
        if self.values > limits.MAX_VALUES:
            return f"JSON may hold at most {limits.MAX_VALUES} values"
        return None


def text_bytes(raw: bytes) -> int:
    """Returns an upper bound on the memory that the strings of a JSON text take once decoded.

    One wide character makes Python store every character of its string in four bytes. Data URLs
    are checked one by one, so that an emoji in a message does not multiply the size of the images.
    """
    if _is_narrow(raw):
        return len(raw)
    narrow_bytes = end = 0
    for _ in range(limits.MAX_IMAGES):
        start = raw.find(b'"data:image/', end + 1)
        if start < 0 or (end := raw.find(b'"', start + 1)) < 0:
            break
        is_whole_string = b"\\" not in (raw[start - 1 : start], raw[end - 1 : end])
        if is_whole_string and _is_narrow(raw[start:end]):
            narrow_bytes += end - start
    return narrow_bytes + 4 * (len(raw) - narrow_bytes)


def _is_narrow(raw: bytes) -> bool:
    return raw.isascii() and (b"\\" not in raw or b"\\u" not in raw)


def excess_of(raw: bytes) -> str | None:
    """Says which bound the JSON passes. Decoding takes far more memory, so this comes first."""
    return _shape_of(raw).excess()


def _shape_of(raw: bytes) -> _Shape:
    """The count stops once a bound is passed."""
    shape = _Shape()
    depth = containers = keys = values = 0
    in_string = False
    carried = b""
    for start in range(0, len(raw), CHUNK_BYTES):
        chunk = carried + raw[start : start + CHUNK_BYTES]
        if in_string and b'"' not in chunk and b"\\" not in chunk:
            continue  # Most chunks of a body with images are skipped here.
        chunk = chunk.replace(b"\\\\", b"")
        carried = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.replace(b'\\"', b"").translate(None, NOT_STRUCTURE).split(b'"')
        structure = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        keys += structure.count(b":")
        values += structure.count(b",")
        brackets = structure.translate(None, b",:")
        containers += brackets.count(b"{") + brackets.count(b"[")
        depths = list(accumulate(map(DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        shape = _Shape(max(depths), containers, keys, values)
        if shape.excess() or depth < 0:  # the decoder also stops at a bracket too many
            break
    return shape


def _raw_fields(raw: bytes) -> dict[str, msgspec.Raw]:
    if len(raw) <= 8 * CHUNK_BYTES:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    return {}


def _field_with_excess(raw: bytes) -> str | None:
    fields = _raw_fields(raw)
    if len(fields) > limits.MAX_PARTS:
        return None
    return next((name for name, value in fields.items() if excess_of(b"[%b]" % value)), None)


def _locate_number(raw: bytes, error: msgspec.ValidationError) -> ApiError:
    """Untyped decoding has no path to give for a number that is out of range."""
    for name, value in _raw_fields(raw).items():
        try:
            msgspec.json.decode(value)
        except msgspec.ValidationError:
            return invalid(name, "a number is out of range")
    return ApiError(400, f"The body is not valid JSON: {error}", code="invalid_json")


def _explain(message: str, kind: type[RequestBody], fields: dict[str, Any]) -> ApiError:
    problem, path = message, ""
    if place := re.search(r" - at (?:`key` in )?`\$\.?([\w.\[\]]*)`\Z", message):
        problem, path = message[: place.start()], place[1].removesuffix("[...]")
    code = "invalid_request"
    if field := re.fullmatch(
        r"(?s)Object (contains unknown|missing required) field `(.*)`", problem
    ):
        name = field[2][:MAX_QUOTED_CHARACTERS]
        problem = "this field is required"
        if field[1] == "contains unknown":
            problem, code = "unknown field", "unknown_parameter"
            if not path and (near := difflib.get_close_matches(name, kind.__struct_fields__, 1)):
                problem += f"; did you mean {near[0]}?"
            problem += f" ({leniency.ADVICE})"
        path = f"{path}.{name}" if path else name
    elif re.search(r"(\]|tool_choice)\.type\Z", path) and problem.startswith("Invalid"):
        value = problem.partition(" value ")[2][:MAX_QUOTED_CHARACTERS]
        problem = f"{value} is not supported; this server has only text, images and function tools"
        code = "unsupported_value"
        is_hosted = path.startswith("tools[") and leniency.drop_hosted_tools(fields)
        if is_hosted or path.startswith(("messages[", "input[")):
            problem += f" ({leniency.ADVICE})"
    elif len(problem) > MAX_QUOTED_CHARACTERS:
        problem = problem[:MAX_QUOTED_CHARACTERS] + "..."
    return invalid(path or "body", problem, code=code)


def drop_nulls(node: object, *within: str) -> None:
    """Removes null members from an object or a list of them, and from those under `within`."""
    for item in node if isinstance(node, list) else [node]:
        if isinstance(item, dict):
            for key in [key for key, value in item.items() if value is None]:
                del item[key]
            for key in within:
                if key in item:
                    drop_nulls(item[key], *within)
