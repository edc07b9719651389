"""`appliance start`: serves the model until a signal stops it."""

import json
import os
import shlex
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from appliance.commands import exit_status
from appliance.errors import ConfigError
from appliance.system.process import forbid_core_dumps, set_title

# These are blocked until the event loop can act on them, so a stop is clean from the first moment.
_SIGNALS = {int(signal.SIGTERM), int(signal.SIGINT), int(signal.SIGHUP)}
_QUESTION = "What is the capital of France?"


def run(source: Path | str, overrides: Sequence[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    failure = None
    try:
        forbid_core_dumps()
        if isinstance(source, Path):
            _serve_config_file(source)
        else:
            _serve_model(source, overrides)
    except Exception as error:
        failure = error

    from appliance.front.telemetry import logs

    if failure is not None:
        logs.report_fatal(failure)
    logs.flush()
    # Everything is cleaned up. A download or a tokenizer may still be at work in some thread, and
    # a normal exit would wait for it.
    os._exit(exit_status(failure) if failure else 0)


def _serve_config_file(path: Path) -> None:
    from appliance.commands.config_file import load_config, reread_config
    from appliance.front.service.main import serve
    from appliance.front.tenancy.keys import KeyRing

    set_title(f"appliance-front start --config {path}")
    config = load_config(path)
    keys = KeyRing(Path(config.auth.keys_file))
    reread = partial(reread_config, path.absolute())
    serve(config, keys, _SIGNALS, reread_config=reread, on_ready=lambda _: None)


def _serve_model(model: str, overrides: Sequence[str]) -> None:
    """Serves with a new key, which is kept in memory only and printed once the server is ready."""
    from appliance.commands.config_file import config_for_model
    from appliance.commands.config_tables import settings
    from appliance.front.service.main import serve
    from appliance.front.tenancy.keys import KeyRing

    set_title(f"appliance-front start {model}")
    config = config_for_model(model, overrides)
    keys, secret = KeyRing.temporary("local")

    def on_ready(url: str) -> None:
        from appliance.front.telemetry import logs

        logs.flush()  # a terminal shows both streams, and this should come last
        print(invitation(url, config.model.names[0], secret), flush=True)

    try:
        serve(config, keys, _SIGNALS, reread_config=None, on_ready=on_ready)
    except ConfigError as error:
        if any(name in str(error) for name in settings()):
            raise ConfigError(f"{error} (give a setting as --set KEY=VALUE)") from None
        raise


def invitation(url: str, model: str, secret: str) -> str:
    """Returns what a client needs, and a curl command that asks the server a question."""
    body = {"model": model, "messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 512}
    headers = ("-H", f"Authorization: Bearer {secret}", "-H", "Content-Type: application/json")
    route = f"{url}/v1/chat/completions"
    curl = shlex.join(("curl", "-sS", route, *headers, "-d", json.dumps(body)))
    return (
        "\nThe server is ready, and Ctrl-C stops it.\n\n"
        f"  Base URL  {url}/v1\n  Model     {model}\n  API key   {secret}\n\n"
        f"Try it from another terminal:\n\n{curl}\n"
    )
