"""Declares a kernel: its parameters, the variants to compile, and its tiles on each target.

A target is a compute capability as one number, such as 90 for 9.0.
"""

import functools
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import triton

Constants = dict[str, str | int | bool]


@dataclass(frozen=True)
class Tiles:
    warps: int
    stages: int  # The depth to which Triton pipelines the loads of a loop.
    constants: Constants = field(default_factory=dict)
    max_registers: int | None = None


class Parameter(NamedTuple):
    name: str
    type: str  # In Triton's spelling, such as "*bf16" or "i32".
    multiple: int  # The compiler may assume that the value or address is a multiple of this.


@dataclass(frozen=True)
class Declaration:
    function: triton.JITFunction
    parameters: dict[str, str]
    variants: list[Constants]
    tiles: Callable[..., Tiles | None]
    operands: Callable[..., int | None]


@dataclass(frozen=True)
class Specialization:
    """One variant of a kernel on one target, which compiles to one cubin."""

    declaration: Declaration
    variant: Constants
    target: int
    tiles: Tiles

    @property
    def name(self) -> str:
        return self.declaration.function.__name__

    @property
    def label(self) -> str:
        return "-".join([self.name, *map(str, self.variant.values())])

    @property
    def constants(self) -> Constants:
        return self.variant | self.tiles.constants | {"TARGET": self.target}

    @property
    def constexprs(self) -> Constants:
        """The constants that the kernel's function takes as arguments."""
        function = self.declaration.function
        return {p.name: self.constants[p.name] for p in function.params if p.is_constexpr}

    @property
    def parameters(self) -> list[Parameter]:
        """The arguments of a launch, in the function's order."""
        parameters = []
        for name in (p.name for p in self.declaration.function.params if not p.is_constexpr):
            declared = self.declaration.parameters[name].format_map(self.constants)
            kind, _, multiple = declared.partition(":")
            parameters.append(Parameter(name, kind, int(multiple or 1)))
        return parameters

    def manifest_entry(self, warps: int, shared_bytes: int) -> dict[str, Any]:
        """Returns what `appliance.ops.cuda.triton` needs to know to launch the cubin."""
        return {
            "name": self.name,
            "file": f"{self.label}.cubin",
            "variant": self.variant,
            "constants": self.tiles.constants,
            "parameters": self.parameters,
            "warps": warps,
            "shared_bytes": shared_bytes,
        }


def kernel(
    *,
    parameters: dict[str, str],
    variants: list[Constants],
    tiles: Callable[..., Tiles | None],
    operands: Callable[..., int | None] = lambda target, **variant: 16,
) -> Callable[[Callable[..., None]], Declaration]:
    """Applies `triton.jit`, and adds the kernel to the build.

    `parameters` gives each argument that is not a `tl.constexpr` its type. In "*{DTYPE}:16",
    DTYPE is one of the constants, and 16 promises a multiple of 16, which each launch checks.

    `tiles` and `operands` are called with the target and the variant's constants. `tiles` returns
    None for a variant that the target does without. `operands` returns the width in bits of the
    operands of `tl.dot`, or None if there is no `tl.dot`. The tests use it to know which tensor
    instruction the cubin must contain.
    """
    return lambda function: Declaration(triton.jit(function), parameters, variants, tiles, operands)


def combinations(**choices: tuple[str | int | bool, ...]) -> list[Constants]:
    """Returns a variant for each way to choose one value of each constant."""
    return [dict(zip(choices, one, strict=True)) for one in itertools.product(*choices.values())]


@functools.cache
def declarations() -> list[Declaration]:
    """Returns the kernels of all modules in this folder."""
    found = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Declaration):
                found[id(value)] = value
    return list(found.values())


def specializations(target: int) -> Iterator[Specialization]:
    for declaration in declarations():
        for variant in declaration.variants:
            if tiles := declaration.tiles(target, **variant):
                yield Specialization(declaration, variant, target, tiles)
