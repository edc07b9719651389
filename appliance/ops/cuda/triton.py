"""Launches the Triton kernels of csrc/triton, from the cubins that the build made of them."""

import functools
import struct
import zipfile
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from appliance.ops import _cuda
from appliance.ops.cuda.arguments import device_address

Constant = str | int | bool
Argument = Tensor | int | float | None

_POINTER_TYPES = {
    "*bf16": torch.bfloat16,
    "*fp16": torch.float16,
    "*fp32": torch.float32,
    "*fp8e4nv": torch.float8_e4m3fn,
    "*i8": torch.int8,
    "*u8": torch.uint8,
    "*i16": torch.int16,
    "*i32": torch.int32,
    "*i64": torch.int64,
}
# The native launcher takes each argument in a slot of eight bytes.
_SCALAR_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x"}


class KernelParameter(NamedTuple):
    name: str
    type: str  # In Triton's spelling, such as "*bf16" or "i32".
    multiple: int  # The kernel was compiled for values or addresses that are multiples of this.


class CubinEntry(msgspec.Struct, frozen=True):
    """One variant of a kernel, as csrc/triton/declaration.py describes it in the manifest."""

    name: str
    file: str
    variant: dict[str, Constant]
    constants: dict[str, Constant]
    parameters: list[KernelParameter]
    warps: int
    shared_bytes: int


class TritonKernel:
    def __init__(self, context: _cuda.Context, entry: CubinEntry, image: bytes) -> None:
        self._context, self._entry, self._image = context, entry, image
        # These are the tile sizes for this GPU, from which callers work out the grid.
        self.constants = {k: v for k, v in entry.constants.items() if isinstance(v, int)}
        formats = ("Q" if p.type[0] == "*" else _SCALAR_FORMATS[p.type] for p in entry.parameters)
        self._slots = struct.Struct("<" + "".join(formats))

    def launch(self, grid: tuple[int, ...], /, **arguments: Argument) -> None:
        """Enqueues the kernel. A pointer is a tensor, a device address, or None for null."""
        entry = self._entry
        if len(arguments) != len(entry.parameters):
            raise TypeError(f"{entry.name} takes {', '.join(p.name for p in entry.parameters)}")
        values = [self._checked(p, arguments[p.name]) for p in entry.parameters]
        try:
            slots = self._slots.pack(*values)
        except struct.error as error:
            raise ValueError(f"an argument of {entry.name} does not fit: {error}") from None
        x, y, z, *_ = *grid, 1, 1
        _cuda.launch_cubin(self._context, self._cubin, x, y, z, slots)

    @functools.cached_property
    def _cubin(self) -> _cuda.Cubin:
        entry = self._entry
        return _cuda.load_cubin(self._image, entry.name, entry.warps, entry.shared_bytes)

    def _checked(self, parameter: KernelParameter, value: Argument) -> int | float:
        name, kind, multiple = parameter
        if isinstance(value, Tensor):
            if value.dtype != _POINTER_TYPES.get(kind):
                raise ValueError(f"{self._entry.name} needs {kind} as {name}, not {value.dtype}")
            value = device_address(value)
        elif value is None:
            return 0
        if multiple > 1 and value % multiple:
            raise ValueError(f"{self._entry.name} needs {name} to be a multiple of {multiple}")
        return value


class TritonKernels:
    """The kernels that the build compiled for exactly this compute capability, if there are any."""

    def __init__(self, context: _cuda.Context, target: int, dtype: torch.dtype) -> None:
        self.dtype = "bf16" if dtype == torch.bfloat16 else "fp16"  # The activations' type.
        self._kernels = {
            (entry.name, frozenset(entry.variant.items())): TritonKernel(context, entry, image)
            for entry, image in read_cubins(target)
        }
        self.available = bool(self._kernels)

    def find(self, name: str, /, **variant: Constant) -> TritonKernel | None:
        return self._kernels.get((name, frozenset(variant.items())))


def read_cubins(target: int) -> list[tuple[CubinEntry, bytes]]:
    # An editable installation keeps what was built apart from the source.
    path = Path(_cuda.__file__).with_name("cubins") / f"sm_{target}.zip"
    if not path.exists():
        return []
    with zipfile.ZipFile(path) as archive:
        manifest = msgspec.json.decode(archive.read("manifest.json"), type=list[CubinEntry])
        return [(entry, archive.read(entry.file)) for entry in manifest]
