"""Prepares an engine that runs in the command's own process, for `selftest` and `bench`."""

import os

from appliance.config import Config
from appliance.front.ipc.launcher import ENGINE_SETTINGS, launch_of
from appliance.hub.fingerprint import pin_model
from appliance.spec import load_spec
from appliance.wire import Launch, Passage


def prepare_launch(config: Config) -> tuple[Launch, list[Passage]]:
    """Downloads the model if need be, and returns the launch and the sanity check's texts.

    Call this before torch is imported, since it sets the variables that the engine process gets.
    """
    os.environ.update(ENGINE_SETTINGS)
    model = pin_model(config, downloads=True)
    assert model is not None

    from appliance.front.text.model import load_text
    from appliance.front.text.passages import sanity_passages

    vocab_size = load_spec(model.folder, config.model.config_overrides).vocab_size
    passages = sanity_passages(load_text(model.folder, config.model, vocab_size))
    return launch_of(config, model.folder, model.draft_folder), passages
