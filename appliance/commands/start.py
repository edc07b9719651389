"""`appliance start`: serves the model until a signal stops it."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

from appliance.commands import exit_status
from appliance.system.process import forbid_core_dumps, set_title


def run(config_file: Path) -> int:
    # These wait until the event loop can act on them, so a stop is clean from the first moment.
    signals = {int(signal.SIGTERM), int(signal.SIGINT), int(signal.SIGHUP)}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    failure = None
    try:
        _serve(config_file, signals)
    except Exception as error:
        failure = error

    from appliance.front.telemetry import logs

    if failure is not None:
        logs.report_fatal(failure)
    logs.flush()
    # Everything is cleaned up. A download or a tokenizer may still be at work in some thread, and
    # a normal exit would wait for it.
    os._exit(exit_status(failure) if failure else 0)


def _serve(config_file: Path, blocked_signals: set[int]) -> None:
    from appliance.front.api.store.file import check_header
    from appliance.front.http.listener import load_tls, open_listener
    from appliance.front.ipc.launcher import Launcher
    from appliance.front.service.configfile import load_config
    from appliance.front.tenancy.keys import KeyRing
    from appliance.hub.fingerprint import pin_model

    set_title(f"appliance-front start --config {config_file}")
    forbid_core_dumps()
    config = load_config(config_file)
    keys = KeyRing(Path(config.auth.keys_file))
    tls = load_tls(config.server)
    if config.responses.store_path:
        check_header(Path(config.responses.store_path))
    pinned = pin_model(config, downloads=False)
    with ExitStack() as stack:
        listener = stack.enter_context(open_listener(config.server))
        launcher = stack.enter_context(Launcher(config))
        if pinned and not config.model.verify:
            launcher.start(pinned)

        import asyncio

        from appliance.front.telemetry import logs

        logs.configure()

        from appliance.front.service.service import Service

        async def run() -> None:
            service = Service(config_file, config, keys, listener, tls, launcher)
            await service.run(pinned, blocked_signals)

        # Not `asyncio.run`, which ends by waiting for every thread of the default executor.
        asyncio.new_event_loop().run_until_complete(run())
