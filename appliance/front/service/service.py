"""Connects the parts of the front process, and takes them from the start to the drain."""

import asyncio
import contextlib
import gc
import signal
import socket
import ssl
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, get_args

import structlog
from starlette.routing import Route

from appliance.config import Config
from appliance.front.api.store.response_store import ResponseStore
from appliance.front.errors import DRAINING, STARTING, ApiError, unavailable
from appliance.front.helpers.pool import Cause, Helpers
from appliance.front.http.connection import HttpServer
from appliance.front.http.listener import describe, is_beyond_loopback
from appliance.front.http.middleware import Middleware
from appliance.front.ipc.engine_client import EngineClient
from appliance.front.ipc.launcher import Launcher
from appliance.front.ipc.supervisor import Supervisor
from appliance.front.service import systemd
from appliance.front.service.allocator import trim_when_idle, tune_allocator
from appliance.front.service.app import App
from appliance.front.service.reload import Reloader
from appliance.front.service.reload_request import waiting_commands
from appliance.front.service.store_upkeep import collect_store_metrics, sweep_regularly
from appliance.front.telemetry.families import Snapshot, by_label, counter, gauge
from appliance.front.telemetry.metrics import Metrics
from appliance.front.tenancy.keys import KeyRing
from appliance.front.tenancy.tenant import TenantDirectory
from appliance.hub.checksums import verify
from appliance.hub.fingerprint import PinnedModel, pin_model
from appliance.spec import load_spec
from appliance.wire import Passage

if TYPE_CHECKING:
    from appliance.front.text.model import TextModel

VERSION = version("appliance")
FLUSH_SECONDS = 2
SWITCH_SECONDS = 0.001  # the event loop waits this long for the GIL after each system call

_log = structlog.get_logger()


