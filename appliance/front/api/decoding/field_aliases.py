"""Renames the output constraints that a lenient tenant sends under another API's field names.

Leniency drops unknown fields. If one of those held a schema or a limit, the client would get an
answer that breaks it. So the names of other servers and of our other routes are accepted.
"""

from collections.abc import Collection

from appliance.front.api.decoding.untyped import Json, objects_in
from appliance.front.errors import ApiError

# This maps the fields of llama.cpp and SGLang to their names in `structured_outputs`.
SHAPES = {"json_schema": "json", "grammar": "grammar", "ebnf": "grammar", "regex": "regex"}
LIMITS = ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict")


def adopt_constraints(fields: Json, known: Collection[str]) -> None:
    """Renames `fields` to the route's `known` ones. Raises ApiError if two formats conflict."""
    for name, ours in SHAPES.items():
        if fields.get(name) not in (None, ""):
            _add_shape(fields, ours, fields.pop(name), name)
    _adopt_updated_format(fields)
    _adopt_formats(fields, known)
    _adopt_limits(fields, known)
    if fields.get("stop") is None and "stop_sequences" in fields:
        fields["stop"] = fields.pop("stop_sequences")
    for tool in objects_in(fields.get("tools")):
        _move(tool, "strict", tool.get("function"))


def _adopt_updated_format(fields: Json) -> None:
    """An item of a Responses input may set the format for the rest of its conversation."""
    for item in reversed(objects_in(fields.get("input"))):
        match item:
            case {"type": "configuration_update", "text": {"format": dict(form)}}:
                text = fields["text"] = fields.get("text") or {}
                _move({"format": form}, "format", text)
                return


def _adopt_formats(fields: Json, known: Collection[str]) -> None:
    """Converts between chat's `response_format` and the flatter `text.format` of Responses."""
    text = fields.get("text")
    if "text" not in known:
        if isinstance(text, dict) and isinstance(text.get("format"), dict):
            _set_once(fields, "response_format", text.pop("format"), "text.format")
            if not text:
                del fields["text"]
    elif isinstance(fields.get("response_format"), dict) and isinstance(text, dict | None):
        text = fields["text"] = text or {}
        _set_once(text, "format", fields.pop("response_format"), "response_format")
    form = text.get("format") if "text" in known and isinstance(text, dict) else None
    if isinstance(form, dict):
        if isinstance(form.get("json_schema"), dict):
            form |= form.pop("json_schema")
    elif not isinstance(form := fields.get("response_format"), dict):
        return
    if form.get("type") == "json_object" and isinstance(form.get("schema"), dict):
        form["type"] = "json_schema"  # llama.cpp accepts a schema with either type.
    if "text" not in known and form.get("type") == "json_schema":
        for key in ("name", "description", "schema", "strict"):
            _move(form, key, form.setdefault("json_schema", {}))


def _adopt_limits(fields: Json, known: Collection[str]) -> None:
    ours = [name for name in ("max_tokens", *LIMITS) if name in known]
    for name in LIMITS:
        value = fields.get(name)
        if name not in known and type(value) is int and value > 0:
            del fields[name]
            for limit in [limit for limit in ours if fields.get(limit) is not None] or ours[:1]:
                stated = fields.get(limit, value)
                fields[limit] = min(stated, value) if type(stated) is int else stated or value


def _add_shape(fields: Json, key: str, value: object, param: str) -> None:
    shapes = fields["structured_outputs"] = fields.get("structured_outputs") or {}
    if isinstance(shapes, dict):
        _set_once(shapes, key, value, param)


def _set_once(holder: Json, key: str, value: object, param: str) -> None:
    if holder.get(key) not in (None, {"type": "text"}, value):
        message = f"{param}: another field gives the output a different shape; give only one"
        raise ApiError(400, message, param=param)
    holder[key] = value


def _move(source: Json, key: str, target: object) -> None:
    if key in source and isinstance(target, dict) and target.get(key) is None:
        target[key] = source.pop(key)
