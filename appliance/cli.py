"""The `appliance` command: its subcommands, their arguments and their exit statuses.

Each command imports what it needs when it needs it. `start` has the engine booting before the web
stack is imported, and only `selftest` brings torch into this process.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from appliance.errors import ConfigError
from appliance.system.process import forbid_core_dumps, mend_inheritance, set_title

EXIT_FAILURE = 1
EXIT_CONFIG = 78  # EX_CONFIG: starting again will not help


def main(arguments: Sequence[str] | None = None) -> int:
    mend_inheritance()
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        status: int = command(**options)
    except (ConfigError, OSError) as error:
        sys.stdout.flush()
        print(f"appliance: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return EXIT_CONFIG if isinstance(error, ConfigError) else EXIT_FAILURE
    except KeyboardInterrupt:
        return EXIT_FAILURE
    return status


def start(config_file: Path) -> int:
    """Serve the model until SIGTERM or SIGINT. SIGHUP reloads keys, policy and certificate."""
    # These wait until the event loop can act on them, so a stop is clean from the first moment.
    signals = {int(signal.SIGTERM), int(signal.SIGINT), int(signal.SIGHUP)}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    failure = None
    try:
        _serve(config_file, signals)
    except Exception as error:
        failure = error

    from appliance.front.telemetry import logs

    status = 0
    if failure is not None:
        logs.report_fatal(failure)
        status = EXIT_CONFIG if isinstance(failure, ConfigError) else EXIT_FAILURE
    logs.flush()
    # Everything is cleaned up. A download or a tokenizer may still be at work in some thread, and
    # a normal exit would wait for it.
    os._exit(status)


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


def reload(pid: int) -> int:
    """Have a running server reload its keys, policy and certificate, and fail if that does."""
    from appliance.front.service.reload_request import request_reload

    request_reload(pid)
    return 0


def check(config_file: Path) -> int:
    """Validate config, keys, TLS, store and model, loading no weights; print the memory plan."""
    from appliance.commands.check import check_all
    from appliance.front.service.configfile import load_config

    for subject, finding in check_all(load_config(config_file)):
        print(f"{subject:<18}{finding}", flush=True)
    return 0


def selftest(config_file: Path) -> int:
    """Compare this device's kernels with the reference, and check the model's answers."""
    from appliance.front.ipc.launcher import ENGINE_SETTINGS, launch_of
    from appliance.front.service.configfile import load_config
    from appliance.hub.source import download, find_draft, find_model

    config = load_config(config_file)
    folder = find_model(config.model) or download(config.model)
    os.environ.update(ENGINE_SETTINGS)

    from appliance.front.text.model import load_text
    from appliance.front.text.passages import sanity_passages
    from appliance.spec import load_spec
    from appliance.worker.selftest import main as run_selftest

    launch = launch_of(config, folder, find_draft(config.model, downloads=True))
    vocab_size = load_spec(folder, config.model.config_overrides).vocab_size
    return run_selftest(launch, sanity_passages(load_text(folder, config.model, vocab_size)))


def fetch(hub_id: str, folder: Path, revision: str | None) -> int:
    """Download a model's safetensors, config and tokenizer, and write SHA256SUMS."""
    from appliance.hub.fetching import fetch_revision
    from appliance.hub.source import SUMS_FILE

    names = fetch_revision(hub_id, folder, revision)
    print(f"{len(names)} files of {hub_id} are in {folder}, and listed in its {SUMS_FILE}.")
    return 0


def keygen(name: str, keys_file: Path) -> int:
    """Print a new secret once, and append its digest to the key file."""
    from appliance.front.tenancy.keys import add_key

    print(add_key(keys_file, name))
    if sys.stdout.isatty():
        print("It is shown only once. A running server takes it on SIGHUP.", file=sys.stderr)
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_FAILURE, f"{self.format_usage()}{self.prog}: {message}\n")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"appliance {version('appliance')}")
        parser.exit()


def _process_id(text: str) -> int:
    """To `kill`, zero and negative numbers mean whole groups of processes."""
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not the id of a process")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="appliance",
        description="One language model on one device behind the OpenAI API.",
        epilog="Exit status: 0 done; 78 a bad config, key file or model; 1 any other failure.",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, default=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (start, reload, check, selftest, fetch, keygen):
        name, text = command.__name__, command.__doc__
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(command=command)
    for name in ("start", "check", "selftest"):
        parsers[name].add_argument(
            "--config", dest="config_file", type=Path, required=True, metavar="FILE"
        )
    parsers["reload"].add_argument("pid", type=_process_id, metavar="PID", help="the front's")
    parsers["fetch"].add_argument("hub_id", metavar="HUB_ID")
    parsers["fetch"].add_argument("folder", type=Path, metavar="FOLDER")
    parsers["fetch"].add_argument("--revision", metavar="R", help="a branch, tag or commit")
    parsers["keygen"].add_argument("name", metavar="NAME", help="shown in logs and metrics")
    parsers["keygen"].add_argument("--keys-file", type=Path, required=True, metavar="FILE")
    return parser
