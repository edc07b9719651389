"""`appliance bench`: times this model on this device, and prints the report."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from appliance.commands.config_file import load_settings
from appliance.commands.local_engine import prepare_launch
from appliance.commands.terminal import plain_log
from appliance.config import Config


@plain_log()
def run(source: Path | str, overrides: Sequence[str], as_json: bool) -> int:
    announce = partial(print, file=sys.stderr, flush=True)
    config = load_settings(source, overrides)
    if config.engine.speculation != "off":
        announce("Speculation is left out, since random prompts say nothing about its gain.")
    launch, passages = prepare_launch(_text_without_drafts(config))

    from appliance.bench.report import render
    from appliance.bench.session import run_bench

    report = run_bench(launch, passages, announce)
    announce()
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if as_json else render(report))
    return 0


def _text_without_drafts(config: Config) -> Config:
    return replace(
        config,
        model=replace(config.model, draft_source=None, draft_revision=None, images=False),
        engine=replace(config.engine, speculation="off"),
    )
