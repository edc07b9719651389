"""Reads the keys, the certificate and the policy again, when the server gets SIGHUP."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import structlog
from msgspec.structs import asdict

from appliance.config import Config, PolicyConfig
from appliance.errors import ConfigError
from appliance.front.http.listener import load_tls
from appliance.front.tenancy.keys import KeyRing, listed_digests, load_keys
from appliance.front.tenancy.tenant import TenantDirectory

if TYPE_CHECKING:
    from appliance.front.http.connection import HttpServer

READ_SECONDS = 10

T = TypeVar("T")
_log = structlog.get_logger()


class Reloader:
    """A broken file adds and changes nothing, but a broken key file still revokes secrets."""

    def __init__(
        self,
        reread_config: Callable[[], Config] | None,
        config: Config,
        keys: KeyRing,
        tenants: TenantDirectory,
        http: "HttpServer",
    ) -> None:
        self._reread_config = reread_config
        self._config = config  # the config that the server started with
        self._policy = config.policy
        self._keys = keys
        self._tenants = tenants
        self._http = http

    async def reload(self) -> list[str]:
        """Returns what was wrong with each file that could not be applied."""
        if self._reread_config is None or self._keys.path is None:
            _log.warning("nothing_to_reload", advice="the server was started without a config file")
            return []
        problems = []
        reload_keys = partial(self._reload_keys, self._keys.path)
        for step, kept in (
            (reload_keys, "the old keys, except those that the file no longer lists"),
            (self._reload_tls, "the old certificate"),
            (partial(self._reload_policy, self._reread_config), "the old policy"),
        ):
            try:
                await step()
            except (ConfigError, OSError) as error:
                problems.append(str(error))
                _log.error("reload_failed", error=str(error), kept=kept)
        self.warn_of_unknown_names()
        return problems

    def warn_of_unknown_names(self) -> None:
        if names := unknown_names(self._policy, self._keys):
            advice = "these [policy.keys.NAME] tables name no key, so they have no effect"
            _log.warning("policy_key_unknown", names=names, advice=advice)

    async def _reload_keys(self, path: Path) -> None:
        try:
            self._keys.keys = await _read(lambda: load_keys(path), [path])
        except ConfigError:
            with contextlib.suppress(ConfigError, OSError):  # an unreadable file revokes nothing
                listed = await _read(lambda: listed_digests(path), [path])
                if names := self._keys.keep_only(listed):
                    _log.warning("keys_revoked", names=names, keys=len(self._keys.keys))
            raise
        _log.info("keys_reloaded", keys=len(self._keys.keys))

    async def _reload_tls(self) -> None:
        server = self._config.server
        paths = [Path(p) for p in (server.tls_cert, server.tls_key, server.tls_client_ca) if p]
        if tls := await _read(lambda: load_tls(server), paths):
            self._http.tls = tls
            _log.info("tls_reloaded")

    async def _reload_policy(self, reread_config: Callable[[], Config]) -> None:
        config = await _read(reread_config, [])
        self._policy = config.policy
        self._tenants.apply(config.policy)
        _log.info("policy_reloaded", keys=len(config.policy.keys))
        if changed := _changed_settings(self._config, config):
            _log.warning(
                "restart_needed", settings=changed, advice="a reload applies only [policy]"
            )


def unknown_names(policy: PolicyConfig, keys: KeyRing) -> list[str]:
    """Returns the names in `[policy.keys.NAME]` that no key has."""
    return sorted(policy.keys.keys() - {key.name for key in keys.keys})


def _changed_settings(old: Config, new: Config) -> list[str]:
    return [
        f"{table}.{name}"
        for table, settings in asdict(new).items()
        if table != "policy"
        for name, value in asdict(settings).items()
        if value != getattr(getattr(old, table), name)
    ]


async def _read(load: Callable[[], T], paths: list[Path]) -> T:
    """Runs `load` off the event loop, with a deadline."""

    def checked() -> T:
        for path in paths:
            if path.exists() and not path.is_file():
                raise ConfigError(f"{path} is not a regular file, so it cannot be read again")
        return load()

    try:
        async with asyncio.timeout(READ_SECONDS):
            # It gets its own thread, since a read that hangs would use up a shared one for good.
            return await asyncio.wrap_future(ThreadPoolExecutor(1).submit(checked))
    except TimeoutError:  # a network file system may have gone away
        names = ", ".join(map(str, paths)) or "the config file"
        raise ConfigError(f"reading {names} took over {READ_SECONDS} seconds") from None
