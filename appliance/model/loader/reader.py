"""Reads tensors from safetensors files with plain reads.

Mapped files would count towards the resident size, and a file that shrinks would end in SIGBUS.
"""

import math
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from appliance.errors import ConfigError
from appliance.spec.safetensors import Stored

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_CHUNK_BYTES = 4 << 20
_FLOAT16_MAX = 65_504


def read(stored: Stored, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the tensor in its stored type, or converted to `dtype`."""
    out = torch.empty(stored.shape, dtype=dtype or _DTYPES[stored.dtype])
    read_into(out, stored)
    return out


def read_into(out: Tensor, stored: Stored) -> None:
    """Fills a contiguous tensor. It converts in chunks, so it needs no second copy in memory."""
    if stored.transposed:
        out.copy_(read(replace(stored, shape=stored.shape[::-1], transposed=False), out.dtype).T)
        return
    flat = out.view(-1)
    if out.dtype == _DTYPES[stored.dtype]:
        _fill(flat, stored, 0)
        return
    first = 0
    for chunk in _chunks(stored):
        if out.dtype == torch.float16 and float(chunk.abs().max()) > _FLOAT16_MAX:
            raise ConfigError(
                f"{stored.path}: {stored.name} has values beyond the range of float16; "
                'set model.dtype = "bfloat16"'
            )
        flat[first : first + len(chunk)] = chunk
        first += len(chunk)


def are_equal(one: Stored, other: Stored) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    pairs = zip(_chunks(one), _chunks(other), strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def _chunks(stored: Stored) -> Iterator[Tensor]:
    """Yields the tensor's values in consecutive chunks, which all reuse one buffer."""
    dtype, count = _DTYPES[stored.dtype], math.prod(stored.shape)
    buffer = torch.empty(min(count, _CHUNK_BYTES // dtype.itemsize), dtype=dtype)
    for first in range(0, count, len(buffer)):
        chunk = buffer[: count - first]
        _fill(chunk, stored, first * dtype.itemsize)
        yield chunk


def _fill(flat: Tensor, stored: Stored, skipped_bytes: int) -> None:
    target = flat.view(torch.uint8).numpy().data
    try:
        with stored.path.open("rb") as file:
            file.seek(stored.offset + skipped_bytes)
            filled = file.readinto(target)
    except OSError as error:
        raise ConfigError(f"cannot read {stored.path}: {error.strerror}") from error
    if filled != len(target):
        raise ConfigError(f"{stored.path} was truncated while it loaded; fetch the model again")
