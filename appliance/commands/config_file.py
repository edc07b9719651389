"""Loads the settings from a config file or from the command line, and completes their paths."""

import ipaddress
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from appliance.commands.config_tables import to_config
from appliance.config import AuthConfig, Config, ModelConfig, ServerConfig
from appliance.errors import ConfigError
from appliance.system.process import is_utf8
from appliance.system.textfile import read_text

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ROOT_PATH = re.compile(r"(/[\w~-][\w.~-]*)*", re.ASCII)
_HOST_NAME = re.compile(r"[A-Za-z0-9.-]*[A-Za-z][A-Za-z0-9.-]*")
_ROUTE_PREFIXES = ("/v1", "/health", "/metrics", "/version", "/tokenize", "/detokenize")


def load_settings(source: Path | str, overrides: Sequence[str] = ()) -> Config:
    """`source` is the path of `--config`, or the text of the command line's MODEL."""
    if isinstance(source, Path):
        return load_config(source, overrides)
    return config_for_model(source, overrides)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Returns the file's settings, with absolute paths and at least one model name.

    Each override is a `KEY=VALUE` of the command line, and counts as if it stood in the file.
    """
    text = read_text(path, "the config file")
    try:
        tables = _with_overrides(tomllib.loads(text), overrides)
        return _complete(to_config(tables), path.absolute().parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = _culprit(text, error)
        if path.suffix in (".yaml", ".yml"):
            hint = "; docs/from-vllm.md shows how to translate a config of vLLM's"
        raise ConfigError(f"{path} is not valid TOML: {error}{hint}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}{' with --set' * bool(overrides)}: {error}") from None


def reread_config(path: Path) -> Config:
    """Loads the file again, for a reload."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, so it cannot be read again")
    return load_config(path)


def config_for_model(model: str, overrides: Sequence[str] = ()) -> Config:
    """Returns the settings for trying a model without a config file. They name no key file."""
    is_folder = Path(_locate(model, Path.cwd())).is_dir()
    if model.endswith(".toml") and not is_folder:
        raise ConfigError(f"{model} is not a model; a config file needs --config {model}")
    if not model or not (is_folder or HUB_ID.fullmatch(model)):
        raise ConfigError(f"{model!r} is neither a folder nor a hub id such as Qwen/Qwen3-8B")
    # A first try should also work on a kernel that has no Landlock, and then warns.
    tables = {"model": {"source": model}, "engine": {"sandbox": "auto"}}
    tables = _with_overrides(tables, overrides)
    auth = tables.setdefault("auth", {})
    if isinstance(auth, dict):
        if "keys_file" in auth:
            raise ConfigError("auth.keys_file belongs in a config file; see `appliance start -h`")
        auth["keys_file"] = "none"  # the setting is required, and is emptied below
    config = _complete(to_config(tables), Path.cwd())
    names = config.model.names
    if not is_folder and "names" not in tables["model"]:
        names = (*names, model)  # vLLM's clients send the whole hub id
    return replace(
        config,
        model=replace(config.model, names=names),
        auth=AuthConfig("", config.auth.public_metrics),
    )


def _with_overrides(tables: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        name, _, text = override.partition("=")
        *path, key = name.strip().split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise ConfigError(f"--set {name}: {part} is not a table")
        try:
            table[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:  # the shell has taken the quotes from a string
            table[key] = text
    return tables


def _culprit(text: str, error: Exception) -> str:
    """Names the character at fault if it is not ASCII, such as a curly quote or no-break space."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    name = "" if found.isascii() else unicodedata.name(found, "control character").lower()
    return name and f"; that is a {name} (U+{ord(found):04X}), so type the line again"


def _check_dependent_settings(config: Config) -> None:
    """Refuses a setting that would have no effect without another."""
    model, speculation = config.model, config.engine.speculation
    if speculation == "draft" and model.draft_source is None:
        raise ConfigError('engine.speculation = "draft" needs model.draft_source')
    if speculation != "draft" and model.draft_source is not None:
        raise ConfigError(
            f'model.draft_source needs engine.speculation = "draft", and that is "{speculation}"'
        )
    if model.draft_revision is not None and model.draft_source is None:
        raise ConfigError("model.draft_revision needs model.draft_source")
    if model.max_image_tokens is not None and not model.images:
        raise ConfigError("model.max_image_tokens needs model.images = true")


def _complete(config: Config, base: Path) -> Config:
    _check_dependent_settings(config)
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
