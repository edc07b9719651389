"""Turns a config file's tables into a `Config`, and names the first key or value that is wrong."""

import difflib
import json
import re
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo, fields

from appliance.commands import vllm_flags
from appliance.config import Config, KeyPolicy, SamplingDefaults, Table
from appliance.errors import ConfigError
from appliance.front.tenancy.keys import KEY_NAME, KEY_NAME_RULE

_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)  # TOML takes these without quotes
_LEAST_LIKENESS = 0.6  # suggesting a setting that is less like the unknown key would mislead


def to_config(tables: dict[str, Any]) -> Config:
    _refuse_unknown_keys(tables)
    _check_key_policies(tables.get("policy", {}).get("keys", {}))
    _check_model_tables(tables.get("model", {}))
    for name, setting in settings().items():
        table, key = name.split(".")
        if key in tables.get(table, {}):
            _check_value(name, tables[table][key], setting.type)
        elif setting.required:
            raise ConfigError(f"{name} is required")
    return msgspec.convert(tables, Config)


def settings() -> dict[str, FieldInfo]:
    """Returns every setting by its dotted name."""
    return {f"{t.name}.{key.name}": key for t in fields(Config) for key in fields(t.type)}


def _refuse_unknown_keys(tables: dict[str, Any]) -> None:
    known = settings()
    table_names = [table.name for table in fields(Config)]
    for table, values in tables.items():
        if table in table_names:
            if not isinstance(values, dict):
                raise ConfigError(f"{table} must be a table: write [{table}] above its keys")
            for key, value in values.items():
                if (name := f"{table}.{key}") in known:
                    continue
                if table == "policy" and isinstance(value, dict):
                    raise _misplaced_policy(name, [key], value)
                raise ConfigError(f"unknown key {name!r}; {_hint(table, key)}")
        elif table in ("key", "keys") and isinstance(values, dict):
            raise _misplaced_policy(table, [table], values)
        elif isinstance(values, dict):
            (nearest,) = difflib.get_close_matches(table.lower(), table_names, n=1, cutoff=0)
            hint = vllm_flags.explain(table) or f"did you mean [{nearest}]?"
            raise ConfigError(f"unknown table {table!r}; {hint}")
        else:
            raise ConfigError(f"key {table!r} is outside any table; {_hint('', table)}")


def _check_key_policies(policies: object) -> None:
    known = [setting.name for setting in fields(KeyPolicy)]
    if not isinstance(policies, dict):
        raise ConfigError("policy.keys holds one table for each key: write [policy.keys.NAME]")
    for tenant, values in policies.items():
        table = _policy_table(tenant)
        if not isinstance(values, dict):
            wanted = "policy.keys.NAME" if tenant in known else table
            raise ConfigError(f"{table} must be a table: write [{wanted}] above its keys")
        if not KEY_NAME.fullmatch(tenant):
            raise ConfigError(f"[{table}]: {KEY_NAME_RULE}")
        for key, value in values.items():
            if key not in known and isinstance(value, dict):
                raise _misplaced_policy(f"{table}.{key}", ["keys", tenant, key], value)
        _check_table(table, values, KeyPolicy)


def _check_model_tables(model: dict[str, Any]) -> None:
    if isinstance(defaults := model.get("sampling_defaults"), dict):
        _check_table("model.sampling_defaults", defaults, SamplingDefaults)
    try:
        json.dumps(model.get("config_overrides"), allow_nan=False)
    except (TypeError, ValueError):
        raise ConfigError(
            "model.config_overrides holds a date, a time, inf or nan, which config.json cannot"
        ) from None


def _check_table(table: str, values: dict[str, Any], kind: type[Table]) -> None:
    """Checks the keys and values of a table that lies inside one of the file's own tables."""
    known = {setting.name: setting for setting in fields(kind)}
    for key, value in values.items():
        name = f"{table}.{key}"
        if key not in known:
            (nearest,) = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
            raise ConfigError(f"unknown key {name!r}; did you mean {table}.{nearest}?")
        _check_value(name, value, known[key].type)


def _misplaced_policy(name: str, path: list[str], values: dict[str, Any]) -> ConfigError:
    """Explains a tenant's table that lacks `policy.keys`, or whose name TOML split at its dots."""
    while values and isinstance(inner := next(iter(values.values())), dict):
        path, values = [*path, next(iter(values))], inner
    if difflib.get_close_matches(path[0].lower(), ["keys"], cutoff=0.75):
        path = path[1:]
    wanted = _policy_table(".".join(path) or "NAME")
    return ConfigError(f"unknown table {name!r}; did you mean [{wanted}]?")


def _policy_table(tenant: str) -> str:
    return f"policy.keys.{tenant if _BARE_KEY.fullmatch(tenant) else json.dumps(tenant)}"


def _hint(table: str, key: str) -> str:
    """Names the setting that was probably meant, or says what replaces a flag of vLLM's."""

    def likeness(name: str) -> float:
        known = name.partition(".")[2]
        return difflib.SequenceMatcher(None, key.lower().replace("-", "_"), known).ratio()

    def rank(name: str) -> float:
        return 2 if likeness(name) == 1 else likeness(name) + 0.25 * name.startswith(f"{table}.")

    nearest = max(settings(), key=rank)
    if likeness(nearest) < 1 and (explanation := vllm_flags.explain(key)):
        return explanation
    if likeness(nearest) < _LEAST_LIKENESS:
        return "docs/configuration.md lists every setting"
    return f"did you mean {nearest}?"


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
