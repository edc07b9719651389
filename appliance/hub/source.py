"""Finds a model's files in a folder or in the hub's cache, and downloads them into that cache."""

import contextlib
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from appliance.config import ModelConfig
from appliance.errors import ConfigError
from appliance.hub.transfer import download_file, download_progress, in_parallel, silent_bar
from appliance.spec.drafts.models import is_head
from appliance.spec.safetensors import read_headers
from appliance.spec.tokenizer_file import refuse_tekken
from appliance.spec.vision.registry import PROCESSOR_FILES

if TYPE_CHECKING:
    from huggingface_hub import RepoFile

HUB_SECONDS = 30  # the longest wait for the hub's first answer
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# The server reads only these files and TOOL_TEMPLATE. No pickle and no code is ever downloaded.
_WANTED = [
    "*.safetensors",
    "*.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "quant*_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,  # unless `model.images` is set, a model is complete without these
]
_UNWANTED = "consolidated*"  # another format's copy of the same weights
# Not every model has these. While the hub is down, a cache that lacks them only gets a warning.
_DISPENSABLE = {TOOL_TEMPLATE, "a chat template", "settings"}


class DownloadError(OSError):
    """The hub could not be reached or the disk is full: trying again may help."""


class _UnlistedCommitError(OSError):
    """The hub serves a commit's files, but does not list them."""


def find_draft(model: ModelConfig, *, downloads: bool, weights: bool = True) -> Path | None:
    """Returns None if there is no draft, or if it needs a download and `downloads` is False."""
    if model.draft_source is None:
        return None
    draft = ModelConfig(model.draft_source, revision=model.draft_revision)
    folder = find_model(draft, "model.draft_source")
    return download(draft, weights=weights) if folder is None and downloads else folder


def find_model(model: ModelConfig, key: str = "model.source") -> Path | None:
    """Returns the model's folder, or None if it has yet to be downloaded. It uses no network."""
    folder = Path(model.source)
    if folder.is_absolute():
        try:
            names = [path.name for path in folder.iterdir()]
        except OSError as error:
            raise ConfigError(
                f"cannot open the folder {folder} ({key}): {error.strerror}; "
                "`appliance fetch HUB_ID FOLDER` downloads a model"
            ) from None
        refuse_tekken(folder, names)
        return folder
    cached = _cached_snapshot(model)
    return cached if cached and not _lacking(model, cached) else None


def download(
    model: ModelConfig, *, weights: bool = True, check: Callable[[Path], object] = lambda _: None
) -> Path:
    """Brings a hub model into the hub's cache, or completes the revision that it has begun.

    `check` gets the folder before the weights are downloaded, and may refuse the model.
    """
    import structlog
    from huggingface_hub import hf_hub_download, snapshot_download

    cached = _cached_snapshot(model)
    try:
        with hub_errors(model.source, model.revision):
            revision = _revision_to_complete(model, cached) if cached else model.revision
            # `snapshot_download` would return whatever is cached while the hub is down.
            commit, listing = list_revision(model.source, revision)
            refuse_tekken(model.source, listing)
            names = [name for name in listing if is_downloaded(name)]
            if not weights:
                names = [name for name in names if not name.endswith(".safetensors")]
            # The first call makes the cache record the revision's commit, and the second one the
            # commit's list of files, by which a later start recognizes an unfinished download.
            bar = silent_bar()
            hf_hub_download(model.source, "config.json", revision=revision, tqdm_class=bar)
            folder = Path(
                snapshot_download(
                    model.source, revision=commit, allow_patterns="config.json", tqdm_class=bar
                )
            )
            files = [listing[name] for name in names if not (folder / name).exists()]
            fetch = partial(download_file, model.source, commit, progress=download_progress(files))
            in_parallel(fetch, [file for file in files if not file.path.endswith(".safetensors")])
            check(folder)
            in_parallel(fetch, [file for file in files if file.path.endswith(".safetensors")])
            if absent := [name for name in names if not (folder / name).exists()]:
                raise OSError(f"{absent[0]} did not arrive")
            return folder
    except (ConfigError, DownloadError) as error:
        if cached is None or not (lacking := _lacking(model, cached)) <= _DISPENSABLE:
            raise
        structlog.get_logger().warning(
            "model_cache_unconfirmed", may_lack=sorted(lacking), error=str(error)
        )
        return cached


def model_files(folder: Path) -> list[str]:
    """Returns the files in a folder that the server might read."""
    names = [path.name for path in folder.iterdir() if _is_model_file(path.name)]
    return sorted([*names, TOOL_TEMPLATE] if os.path.lexists(folder / TOOL_TEMPLATE) else names)


