"""`appliance start`: serves the model until a signal stops it."""

import os
import signal
from functools import partial
from pathlib import Path

from appliance.commands import exit_status
from appliance.config import Config
from appliance.errors import ConfigError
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
    from appliance.front.service.configfile import load_config
    from appliance.front.service.main import serve
    from appliance.front.tenancy.keys import KeyRing

    set_title(f"appliance-front start --config {config_file}")
    forbid_core_dumps()
    config = load_config(config_file)
    keys = KeyRing(Path(config.auth.keys_file))
    reread = partial(_reread, config_file.absolute())
    serve(config, keys, blocked_signals, reread_config=reread, on_ready=lambda _: None)


def _reread(path: Path) -> Config:
    from appliance.front.service.configfile import load_config

    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, so it cannot be read again")
    return load_config(path)
