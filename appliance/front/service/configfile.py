"""Loads a config file strictly, and says in one line what is wrong with it."""

import difflib
import ipaddress
import json
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo, fields, replace

from appliance.config import Config, KeyPolicy, ModelConfig, SamplingDefaults, ServerConfig, Table
from appliance.errors import ConfigError
from appliance.front.tenancy.keys import KEY_NAME, KEY_NAME_RULE
from appliance.system.process import is_utf8
from appliance.system.textfile import read_text

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ROOT_PATH = re.compile(r"(/[\w~-][\w.~-]*)*", re.ASCII)
_HOST_NAME = re.compile(r"[A-Za-z0-9.-]*[A-Za-z][A-Za-z0-9.-]*")
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)  # what TOML takes without quotes
_ROUTE_PREFIXES = ("/v1", "/health", "/metrics", "/version", "/tokenize", "/detokenize")


def load_config(path: Path) -> Config:
    """The settings, with absolute paths and at least one model name."""
    text = read_text(path, "the config file")
    try:
        tables = tomllib.loads(text)
        _refuse_unknown_keys(tables)
        _check_key_policies(tables.get("policy", {}).get("keys", {}))
        _check_model_tables(tables.get("model", {}))
        return _complete(_convert(tables), path.absolute().parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_culprit(text, error)}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def settings() -> dict[str, FieldInfo]:
    """Every setting, by its dotted name."""
    return {f"{t.name}.{key.name}": key for t in fields(Config) for key in fields(t.type)}


def _culprit(text: str, error: Exception) -> str:
    """Names the character at fault if it is not ASCII, such as a curly quote or no-break space."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    name = "" if found.isascii() else unicodedata.name(found, "control character").lower()
    return name and f"; that is a {name} (U+{ord(found):04X}), so type the line again"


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
            raise ConfigError(f"unknown table {table!r}; did you mean [{nearest}]?")
        else:
            raise ConfigError(f"key {table!r} is outside any table; {_hint('', table)}")


def _check_key_policies(policies: object) -> None:
    known = [setting.name for setting in fields(KeyPolicy)]
    if not isinstance(policies, dict):
        raise ConfigError("policy.keys holds one table for each key: write [policy.keys.NAME]")
    for key_name, values in policies.items():
        table = _policy_table(key_name)
        if not isinstance(values, dict):
            wanted = "policy.keys.NAME" if key_name in known else table
            raise ConfigError(f"{table} must be a table: write [{wanted}] above its keys")
        if not KEY_NAME.fullmatch(key_name):
            raise ConfigError(f"[{table}]: {KEY_NAME_RULE}")
        for key, value in values.items():
            if key not in known and isinstance(value, dict):
                raise _misplaced_policy(f"{table}.{key}", ["keys", key_name, key], value)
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
    """For a key's table that lacks `policy.keys`, or whose name TOML has split at its dots."""
    while values and isinstance(inner := next(iter(values.values())), dict):
        path, values = [*path, next(iter(values))], inner
    if difflib.get_close_matches(path[0].lower(), ["keys"], cutoff=0.75):
        path = path[1:]
    wanted = _policy_table(".".join(path) or "NAME")
    return ConfigError(f"unknown table {name!r}; did you mean [{wanted}]?")


def _policy_table(key_name: str) -> str:
    return f"policy.keys.{key_name if _BARE_KEY.fullmatch(key_name) else json.dumps(key_name)}"


def _hint(table: str, key: str) -> str:
    def likeness(name: str) -> float:
        home, _, known = name.partition(".")
        ratio = difflib.SequenceMatcher(None, key.lower().replace("-", "_"), known).ratio()
        return 2 if known == key else ratio + 0.25 * (home == table)

    return f"did you mean {max(settings(), key=likeness)}?"


def _convert(tables: dict[str, Any]) -> Config:
    known = settings()
    for name, setting in known.items():
        table, key = name.split(".")
        if key in tables.get(table, {}):
            _check_value(name, tables[table][key], setting.type)
        elif setting.required:
            raise ConfigError(f"{name} is required")
    return msgspec.convert(tables, Config)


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


