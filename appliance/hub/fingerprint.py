"""Fingerprints the model's files, so that a restarted engine cannot load different ones."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from appliance.config import Config
from appliance.hub.source import download, find_draft, find_model, model_files
from appliance.spec import load_spec
from appliance.spec.drafts.models import check_checkpoints, load_models


class PinnedModel:
    """The resolved folders of a model and its draft, with a fingerprint of each file.

    Whoever reads the files calls `check_unchanged` afterwards. That ensures that the checksums,
    the front and every engine have all seen the same bytes.
    """

    def __init__(self, folder: Path, draft_folder: Path | None = None) -> None:
        self.folder, self.draft_folder = folder.resolve(), draft_folder and draft_folder.resolve()
        self.folders = [*filter(None, (self.folder, self.draft_folder))]
        self._states = self._survey()

    def check_unchanged(self) -> None:
        """Raises OSError rather than ConfigError, because starting again does help."""
        states = self._survey()
        for path in sorted(states.keys() | self._states.keys()):
            before, now = self._states.get(path), states.get(path)
            if before != now:
                what = "added" if before is None else "removed" if now is None else "changed"
                raise OSError(
                    f"{path} was {what} after the server started, so an engine would "
                    "load another model than the one it began with; start the server again"
                )

    def _survey(self) -> dict[Path, tuple[int, ...]]:
        return {path: state for folder in self.folders for path, state in _file_states(folder)}


def pin_model(config: Config, *, downloads: bool) -> PinnedModel | None:
    """Finds the model and its draft, and checks their tensors.

    Returns None if they need a download and `downloads` is False.
    """
    model = config.model
    refuse_unsupported = partial(load_spec, overrides=model.config_overrides)
    folder = find_model(model) or (download(model, check=refuse_unsupported) if downloads else None)
    draft_folder = find_draft(model, downloads=downloads)
    if folder is None or (model.draft_source and draft_folder is None):
        return None
    pinned = PinnedModel(folder, draft_folder)
    folders = pinned.folder, pinned.draft_folder
    models = load_models(*folders, config.engine.speculation, overrides=model.config_overrides)
    check_checkpoints(*folders, models)
    return pinned


def _file_states(folder: Path) -> Iterator[tuple[Path, tuple[int, ...]]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in model_files(folder):
            with contextlib.suppress(FileNotFoundError):  # a link to nothing
                file = (folder / name).stat()
                # A writer can put the modification time back, but not the change time.
                yield folder / name, (file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
