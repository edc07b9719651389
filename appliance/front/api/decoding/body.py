"""Decodes a request's JSON strictly, with errors that name the field at fault."""

import difflib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from appliance.front import limits
from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.field_aliases import adopt_constraints
from appliance.front.api.decoding.history_repair import repair_history
from appliance.front.api.decoding.json_size import excess_of, size_of, text_bytes
from appliance.front.errors import ApiError

MAX_QUOTED_CHARACTERS = 200
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|(?=%b)(?<!%b)%b" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


class Refused(msgspec.Struct, frozen=True):
    """Describes an unsupported field, which is accepted only as null or with a harmless value."""

    advice: str
    harmless: tuple[object, ...] = ()
    is_hosted_tool: bool = False


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The base of every JSON object in a request. An unknown field is an error."""


class RequestBody(Strict, kw_only=True):
    model: Annotated[str, msgspec.Meta(max_length=limits.MAX_LABEL_CHARACTERS)] | None = None

    refused: ClassVar[Mapping[str, Refused]] = {}

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> None:
        """Rewrites the variants that clients send, such as extra nulls, into the declared form."""


B = TypeVar("B", bound=RequestBody)


def invalid(param: str, problem: str, *, code: str = "invalid_request") -> ApiError:
    return ApiError(400, f"{param}: {problem}", code=code, param=param)


def decode(raw: bytes, kind: type[B], ignored: list[str] | None, hold: Callable[[int], None]) -> B:
    """Decodes a body. If `ignored` is a list, it does so leniently and names what it drops there.

    Before the body is parsed, `hold` is called with an estimate of the memory that it will take.
    """
    size = size_of(raw)
    if excess := size.excess():
        field = _field_with_excess(raw)
        raise invalid(field, excess) if field else ApiError(400, f"The body: {excess}")
    hold(text_bytes(raw) + 200 * size.containers + 100 * size.keys + 40 * size.values)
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
        if value is None or value in refused.harmless:
            continue
        if ignored is None or not refused.is_hosted_tool:
            problem = f"not supported; {refused.advice}"
            problem += f"; {leniency.ADVICE}" if refused.is_hosted_tool else ""
            raise invalid(name, problem, code="unsupported_parameter")
        ignored.append(name)
    kind.normalize(fields)
    if ignored is not None:
        ignored += leniency.drop_hosted_tools(fields)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(fields, kind)
        if "stop" in kind.__struct_fields__:  # Only the routes that generate have `stop`.
            adopt_constraints(fields, kind.__struct_fields__)
        ignored += dict.fromkeys(repair_history(fields))
        ignored += leniency.drop_unknown_fields(fields, kind)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise _explain(str(error), kind, fields) from None


def parse_json(raw: bytes) -> Any:
    """Parses JSON. A lone surrogate, which JavaScript leaves when it cuts an emoji, is U+FFFD."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        mended, count = LONE_SURROGATE.subn(rb"\\ufffd", raw.replace(b"\\\\", rb"\u005c"))
        if not count:
            raise
        return msgspec.json.decode(mended)


def _raw_fields(raw: bytes) -> dict[str, msgspec.Raw]:
    if len(raw) <= 1 << 20:
        with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    return {}


def _field_with_excess(raw: bytes) -> str | None:
    fields = _raw_fields(raw)
    if len(fields) > limits.MAX_PARTS:
        return None
    return next((name for name, value in fields.items() if excess_of(b"[%b]" % value)), None)


def _locate_number(raw: bytes, error: msgspec.ValidationError) -> ApiError:
    """Finds the field with a number out of range, since untyped decoding does not give a path."""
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
