"""Finds the model that a benchmark is asked to run."""

from pathlib import Path

from appliance.config import ModelConfig
from appliance.hub.source import download


def model_folder(source):
    """`source` is a folder, or a hub id to download."""
    if Path(source).is_dir():
        return source
    return str(download(ModelConfig(source)))
