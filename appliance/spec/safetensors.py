"""Finds a folder's safetensors files and reads their headers."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from appliance.errors import ConfigError
from appliance.spec.settings import Settings

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}
_Natural = Annotated[int, Meta(ge=0)]


class Stored(Struct, frozen=True):
    """One tensor's bytes in a file."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    transposed: bool = False  # the bytes are those of the matrix's transpose

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Natural, ...]
    data_offsets: tuple[_Natural, _Natural]


def read_headers(folder: Path) -> Iterator[Stored]:
    """Yields every tensor of a checkpoint. The index decides between two that have one name."""
    paths, places = _files(folder)
    tensors: list[Stored] = []
    for path in paths:
        try:
            tensors += _read_header(path)
        except FileNotFoundError as error:
            raise ConfigError(f"{path} is missing; fetch the model again") from error
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    indexed = {each.name for each in tensors if places.get(each.name) == each.path.name}
    for stored in tensors:
        if stored.name not in indexed or places[stored.name] == stored.path.name:
            yield stored


def _files(folder: Path) -> tuple[list[Path], dict[str, str]]:
    """Returns the files to read, and the file that the index gives for each tensor."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if index.exists():
        settings = Settings.read(index)
        places = settings.get("weight_map", dict[str, str])
        names = sorted(set(places.values()))
        # If `single` exists and the index does not name it, the index predates a quantization.
        if single.name in names or not single.exists():
            for name in names:
                if Path(name).name != name or not name.isprintable():
                    settings.refuse("weight_map", "a shard must be a file in the same folder", name)
            paths = [folder / name for name in names]
            # Quantizers list a draft head's file beside `single`, and that file is often missing.
            return [path for path in paths if path.exists() or not single.exists()], places
    if single.exists():
        return [single], {}
    for pattern, problem in (
        ("model-*.safetensors", f"{index.name} is missing; fetch the model again"),
        ("*.safetensors", f"the weights must be named {single.name}, or listed in {index.name}"),
        ("*.gguf", "GGUF is not supported; use the model's safetensors release"),
        *(
            (pattern, "pickled weights can run code and are never loaded; convert to safetensors")
            for pattern in ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")
        ),
    ):
        if found := min(folder.glob(pattern), default=None):
            raise ConfigError(f"{folder} has {found.name}, but {problem}")
    raise ConfigError(f"{folder} has no weights: {single.name} is missing; fetch the model again")


def _read_header(path: Path) -> Iterator[Stored]:
    def broken(problem: str) -> ConfigError:
        return ConfigError(f"{path} {problem}; fetch the model again")

    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise broken("is a Git LFS pointer, not the weights")
        length = int.from_bytes(prefix, "little")
        if length > _MAX_HEADER_BYTES:
            raise broken("is not a safetensors file")
        start = 8 + length
        if size < start:
            raise broken(f"is truncated: it ends inside its header, after {size} bytes")
        header = file.read(length)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in raw.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise broken(f"has a damaged safetensors header ({error})") from error

    end = start
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in ITEM_BYTES:
            raise ConfigError(f"{path}: {name!r} has the unsupported type {entry.dtype!r}")
        stored = Stored(name, path, entry.dtype, entry.shape, end)
        if entry.data_offsets != (end - start, end - start + stored.size) or not name.isprintable():
            raise broken(f"has a damaged safetensors header (at {name!r})")
        end += stored.size
        yield stored
    if size < end:
        raise broken(f"is truncated: it has {size} of its {end} bytes")
    if size > end:
        raise broken(f"is damaged: it has {size - end} bytes after its last tensor")
