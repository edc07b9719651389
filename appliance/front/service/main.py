"""The order in which a server starts. The engine boots while the web stack is still importing."""

from collections.abc import Callable
from pathlib import Path

from appliance.config import Config
from appliance.front.api.store.database import check_header
from appliance.front.http.listener import load_tls, open_listener
from appliance.front.ipc.launcher import Launcher
from appliance.front.tenancy.keys import KeyRing
from appliance.hub.fingerprint import pin_model


def serve(
    config: Config,
    keys: KeyRing,
    blocked_signals: set[int],
    *,
    reread_config: Callable[[], Config] | None,
    on_ready: Callable[[str], None],
) -> None:
    """Serves until a signal has drained the server.

    A reload calls `reread_config` on a thread. It is None for a server that has no files.
    `on_ready` is called once, with the server's URL, when the first request could be served.
    """
    tls = load_tls(config.server)
    if config.responses.store_path:
        check_header(Path(config.responses.store_path))
    pinned = pin_model(config, downloads=False)
    with open_listener(config.server) as listener, Launcher(config) as launcher:
        if pinned and not config.model.verify:
            launcher.start(pinned)

        import asyncio

        from appliance.front.telemetry import logs

        logs.configure()

        from appliance.front.service.service import Service

        async def run() -> None:
            service = Service(reread_config, config, keys, listener, tls, launcher, on_ready)
            await service.run(pinned, blocked_signals)

        # `asyncio.run` would end by waiting for every thread of the default executor.
        asyncio.new_event_loop().run_until_complete(run())
