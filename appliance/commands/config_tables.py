"""Turns a config file's tables into a `Config`, and names the first key or value that is wrong."""

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import StructMeta
from msgspec.structs import FieldInfo, fields

from appliance.commands import vllm_flags
from appliance.config import Config, KeyPolicy, Table
from appliance.errors import ConfigError
from appliance.front.tenancy.keys import KEY_NAME, KEY_NAME_RULE

_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)  # TOML takes these without quotes
_TENANTS = ["policy", "keys"]
_SAME = 2  # the likeness of a setting that has the same name in another table
_LEAST_LIKENESS = 0.75  # suggesting a setting that is less like the unknown key would mislead


def to_config(tables: dict[str, Any]) -> Config:
    _check_table([], tables, Config)
    for name, setting in settings().items():
        table, key = name.split(".")
        if setting.required and key not in tables.get(table, {}):
            raise ConfigError(f"{name} is required")
    try:
        json.dumps(tables["model"].get("config_overrides"), allow_nan=False)
    except (TypeError, ValueError):
        raise ConfigError(
            "model.config_overrides holds a date, a time, inf or nan, which config.json cannot"
        ) from None
    return msgspec.convert(tables, Config)


def settings() -> dict[str, FieldInfo]:
    """Returns every setting by its dotted name."""
    return {f"{t.name}.{key.name}": key for t in fields(Config) for key in fields(t.type)}


def _check_table(path: list[str], values: object, kind: type[Table]) -> None:
    if not isinstance(values, dict):
        raise ConfigError(f"{_name(path)} must be a table: write [{_name(path)}] above its keys")
    known = {setting.name: setting.type for setting in fields(kind)}
    for key, value in values.items():
        if key not in known:
            raise ConfigError(_explain_unknown(path, key, value, known))
        if [*path, key] == _TENANTS:
            _check_tenants(value)
        elif isinstance(known[key], StructMeta):
            _check_table([*path, key], value, known[key])
        else:
            _check_value(_name([*path, key]), value, known[key])


def _check_tenants(policies: object) -> None:
    if not isinstance(policies, dict) or any(
        key in KeyPolicy.__struct_fields__ and not isinstance(value, dict)
        for key, value in policies.items()
    ):
        raise ConfigError("policy.keys holds one table for each key: write [policy.keys.NAME]")
    for tenant, values in policies.items():
        if not KEY_NAME.fullmatch(tenant):
            raise ConfigError(f"[{_name([*_TENANTS, tenant])}]: {KEY_NAME_RULE}")
        _check_table([*_TENANTS, tenant], values, KeyPolicy)


def _name(path: list[str]) -> str:
    return ".".join(part if _BARE_KEY.fullmatch(part) else json.dumps(part) for part in path)


def _explain_unknown(path: list[str], key: str, value: object, known: Iterable[str]) -> str:
    """Names what was probably meant, or says what takes the place of a flag of vLLM's."""
    name, siblings = _name([*path, key]), [_name([*path, sibling]) for sibling in known]
    if isinstance(value, dict) and [*path, key][0] in ("policy", "key", "keys"):
        return f"unknown table {name!r}; did you mean [{_tenant_table([*path[1:], key], value)}]?"
    if path:
        problem, candidates, form = f"unknown key {name!r}", [*siblings, *settings()], "{}"
    elif isinstance(value, dict):
        problem, candidates, form = f"unknown table {name!r}", siblings, "[{}]"
    else:
        problem, candidates, form = f"key {name!r} is outside any table", [*settings()], "{}"

    def likeness(candidate: str) -> float:
        spelled = key.lower().replace("-", "_")
        ratio = difflib.SequenceMatcher(None, spelled, candidate.rpartition(".")[2]).ratio()
        return _SAME if ratio == 1 else ratio + 0.25 * (candidate in siblings)

    nearest = max(candidates, key=likeness)
    if likeness(nearest) < _SAME and (explanation := vllm_flags.explain(key)):
        return f"{problem}; {explanation}"
    if likeness(nearest) < _LEAST_LIKENESS:
        return f"{problem}; docs/configuration.md lists every setting"
    return f"{problem}; did you mean {form.format(nearest)}?"


def _tenant_table(path: list[str], values: dict[str, Any]) -> str:
    """Mends a tenant's table that lacks `policy.keys`, or whose name TOML split at its dots."""
    while values and isinstance(inner := next(iter(values.values())), dict):
        path, values = [*path, next(iter(values))], inner
    if difflib.get_close_matches(path[0].lower(), ["keys"], cutoff=0.75):
        path = path[1:]
    return _name([*_TENANTS, ".".join(path) or "NAME"])


def _check_value(name: str, value: object, annotation: Any) -> None:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        choices = _choices(annotation)
        reason = str(error).replace(" | null", "").replace("`", "")
        if choices and "enum" in reason:
            if isinstance(value, list):
                value = next(item for item in value if f'"{item}"' not in choices)
            reason = f"{value!r} is not one of {', '.join(choices)}"
        elif name == "engine.device":
            reason = f'{value!r} is not "auto", "cpu", "cuda" or "cuda:N"'
        raise ConfigError(f"{name}: {reason[0].lower()}{reason[1:]}") from None


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f'"{choice}"' for choice in get_args(annotation)]
    if annotation is bool:
        return ["true", "false"]
    return [choice for member in get_args(annotation) for choice in _choices(member)]
