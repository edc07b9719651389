"""Finds the model that a benchmark is asked to run."""

from pathlib import Path

from huggingface_hub import snapshot_download


def model_folder(source):
    """`source` is a folder, or a hub id to download."""
    if Path(source).is_dir():
        return source
    return snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
