"""Builds one matrix in host memory from the modules of a checkpoint."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from appliance.errors import ConfigError
from appliance.model.loader.reader import read, read_into
from appliance.model.loader.unpack import Unpacked, unpack
from appliance.ops.interface import Quantized
from appliance.ops.reference import dequantize
from appliance.spec.blocks import MatrixSpec, Source
from appliance.spec.checkpoint import Module
from appliance.spec.formats import Format


class HostMatrix(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None = None
    order: Tensor | None = None  # column i takes input order[i]


def split_by_format(spec: MatrixSpec, formats: Sequence[Format | None]) -> tuple[MatrixSpec, ...]:
    """Returns one matrix for each run of sources with the same format, which is usually one."""
    if spec.role == "scores" or len(set(formats)) == 1:
        return (spec,)
    runs = itertools.groupby(zip(spec.sources, formats, strict=True), key=lambda pair: pair[1])
    return tuple(
        structs.replace(spec, sources=tuple(source for source, _ in run), gated=False)
        for _, run in runs
    )


def read_matrix(spec: MatrixSpec, modules: Sequence[Module], dtype: torch.dtype) -> HostMatrix:
    """Reads and fuses the modules. `spec` must be a matrix that `split_by_format` returned."""
    pairs = list(zip(spec.sources, modules, strict=True))
    bias = _join([_select(source, _bias(source, module)) for source, module in pairs])
    if not spec.bias and bias.any():
        stored = next(module.tensors["bias"] for module in modules if "bias" in module.tensors)
        raise ConfigError(f"{stored.path}: {stored.name} is not zero, but config.json has no bias")
    kept_bias = bias if spec.bias else None

    # A matrix with the role "scores" is always widened to 16 bits, whatever its sources' formats.
    if modules[0].format and spec.role != "scores":
        pieces = [_unpack(source, module, spec.inputs) for source, module in pairs]
        return HostMatrix(_fuse(pieces), kept_bias, _common_order(spec, pieces))

    weight = torch.empty(spec.outputs, spec.inputs, dtype=dtype)
    heights = [source.height for source in spec.sources]
    for (source, module), rows in zip(pairs, torch.split(weight, heights), strict=True):
        if module.format:
            low, order = _unpack(source, module, spec.inputs)
            rows.copy_(dequantize(low) if order is None else dequantize(low)[:, order.argsort()])
        elif source.rows:
            rows.copy_(_select(source, read(module.tensors["weight"], dtype)))
        else:
            read_into(rows, module.tensors["weight"])
    return HostMatrix(weight, kept_bias)


def _unpack(source: Source, module: Module, inputs: int) -> Unpacked:
    assert module.format is not None
    weight, order = unpack(module.tensors, module.format, source.outputs, inputs)
    return Unpacked(weight.take(torch.tensor(source.rows)) if source.rows else weight, order)


def _bias(source: Source, module: Module) -> Tensor:
    stored = module.tensors.get("bias")
    return read(stored, torch.float32) if stored else torch.zeros(source.outputs)


def _select(source: Source, rows: Tensor) -> Tensor:
    return rows[torch.tensor(source.rows)] if source.rows else rows


def _join(pieces: Sequence[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    plain = [piece.view(torch.uint8) if piece.itemsize == 1 else piece for piece in pieces]
    return torch.cat(plain).view(pieces[0].dtype)  # not every float8 can be concatenated


def _fuse(pieces: Sequence[Unpacked]) -> Quantized:
    weights = [piece.weight for piece in pieces]
    zeros = [weight.zeros for weight in weights if weight.zeros is not None]
    by_output = [weight.output_scales for weight in weights if weight.output_scales is not None]
    return replace(
        weights[0],
        codes=_join([weight.codes for weight in weights]),
        scales=_join([weight.scales for weight in weights]),
        zeros=_join(zeros) if zeros else None,
        output_scales=_join(by_output) if by_output else None,
    )


def _common_order(spec: MatrixSpec, pieces: Sequence[Unpacked]) -> Tensor | None:
    """Quantizers order the columns by the input, so modules with one input have one order."""
    orders = {None if order is None else order.numpy().tobytes() for _, order in pieces}
    if len(orders) > 1:
        names = ", ".join(source.module for source in spec.sources)
        raise ConfigError(
            f"{names} have different activation orders (g_idx), which is not supported: they run "
            "as one matrix"
        )
    return pieces[0].order