class Service:
    """The running front. It must be created and run in the main thread's event loop."""

    def __init__(
        self,
        reread_config: Callable[[], Config] | None,
        config: Config,
        keys: KeyRing,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        launcher: Launcher,
        on_ready: Callable[[str], None],
    ) -> None:
        self._on_ready = on_ready
        tune_allocator()
        sys.setswitchinterval(SWITCH_SECONDS)
        self._config = config
        self._keys = keys
        self._url = describe(listener, tls is not None) + config.server.root_path
        self._metrics = metrics = Metrics(VERSION, config.model.names[0])
        self._engine_client = EngineClient(config, metrics)
        self._supervisor = Supervisor(
            config.engine, launcher, self._engine_client, metrics.engine, self._announce
        )
        self._app = App(VERSION, metrics, self._check_health)
        self._tenants = TenantDirectory(config.policy)
        self._middleware = Middleware(self._app, keys, self._tenants, config, self._app.record)
        self._http = HttpServer(listener, tls, self._middleware, config.limits, self._app.record)
        self._reloader = Reloader(reread_config, config, keys, self._tenants, self._http)
        self._resources = contextlib.ExitStack()  # closed once the last request has ended
        self._helpers = Helpers(config.engine.sandbox, images=config.model.images)
        self._helper_failures = Counter(dict.fromkeys(get_args(Cause), 0))
        self._helpers.on_failure = lambda cause: self._helper_failures.update([cause])
        self._resources.callback(self._helpers.close)
        self._hangup = asyncio.Event()
        self._reload_failed = False
        metrics.collectors.append(self._collect_metrics)
        metrics.tenants.update(key.name for key in keys.keys)
        self._has_served = False
        self._stop_signals: asyncio.Queue[None] = asyncio.Queue()
        if keys.is_exposed():
            _log.warning("key_file_exposed", path=str(keys.path), advice="chmod o-r")
        if tls is None and is_beyond_loopback(listener):
            advice = (
                "keys and prompts cross the network unencrypted; set server.tls_cert and "
                "server.tls_key, unless a proxy ends TLS and the network behind it is trusted"
            )
            _log.warning("plain_http_exposed", url=self._url, advice=advice)

    async def run(self, pinned: PinnedModel | None, blocked_signals: set[int]) -> None:
        """Returns after a drain. `pinned` is the model, unless it has yet to be downloaded."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop_signals.put_nowait, None)
        loop.add_signal_handler(signal.SIGHUP, self._hangup.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked_signals)
        _log.info("listening", url=self._url, version=VERSION, keys=len(self._keys.keys))
        self._reloader.warn_of_unknown_names()
        reloading = asyncio.create_task(self._reload_when_asked())
        watchdog = asyncio.create_task(systemd.feed_watchdog())
        trimming = asyncio.create_task(trim_when_idle(lambda: not self._middleware.open_requests))
        serving = asyncio.create_task(self._serve(pinned))
        draining = asyncio.create_task(self._drain())
        await asyncio.wait([serving, draining], return_when=asyncio.FIRST_COMPLETED)
        self._middleware.draining = True
        self._engine_client.detach(*DRAINING)
        for task in (serving, draining, trimming, reloading):
            task.cancel()
        await self._http.close(FLUSH_SECONDS)
        self._resources.close()
        watchdog.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving  # raises what made it give up
        _log.info("stopped")

    async def _serve(self, pinned: PinnedModel | None) -> None:
        """Loads the store, the engine and the API side by side, and then keeps them running."""
        try:
            async with asyncio.TaskGroup() as tasks:
                opening = tasks.create_task(self._open_store())
                pinned = await self._obtain_model(pinned)
                systemd.notify("STATUS=Loading the model")
                tasks.create_task(self._supervisor.run(pinned))
                text, passages = await asyncio.to_thread(self._load_text, pinned)
                self._supervisor.check_with(passages)
                store = await opening
                tasks.create_task(sweep_regularly(store))
                self._app.add_api(await asyncio.to_thread(self._build_routes, text, store))
                # The libraries' objects are never freed, so later collections can skip them.
                gc.collect()
                gc.freeze()
                self._announce()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _open_store(self) -> ResponseStore:
        """Opening checks the whole file, which can take minutes. /health answers meanwhile."""
        store = await asyncio.to_thread(ResponseStore, self._config.responses)
        self._resources.enter_context(store)
        store.share_of = lambda name: self._tenants.policy_of(name).share
        self._metrics.tenants.update(store.held_bytes)
        self._metrics.collectors.append(partial(collect_store_metrics, store))
        return store

    async def _obtain_model(self, pinned: PinnedModel | None) -> PinnedModel:
        model = self._config.model
        if pinned is None:
            _log.info("downloading", model=model.source)
            systemd.notify(f"STATUS=Downloading {model.source}")
            pinned = await asyncio.to_thread(pin_model, self._config, downloads=True)
            assert pinned is not None
        if model.verify:
            systemd.notify("STATUS=Verifying the model's checksums")
            counts = (verify(folder, images=model.images) for folder in pinned.folders)
            files = await asyncio.to_thread(sum, counts)
            _log.info("model_verified", files=files)
        return pinned

    def _load_text(self, pinned: PinnedModel) -> tuple["TextModel", list[Passage]]:
        """Returns the tokenizer and the template, and the texts of the engine's sanity check."""
        # These imports take a second, so they run while the engine boots and /health answers.
        from appliance.front.text.model import load_text
        from appliance.front.text.passages import sanity_passages

        folder = pinned.folder
        try:
            vocab_size = load_spec(folder, self._config.model.config_overrides).vocab_size
            text = load_text(folder, self._config.model, vocab_size)
        finally:
            pinned.check_unchanged()
        text.log_formats()
        return text, sanity_passages(text)

    def _build_routes(self, text: "TextModel", store: ResponseStore) -> list[Route]:
        from appliance.front.api.routes.table import build_routes

        self._helpers.start()
        return build_routes(text, self._engine_client, self._config, store, self._helpers)

    async def _drain(self) -> None:
        """Waits for a signal, then for the open requests. A second signal ends the wait."""
        await self._stop_signals.get()
        self._middleware.draining = True
        open_requests, seconds = self._middleware.open_requests, self._config.server.drain_seconds
        _log.info("draining", open_requests=len(open_requests), seconds=seconds)
        extension = round((seconds + 3 * FLUSH_SECONDS + 10) * 1e6)
        systemd.notify("STOPPING=1", "STATUS=Draining", f"EXTEND_TIMEOUT_USEC={extension}")
        deadline = time.monotonic() + seconds
        while open_requests and self._stop_signals.empty():
            if time.monotonic() >= deadline:
                _log.warning("drain_timed_out", open_requests=len(open_requests))
                return
            await asyncio.sleep(0.02)

    async def _reload_when_asked(self) -> None:
        while True:
            await self._hangup.wait()
            self._hangup.clear()
            with waiting_commands() as answer:
                problems = await self._reloader.reload()
                self._reload_failed = bool(problems)
                self._metrics.tenants.update(key.name for key in self._keys.keys)
                self._announce()
                answer(problems)

    def _check_health(self) -> None:
        if self._middleware.draining:
            raise unavailable(*DRAINING)
        self._engine_client.ready()
        if not self._app.has_api:
            raise unavailable(*STARTING)

    def _is_healthy(self) -> bool:
        try:
            self._check_health()
        except ApiError:
            return False
        return True

    def _collect_metrics(self, _tenants: Collection[str]) -> Iterator[Snapshot]:
        yield gauge("appliance_healthy", "1 while /health is 200.", self._is_healthy())
        yield gauge("appliance_connections", "Open connections.", len(self._http.connections))
        text = "1 if the last reload met a broken file."
        yield gauge("appliance_reload_failed", text, self._reload_failed)
        text = "Tasks on which a helper process crashed or passed a limit."
        failures = by_label("cause", self._helper_failures)
        yield counter("appliance_helper_failures_total", text, failures)

    def _announce(self) -> None:
        name = self._config.model.names[0]
        if self._is_healthy():
            warning = "; the last reload failed" if self._reload_failed else ""
            systemd.notify("READY=1", f"STATUS=Serving {name} at {self._url}{warning}")
            if not self._has_served:
                _log.info("ready", url=self._url, model=name)
                self._on_ready(self._url)
            self._has_served = True
        elif self._has_served and not self._middleware.draining:
            systemd.notify("STATUS=Restarting the engine")
