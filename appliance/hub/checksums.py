"""Computes the checksums of a model's files, and verifies them against its SHA256SUMS."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from appliance.errors import ConfigError
from appliance.hub.source import model_files
from appliance.hub.transfer import in_parallel
from appliance.spec.vision.registry import PROCESSOR_FILES
from appliance.system.progress import Progress
from appliance.system.textfile import read_lines

SUMS_FILE = "SHA256SUMS"
_SUM_LINE = re.compile(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)")
_CHUNK_BYTES = 1 << 20


def verify(folder: Path, *, images: bool = False) -> int:
    """Checks every file that SHA256SUMS lists or that would be loaded, and counts them."""
    expected = read_sums(folder)
    for name in model_files(folder):
        if name not in expected and (images or name not in PROCESSOR_FILES):
            raise ConfigError(f"{folder / name} is not in {SUMS_FILE}; remove it, or fetch again")
    for name, digest in digests(folder, expected).items():
        if digest != expected[name]:
            raise ConfigError(
                f"{folder / name} does not match its checksum in {SUMS_FILE}; fetch the model again"
            )
    return len(expected)


def read_sums(folder: Path) -> dict[str, str]:
    sums_file = folder / SUMS_FILE
    sums: dict[str, str] = {}
    for number, line in enumerate(read_lines(sums_file, "model.verify's checksum file"), 1):
        if entry := _SUM_LINE.fullmatch(line):
            sums[entry[2]] = entry[1].lower()
        elif line and not line.startswith("#"):
            raise ConfigError(f"{sums_file}, line {number}: expected a digest and a file's name")
    sums.pop(SUMS_FILE, None)  # `sha256sum * > SHA256SUMS` may list the unfinished file itself
    return sums


def digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns the SHA-256 of each file, and reports the progress."""
    paths = {name: folder / name for name in names}
    total_bytes = sum(path.stat().st_size for path in paths.values() if path.is_file())
    progress = Progress("model_verifying", total_bytes)
    threads = len(os.sched_getaffinity(0))
    found = in_parallel(lambda path: sha256(path, progress), paths.values(), threads)
    return dict(zip(paths, found, strict=True))


def sha256(path: Path, progress: Progress | None = None) -> str:
    digest = hashlib.sha256()
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"cannot read {path}: it is not a regular file")
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                if progress:
                    progress.advance(len(chunk))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