def _check_draft(config: Config) -> None:
    model, speculation = config.model, config.engine.speculation
    if speculation == "draft" and model.draft_source is None:
        raise ConfigError('engine.speculation = "draft" needs model.draft_source')
    if speculation != "draft" and model.draft_source is not None:
        raise ConfigError(
            f'model.draft_source needs engine.speculation = "draft", and that is "{speculation}"'
        )
    if model.draft_revision is not None and model.draft_source is None:
        raise ConfigError("model.draft_revision needs model.draft_source")


def _complete(config: Config, base: Path) -> Config:
    _check_draft(config)
    store_path = config.responses.store_path
    return replace(
        config,
        model=_complete_model(config.model, base),
        server=_complete_server(config.server, base),
        auth=replace(config.auth, keys_file=_locate(config.auth.keys_file, base)),
        responses=replace(config.responses, store_path=store_path and _locate(store_path, base)),
    )


def _complete_model(model: ModelConfig, base: Path) -> ModelConfig:
    def complete(prefix: str, source: str, revision: str | None) -> str:
        folder = Path(_locate(source, base))
        # "models/llama" has the shape of a hub id, but is a path where "models" is a folder.
        if HUB_ID.fullmatch(source) and not folder.parent.is_dir():
            if model.verify:
                raise ConfigError(
                    f"model.verify needs a folder as model.{prefix}source: `appliance fetch` "
                    "writes its checksums"
                )
            return source
        if revision is not None:
            raise ConfigError(
                f"model.{prefix}revision needs a hub id, and model.{prefix}source is a folder"
            )
        return str(folder)

    source = complete("", model.source, model.revision)
    draft = model.draft_source and complete("draft_", model.draft_source, model.draft_revision)
    folder = Path(_locate(model.source, base))
    names = model.names or (folder.resolve().name if folder.name == ".." else folder.name,)
    if len(set(names)) < len(names):
        raise ConfigError("model.names has a name twice")
    template = model.chat_template and _locate(model.chat_template, base)
    return replace(model, source=source, draft_source=draft, names=names, chat_template=template)


def _complete_server(server: ServerConfig, base: Path) -> ServerConfig:
    if (server.tls_cert is None) != (server.tls_key is None):
        raise ConfigError("server.tls_cert and server.tls_key go together: set both or neither")
    if server.tls_client_ca and not server.tls_cert:
        raise ConfigError("server.tls_client_ca needs server.tls_cert and server.tls_key")
    host = re.sub(r"^\[(.*)\]\Z", r"\1", server.host)
    try:
        ipaddress.ip_address(host)
    except ValueError:
        if not _HOST_NAME.fullmatch(host):
            raise ConfigError(f"server.host: {host!r} is no IP address or host name") from None
    root_path = server.root_path.rstrip("/")
    if not _ROOT_PATH.fullmatch(root_path):
        raise ConfigError(f'server.root_path: {root_path!r} is not a plain path such as "/llm"')
    if root_path in _ROUTE_PREFIXES:
        raise ConfigError(f"server.root_path: {root_path} is part of the routes; leave it out")
    return replace(
        server,
        host=host,
        root_path=root_path,
        tls_cert=server.tls_cert and _locate(server.tls_cert, base),
        tls_key=server.tls_key and _locate(server.tls_key, base),
        tls_client_ca=server.tls_client_ca and _locate(server.tls_client_ca, base),
    )


def _locate(path: str, base: Path) -> str:
    if not path.isprintable():
        raise ConfigError(f"the path {path!r} holds a control character; use / between folders")
    try:
        located = str(base / Path(path).expanduser())
    except RuntimeError:
        raise ConfigError(f"the path {path!r} names a home folder that does not exist") from None
    if not is_utf8(located):
        raise ConfigError(
            f"the path {located!r} or the locale is not UTF-8; rename it, or set LC_ALL=C.UTF-8"
        )
    return located
