"""Reduces the path of a refused field to the API's own names, so that the log can show it."""

import re

from appliance.front.api.decoding.body import Strict

MAX_PATH_PARTS = 8
_INDEX = re.compile(r"\[[0-9.]*\]")


def loggable_param(param: str | None) -> str | None:
    """Returns the path without indexes, and with `*` from the first name that is not the API's.

    Such a name is a client's text, for example an unknown field or a key of `metadata`.
    """
    if param is None:
        return None
    known = _field_names(Strict)
    shown: list[str] = []
    for part in _INDEX.sub("[]", param).split(".")[:MAX_PATH_PARTS]:
        name, bracket, _ = part.partition("[")
        if name not in known:
            return ".".join([*shown, "*"])
        shown.append(f"{name}[]" if bracket else name)
    return ".".join(shown)


def _field_names(kind: type[Strict]) -> set[str]:
    """Returns the field names of a request struct and of all its subclasses."""
    own = {"type", *kind.__struct_encode_fields__, *getattr(kind, "refused", ())}
    return own.union(*map(_field_names, kind.__subclasses__()))
