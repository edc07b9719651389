"""Makes a folder hold exactly one revision of a hub model, with its checksums."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from huggingface_hub import RepoFile

from appliance.errors import ConfigError
from appliance.hub import source
from appliance.hub.checksums import SUMS_FILE, digests, read_sums, sha256
from appliance.hub.source import DownloadError
from appliance.hub.transfer import download_file, download_progress, in_parallel
from appliance.spec.tokenizer_file import refuse_tekken
from appliance.system.progress import Progress

STAGING = ".cache/appliance"  # downloads wait here until all of them are whole
# The hub's client notes each file that it downloads into a folder.
_DOWNLOAD_NOTE = ".cache/huggingface/download/{}.metadata"


def fetch_revision(hub_id: str, folder: Path, revision: str | None) -> list[str]:
    """Returns the model's files. A download that fails leaves the folder's model as it was."""
    with source.hub_errors(hub_id, revision):
        commit, listing = source.list_revision(hub_id, revision)
    refuse_tekken(hub_id, listing)
    wanted = {name: entry for name, entry in listing.items() if source.is_downloaded(name)}
    if not any(name.endswith(".safetensors") for name in wanted):
        raise ConfigError(f"{hub_id} has no safetensors weights, and pickles are never loaded")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        present = digests(folder, source.model_files(folder))
        sums = {
            name: digest
            for name, digest in present.items()
            if name in listing and _matches(folder / name, digest, listing[name])
        }
        outdated = {name: digest for name, digest in present.items() if name not in sums}
        _refuse_foreign_files(hub_id, folder, outdated, wanted)
        needed = [name for name in wanted if name not in sums]
        entries = [wanted[name] for name in needed]
        stage = partial(_stage, hub_id, commit, folder / STAGING, download_progress(entries))
        sums |= zip(needed, in_parallel(stage, entries), strict=True)
        # The checksums are replaced last, so a mixture of two revisions fails model.verify.
        for name in outdated.keys() - wanted.keys():
            (folder / name).unlink()
        for name in needed:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / STAGING / name).replace(folder / name)
        draft = folder / f".{SUMS_FILE}.new"
        draft.write_text("".join(f"{sums[name]}  {name}\n" for name in sorted(sums)))
        draft.replace(folder / SUMS_FILE)
    return sorted(sums)


def _refuse_foreign_files(
    hub_id: str, folder: Path, outdated: dict[str, str], wanted: dict[str, RepoFile]
) -> None:
    """Only what an earlier fetch brought may be replaced, and removed only if it is unchanged."""
    listed = {}
    with contextlib.suppress(ConfigError):  # a missing or damaged file lists nothing
        listed = read_sums(folder)
    foreign = []
    for name, digest in outdated.items():
        note = _DOWNLOAD_NOTE.format(name)
        was_downloaded = (folder / note).exists() or (folder / STAGING / note).exists()
        if name in wanted:
            is_ours = name in listed or (folder / note).exists()
        else:
            is_ours = was_downloaded and listed.get(name) == digest
        if not is_ours:
            foreign.append(name)
    if foreign:
        more = f" and {len(foreign) - 5} more" if len(foreign) > 5 else ""
        raise ConfigError(
            f"{folder} holds {', '.join(foreign[:5])}{more}: not this revision's of {hub_id}, and "
            "not as a fetch left them. Nothing was changed; move them away, or use another folder"
        )


def _stage(hub_id: str, commit: str, staging: Path, progress: Progress, entry: RepoFile) -> str:
    """Downloads one file, unless an earlier run has finished it, and returns its SHA-256."""
    name = entry.path
    for afresh in (False, True):  # the first try may be a copy from the hub's cache
        with source.hub_errors(hub_id, commit):
            download_file(hub_id, commit, entry, progress, local_dir=staging, force_download=afresh)
        digest = sha256(staging / name)
        if _matches(staging / name, digest, entry):
            return digest
    (staging / name).unlink()
    raise DownloadError(
        f"{name} of {hub_id} arrived twice with another checksum than the hub lists"
    )


def _matches(path: Path, digest: str, entry: RepoFile) -> bool:
    """The hub lists a large file's SHA-256, and a small one's id as a git object."""
    if entry.lfs:
        return digest == entry.lfs.sha256
    if path.stat().st_size != entry.size:
        return False
    algorithm = "sha1" if len(entry.blob_id) == 40 else "sha256"
    blob = b"blob %d\0%b" % (entry.size, path.read_bytes())
    return hashlib.new(algorithm, blob, usedforsecurity=False).hexdigest() == entry.blob_id


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    (folder / STAGING).mkdir(parents=True, exist_ok=True)
    with (folder / STAGING / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another fetch is writing to {folder}") from None
        yield
