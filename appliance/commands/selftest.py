"""`appliance selftest`: compares the kernels with the reference, and checks the model's answers."""

from collections.abc import Sequence
from pathlib import Path

from appliance.commands.config_file import load_settings
from appliance.commands.local_engine import prepare_launch
from appliance.commands.terminal import plain_log


@plain_log()
def run(source: Path | str, overrides: Sequence[str]) -> int:
    launch, passages = prepare_launch(load_settings(source, overrides))

    from appliance.worker.selftest import main

    return main(launch, passages)