def is_downloaded(name: str) -> bool:
    """Returns whether a download takes this file of a hub repository."""
    return _is_model_file(name) and not fnmatchcase(name, _UNWANTED)


def list_revision(hub_id: str, revision: str | None) -> tuple[str, dict[str, "RepoFile"]]:
    """Asks the hub, and never a cache, for a revision's commit and files."""
    from huggingface_hub import HfApi, RepoFile, errors, get_hf_file_metadata, hf_hub_url

    hub = HfApi()
    # A file's metadata names the commit. A mirror's page of the model may name an older one.
    url = hf_hub_url(hub_id, "config.json", revision=revision)
    try:
        commit = get_hf_file_metadata(url, timeout=HUB_SECONDS).commit_hash
    except errors.EntryNotFoundError:
        refuse_tekken(hub_id, hub.list_repo_files(hub_id, revision=revision))
        raise ConfigError(
            f"{hub_id} has no config.json: it is not a model in the Hugging Face layout"
        ) from None
    if not commit:
        raise OSError("the hub did not name the revision's commit")
    try:
        entries = list(hub.list_repo_tree(hub_id, recursive=True, revision=commit))
    except errors.HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.NOT_FOUND:
            raise
        raise _UnlistedCommitError(
            f"the hub names commit {commit} but lists no files for it, as a mirror that is out "
            "of step does; try again, or give a commit as the revision"
        ) from None
    return commit, {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


@contextlib.contextmanager
def hub_errors(hub_id: str, revision: str | None) -> Iterator[None]:
    """Turns what the hub's client raises into ConfigError or DownloadError."""
    # This import takes a quarter of a second, and a model in a folder does not need it.
    from huggingface_hub import errors

    try:
        yield
    except ConfigError:
        raise
    except errors.HFValidationError:
        raise ConfigError(f"{hub_id!r} is not a hub id such as OWNER/NAME") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{hub_id} has no revision {revision!r}") from None
    except Exception as error:  # the library passes on whatever its HTTP client raises
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise ConfigError(
                f"{hub_id} is no folder, and the hub has no such model or refuses it; "
                "check the name and the revision, and set HF_TOKEN if it is gated or private"
            ) from None
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise DownloadError(f"cannot download {hub_id}: {reason}") from None


def _is_model_file(name: str) -> bool:
    if "/" in name:
        return name == TOOL_TEMPLATE
    return any(fnmatchcase(name, wanted) for wanted in _WANTED)


def _cached_snapshot(model: ModelConfig) -> Path | None:
    """Returns the revision's folder in the hub's cache, even if it is incomplete."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(DownloadError), hub_errors(model.source, model.revision):
        return Path(
            snapshot_download(
                model.source, revision=model.revision, local_files_only=True, ignore_patterns="*"
            )
        )
    return None


def _revision_to_complete(model: ModelConfig, cached: Path) -> str | None:
    """Returns the cached commit, unless the hub has dropped it and the cache cannot be served."""
    import structlog
    from huggingface_hub import errors

    try:
        list_revision(model.source, cached.name)
    except (errors.RevisionNotFoundError, _UnlistedCommitError):
        if _lacking(model, cached) <= _DISPENSABLE:
            raise
        structlog.get_logger().warning("model_cache_abandoned", commit=cached.name)
        return model.revision
    return cached.name


def _lacking(model: ModelConfig, snapshot: Path) -> set[str]:
    """Returns what the cached revision lacks.

    Other tools save no list of the revision's files, and then this returns what it may lack.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    hub_id, unread = model.source, () if model.images else PROCESSOR_FILES
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        names = [entry.path for entry in get_cached_repo_tree(hub_id, revision=snapshot.name)]
        refuse_tekken(hub_id, names)
        needed = [name for name in names if is_downloaded(name) and name not in unread]
        return {name for name in needed if not (snapshot / name).exists()}
    present = set(model_files(snapshot))
    lacking = {"config.json", "tokenizer.json"} - present
    try:
        list(read_headers(snapshot))
    except ConfigError:
        lacking.add("weights")
    if model.images and present.isdisjoint(PROCESSOR_FILES):
        lacking.add("the image processor's settings")
    if "config.json" in present and is_head(snapshot):
        return lacking - {"tokenizer.json"}
    if not {"generation_config.json", "tokenizer_config.json"} <= present:
        lacking.add("settings")
    elif not {"chat_template.jinja", "chat_template.json"} & present and (
        b'"chat_template"' not in (snapshot / "tokenizer_config.json").read_bytes()
    ):
        lacking.add("a chat template")
    return lacking
