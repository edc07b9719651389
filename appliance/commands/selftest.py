"""`appliance selftest`: compares the kernels with the reference, and checks the model's answers."""

import os
from pathlib import Path

from appliance.front.ipc.launcher import ENGINE_SETTINGS, launch_of
from appliance.front.service.configfile import load_config
from appliance.hub.source import download, find_draft, find_model
from appliance.spec import load_spec


def run(config_file: Path) -> int:
    config = load_config(config_file)
    folder = find_model(config.model) or download(config.model)
    os.environ.update(ENGINE_SETTINGS)  # torch reads these when it is imported

    from appliance.front.text.model import load_text
    from appliance.front.text.passages import sanity_passages
    from appliance.worker.selftest import main as run_selftest

    launch = launch_of(config, folder, find_draft(config.model, downloads=True))
    vocab_size = load_spec(folder, config.model.config_overrides).vocab_size
    return run_selftest(launch, sanity_passages(load_text(folder, config.model, vocab_size)))
