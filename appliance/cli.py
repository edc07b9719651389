"""Parses the command line, and runs the chosen module of `appliance.commands`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from appliance.commands import EXIT_FAILURE, exit_status
from appliance.errors import ConfigError
from appliance.system.process import mend_inheritance

COMMANDS = {
    "start": "Serve the model until SIGTERM or SIGINT. SIGHUP reloads keys, policy and TLS.",
    "reload": "Make a running server reload its keys, policy and certificate.",
    "check": "Print the memory plan, and validate the config, model, keys, TLS and store.",
    "selftest": "Compare this device's kernels with the reference, and check the model's answers.",
    "fetch": "Download a model's safetensors, config and tokenizer, and write SHA256SUMS.",
    "keygen": "Print a new secret once, and append its digest to the key file.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    mend_inheritance()
    options = vars(_parser().parse_args(arguments))
    try:
        status: int = import_module(f"appliance.commands.{options.pop('command')}").run(**options)
    except (ConfigError, OSError) as error:
        sys.stdout.flush()
        print(f"appliance: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return exit_status(error)
    except KeyboardInterrupt:
        return EXIT_FAILURE
    return status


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
    for name, text in COMMANDS.items():
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(command=name)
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
