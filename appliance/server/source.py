"""Where a model's files come from: a folder, the hub's cache or a download; and their checksums."""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from appliance.config import ModelConfig
from appliance.errors import ConfigError
from appliance.textfile import read_lines

SUMS_FILE = "SHA256SUMS"
# Every file that the product reads. No pickle and no code is ever downloaded.
_WANTED = [
    "*.safetensors",
    "*.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "quant*_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]
_UNWANTED = ["*/*", "consolidated*"]  # other formats' copies of the same weights
_SUM_LINE = re.compile(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)")


class DownloadError(OSError):
    """The hub could not be reached or the disk is full: trying again may help."""


def find_model(model: ModelConfig) -> Path | None:
    """The model's folder, without touching the network. None if it has yet to be downloaded."""
    folder = Path(model.source)
    if folder.is_absolute():
        try:
            os.scandir(folder).close()
        except OSError as error:
            raise ConfigError(
                f"cannot open the folder {folder} (model.source): {error.strerror}; "
                "`appliance fetch HUB_ID FOLDER` downloads a model"
            ) from None
        return folder
    try:
        return _snapshot(model.source, model.revision, local_files_only=True)
    except DownloadError:
        return None


def download(model: ModelConfig, *, weights: bool = True) -> Path:
    """Brings a hub model into the hub's cache."""
    return _snapshot(model.source, model.revision, weights=weights)


def fetch(hub_id: str, folder: Path, revision: str | None) -> list[str]:
    """Downloads a model into a folder of its own, writes its checksums and returns its files."""
    _snapshot(hub_id, revision, local_dir=folder)
    names = _model_files(folder)
    if not any(name.endswith(".safetensors") for name in names):
        raise ConfigError(f"{hub_id} has no safetensors weights, and pickles are never loaded")
    lines = [f"{digest}  {name}\n" for name, digest in _digests(folder, names).items()]
    draft = folder / f".{SUMS_FILE}.new"
    draft.write_text("".join(lines))
    draft.replace(folder / SUMS_FILE)
    return names


def verify(folder: Path) -> int:
    """Checks every file that SHA256SUMS lists or that would be loaded, and counts them."""
    sums_file = folder / SUMS_FILE
    expected: dict[str, str] = {}
    for number, line in enumerate(read_lines(sums_file, "model.verify's checksum file"), 1):
        if entry := _SUM_LINE.fullmatch(line):
            expected[entry[2]] = entry[1].lower()
        elif line and not line.startswith("#"):
            raise ConfigError(f"{sums_file}, line {number}: expected a digest and a file's name")
    expected.pop(SUMS_FILE, None)  # `sha256sum * > SHA256SUMS` may list the unfinished file itself
    for name in _model_files(folder):
        if name not in expected:
            raise ConfigError(f"{folder / name} is not in {SUMS_FILE}; remove it, or fetch again")
    for name, digest in _digests(folder, list(expected)).items():
        if digest != expected[name]:
            raise ConfigError(
                f"{folder / name} does not match its checksum in {SUMS_FILE}; "
                "delete it and fetch the model again"
            )
    return len(expected)


def _model_files(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir())
    return sorted(name for name in names if any(fnmatch(name, wanted) for wanted in _WANTED))


def _digests(folder: Path, names: list[str]) -> dict[str, str]:
    def digest(name: str) -> str:
        try:
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ConfigError(f"cannot read {folder / name}: {error.strerror}") from None

    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(names, pool.map(digest, names), strict=True))


def _snapshot(
    hub_id: str,
    revision: str | None,
    *,
    local_dir: Path | None = None,
    local_files_only: bool = False,
    weights: bool = True,
) -> Path:
    # Imported late: it takes a quarter of a second, and a model in a folder does without.
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            hub_id,
            revision=revision,
            local_dir=local_dir,
            local_files_only=local_files_only,
            allow_patterns=_WANTED,
            ignore_patterns=_UNWANTED if weights else [*_UNWANTED, "*.safetensors"],
        )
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
    return Path(folder)
