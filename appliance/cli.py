"""Parses the command line, and runs the chosen function of `appliance.commands`.

A command's module is imported only once it is chosen, which keeps every command's start quick.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from appliance.commands import EXIT_FAILURE, exit_status, vllm_flags
from appliance.errors import ConfigError
from appliance.system.process import reset_inherited_state

if TYPE_CHECKING:
    from appliance.capacity.cards import Card

    Commands = argparse._SubParsersAction["_Parser"]

EXAMPLES = """\
To try a model, size a GPU for it, and time this machine:

  appliance start HuggingFaceTB/SmolLM2-135M-Instruct
  appliance check Qwen/Qwen3-8B --gpu L40S
  appliance bench HuggingFaceTB/SmolLM2-135M-Instruct
"""
SAMPLE_CONFIG = """\
To serve for good, run `appliance keygen NAME --keys-file keys`, and then
`appliance start --config FILE` with a file such as this:

  [model]
  source = "Qwen/Qwen3-8B"  # a hub id or a folder
  max_context = 32768

  [server]
  host = "127.0.0.1"
  port = 8000

  [auth]
  keys_file = "keys"

docs/configuration.md has every setting, and docs/from-vllm.md maps vLLM's flags.
The exit status is 78 for a bad config, key file or model, and 1 for other failures.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    reset_inherited_state()
    options = vars(_parse(list(sys.argv[1:] if arguments is None else arguments)))
    module, _, function = options.pop("function").partition(".")
    try:
        status: int = getattr(import_module(f"appliance.commands.{module}"), function)(**options)
    except (ConfigError, OSError) as error:
        sys.stdout.flush()
        print(f"appliance: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return exit_status(error)
    except KeyboardInterrupt:
        os._exit(EXIT_FAILURE)  # a normal exit would wait for the downloads in other threads
    return status


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    if arguments[:1] == ["serve"]:
        message = "there is no `serve`; `appliance start MODEL` serves a model"
        parser.error(message + _explain_vllm_flags([a for a in arguments if a[:6] != "--port"]))
    options, unknown = parser.parse_known_args(arguments)
    command: _Parser = vars(options).pop("parser")
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}{_explain_vllm_flags(unknown)}")
    if "config" in options:
        model, config = vars(options).pop("model"), vars(options).pop("config")
        if (model is None) == (config is None):
            command.error("give either a MODEL or --config FILE")
        if config and options.overrides and options.function == "start.run":
            command.error("a server with a config file takes every setting from that file")
        options.source = config or model
    return options


def _explain_vllm_flags(words: Sequence[str]) -> str:
    lines = [line for word in words if word[:1] == "-" and (line := vllm_flags.explain(word))]
    if any("our setting" in line for line in lines):
        lines.append("Give a setting as --set KEY=VALUE, or in a config file.")
    return "".join(f"\n  {line}" for line in lines)


def _parser() -> "_Parser":
    parser = _Parser(
        prog="appliance",
        description="Serves one language model on one device behind the OpenAI API.",
        epilog=f"{EXAMPLES}\n{SAMPLE_CONFIG}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, default=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    start = _add_with_model(commands, "start", "Serve a model.")
    start.description = (
        "Serve a model until SIGTERM or SIGINT. SIGHUP reloads keys, policy and TLS files.\n"
        "A MODEL is served on 127.0.0.1 with a new key, which is printed once."
    )
    start.epilog = SAMPLE_CONFIG
    start.add_argument(
        "--port",
        dest="overrides",
        action="append",
        type="server.port={}".format,
        metavar="PORT",
        help="8000 by default; 0 takes a free one",
    )
    check = _add_with_model(commands, "check", "Say how many conversations fit, and test a config.")
    check.add_argument(
        "--gpu",
        dest="card",
        type=_card,
        help="plan for a GPU that is not here: a name such as H200 or RTX4090, or a size in GiB",
    )
    bench = _add_with_model(commands, "bench", "Time a model, beside this device's limits.")
    bench.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
    _add_with_model(commands, "selftest", "Check this device's kernels and the model's answers.")

    fetch = _add(commands, "fetch", "Download a model into a folder, with its checksums.")
    fetch.add_argument("hub_id", metavar="HUB_ID")
    fetch.add_argument("folder", type=Path, metavar="FOLDER")
    fetch.add_argument("--revision", metavar="R", help="a branch, tag or commit")
    keygen = _add(commands, "keygen", "Print a new secret once, and add it to the key file.")
    keygen.add_argument("name", metavar="NAME", help="the key's name in logs and metrics")
    keys = _add(commands, "keys", "List or revoke keys.")
    actions = keys.add_subparsers(required=True, metavar="ACTION")
    listing = _add(actions, "list", "List each secret's name and id.", "keys.list_keys")
    revoke = _add(actions, "revoke", "Remove one secret from the key file.", "keys.revoke")
    revoke.add_argument("name_or_id", metavar="NAME_OR_ID")
    for command in (keygen, listing, revoke):
        command.add_argument("--keys-file", type=Path, required=True, metavar="FILE")
    reload = _add(commands, "reload", "Make a server read its keys, policy and TLS files again.")
    reload.add_argument("pid", type=_process_id, metavar="PID", help="that of appliance-front")
    return parser


def _add(commands: "Commands", name: str, summary: str, function: str = "") -> "_Parser":
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(function=function or f"{name}.run", parser=parser)
    return parser


def _add_with_model(commands: "Commands", name: str, summary: str) -> "_Parser":
    parser = _add(commands, name, summary)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("--config", type=Path, metavar="FILE", help="in place of MODEL")
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        type=_override,
        metavar="KEY=VALUE",
        help="any setting of the config file, such as model.quantization=int4",
    )
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_FAILURE, f"{self.format_usage()}{self.prog}: {message}\n")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"appliance {version('appliance')}")
        parser.exit()


def _override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as in cache.dtype=fp8")
    return text


def _card(text: str) -> "Card":
    from appliance.capacity.cards import find_card

    try:
        return find_card(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _process_id(text: str) -> int:
    """Refuses zero and negative numbers, which to `kill` mean whole groups of processes."""
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not the id of a process")
    return int(text)
