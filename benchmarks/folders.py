"""Finds the model that a benchmark is asked to run."""

from appliance.commands.config_file import config_for_model
from appliance.commands.terminal import plain_log
from appliance.hub.source import download, find_model


@plain_log()
def model_folder(source):
    """`source` is a folder, or a hub id to download."""
    model = config_for_model(str(source)).model
    return str(find_model(model) or download(model))
