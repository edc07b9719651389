"""Checks a checkpoint's headers against a ModelSpec: each tensor is there, fits and is used."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.spec.blocks import (
    AttentionSpec,
    ExpertsSpec,
    MatrixSpec,
    MlpSpec,
    Source,
    VectorSpec,
    parts,
)
from appliance.spec.formats import Format
from appliance.spec.model import ModelSpec
from appliance.spec.safetensors import Stored, read_headers
from appliance.spec.tensor_names import canonical, unstack

_FLOATS = ("BF16", "F16", "F32")
_INTS = ("I32",)

# A checkpoint may hold these calibrated scales unused, since our kernels compute their own.
_KV_SCALES = re.compile(r".*[._]((k|v|kv)_scale|[kv]_zero_point)$")
_ACTIVATION_SCALES = re.compile(
    r".*[._](input_(global_)?scale(_ub)?|input_zero_point|activation_scale|(output|q|prob)_scale)$"
)
_UNDECLARED = "it looks quantized, but no file declares a format (is hf_quant_config.json missing?)"
_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+")


class Module(NamedTuple):
    """One linear module of the checkpoint."""

    tensors: Mapping[str, Stored]  # by the last part of their names
    format: Format | None


class Checkpoint:
    """Locates each tensor of a spec. Raises ConfigError if the folder does not match the spec."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._folder, self._formats = folder, spec.formats
        self._candidates: dict[str, list[Format]] = {}
        self._tensors: dict[str, Stored] = {}
        for stored in read_headers(folder):
            name = canonical(stored.name)
            if name and spec.accounts_for(name):
                self._add(name, stored)
        if spec.head is None and "lm_head.weight" in self._tensors:
            # Some writers keep a tied tensor under this name alone.
            table = f"{spec.embedding.sources[0].module}.weight"
            self._tensors.setdefault(table, self._tensors["lm_head.weight"])
        self._unstack([part for part in parts(spec) if isinstance(part, ExpertsSpec)])
        self._unused = set(self._tensors)
        for part in parts((spec, spec.vision and spec.vision.encoder)):
            if isinstance(part, VectorSpec):
                self.vector(part)
            elif isinstance(part, MatrixSpec):
                self.modules(part)
            else:
                self._check_experts(part)
        # Some checkpoints store a head although it is tied. The loader compares the two.
        self.spare_head: MatrixSpec | None = None
        if spec.head is None and any(name.startswith("lm_head.") for name in self._tensors):
            self.spare_head = replace(spec.embedding, sources=(Source("lm_head", spec.vocab_size),))
            self.modules(self.spare_head)
        self._check_unused(spec)

    def vector(self, spec: VectorSpec) -> Stored:
        return self._take(spec.name, _FLOATS, spec.shape)

    def kv_scale(self, layer: AttentionSpec, which: Literal["k", "v"]) -> Stored | None:
        """Finds the scale under any name that compressed-tensors, ModelOpt or AutoFP8 gives it."""
        own = f"{which}_scale"
        names = own, f"attn.{own}", f"{which}_proj.{own}", f"{which}_proj.output_scale", "kv_scale"
        return next(filter(None, (self._tensors.get(f"{layer.module}.{n}") for n in names)), None)

    def modules(self, matrix: MatrixSpec) -> list[Module]:
        return [self._module(source, matrix) for source in matrix.sources]

    def experts(self, spec: ExpertsSpec) -> list[MlpSpec]:
        """Returns the experts' MLPs, with gate and up fused if this checkpoint stores them so."""
        names = (
            f"{spec.module}.0.gate_up_proj.{p}" for p in ("weight", "weight_packed", "qweight")
        )
        return list(spec.experts(fused=any(name in self._tensors for name in names)))

    def _add(self, name: str, stored: Stored) -> None:
        if self._tensors.setdefault(name, stored) is not stored:
            raise ConfigError(f"{stored.path}: {stored.name} is in the checkpoint twice")

    def _unstack(self, layers: list[ExpertsSpec]) -> None:
        inside: dict[str, dict[str, Stored]] = {}
        for name, stored in self._tensors.items():
            if ".experts." in name:
                layer, _, rest = name.partition(".experts.")
                inside.setdefault(f"{layer}.experts", {})[rest] = stored
        for spec in layers:
            mlp = next(spec.experts())
            for stack, pieces in unstack(
                inside.get(spec.module, {}),
                spec.count,
                first_outputs=mlp.gate_up.outputs,
                down_outputs=mlp.down.outputs,
            ):
                del self._tensors[f"{spec.module}.{stack}"]
                for name, piece in pieces.items():
                    self._add(f"{spec.module}.{name}", piece)

    def _module(self, source: Source, matrix: MatrixSpec) -> Module:
        name, shape = source.module, (source.outputs, matrix.inputs)
        form = None
        if self._formats is not None and self._is_quantized(name):
            form, tensors = self._in_any_format(name, *shape)
        else:
            tensors = {"weight": self._take(f"{name}.weight", _FLOATS, shape)}
        # GPTQ packers have written a bias of zeros for modules that have none.
        if matrix.bias or ("qweight" in tensors and f"{name}.bias" in self._tensors):
            tensors["bias"] = self._take(f"{name}.bias", _FLOATS, (source.outputs,))
        return Module(tensors, form)

    def _is_quantized(self, module: str) -> bool:
        if weight := self._tensors.get(f"{module}.weight"):
            return weight.dtype not in _FLOATS
        return any(f"{module}.{part}" in self._tensors for part in ("qweight", "weight_packed"))

    def _in_any_format(
        self, name: str, outputs: int, inputs: int
    ) -> tuple[Format, dict[str, Stored]]:
        """Tries the module's declared format and then the others, since a config may misname it."""
        assert self._formats is not None
        alike = _EXPERT_INDEX.sub("0", name)  # matching thousands of experts would take seconds
        if alike not in self._candidates:
            candidates = self._formats.of(alike), *self._formats.declared
            self._candidates[alike] = list(dict.fromkeys(filter(None, candidates)))
        own, *others = self._candidates[alike]
        try:
            return own, self._quantized(own, name, outputs, inputs)
        except ConfigError:
            for form in others:
                with contextlib.suppress(ConfigError):
                    return form, self._quantized(form, name, outputs, inputs)
            raise

    def _quantized(self, form: Format, name: str, outputs: int, inputs: int) -> dict[str, Stored]:
        module: dict[str, Stored] = {}

        def take(part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
            module[part] = self._take(f"{name}.{part}", dtypes, *shapes)

        def has(part: str) -> bool:
            return f"{name}.{part}" in self._tensors

        groups, words = math.ceil(inputs / (form.group or inputs)), math.ceil(outputs / 8)
        single: list[tuple[int, ...]] = [(), (1,), (1, 1)]
        if form.packing != "rows":
            awq, codes_a_word = form.packing == "awq", 8 if form.kind == "int4" else 4
            take("qweight", _INTS, (inputs, words) if awq else (inputs // codes_a_word, outputs))
            if form.zeros or has("qzeros"):
                take("qzeros", _INTS, (groups, math.ceil(outputs / codes_a_word)))
            take("scales", _FLOATS, (groups, outputs))
            if has("g_idx") and not awq:
                take("g_idx", _INTS, (inputs,))
            return module

        if form.kind in ("nvfp4", "mxfp4"):
            take(
                "weight_packed" if has("weight_packed") else "weight",
                ("U8",),
                (outputs, inputs // 2),
            )
            if form.kind == "mxfp4":
                take("weight_scale", ("U8", "F8_E8M0"), (outputs, groups))
                return module
            take("weight_scale", ("F8_E4M3",), (outputs, groups))
            overall = "weight_global_scale" if has("weight_packed") else "weight_scale_2"
            take(overall, _FLOATS, *single, *([(2,)] if name.endswith("gate_up_proj") else []))
            return module

        if form.kind == "int4" or (form.kind == "int8" and has("weight_packed")):
            take("weight_packed", _INTS, (outputs, inputs // (8 if form.kind == "int4" else 4)))
        else:
            take("weight", ("F8_E4M3" if form.kind == "fp8" else "I8",), (outputs, inputs))
        bands = math.ceil(outputs / (form.group_rows or outputs))
        others = [(outputs, 1), (outputs,), *single]
        if form.group:  # ModelOpt's blocks have had these shapes
            others = [(bands, 1, groups, 1), tuple(size for size in (bands, groups) if size > 1)]
        scale = "weight_scale_inv" if has("weight_scale_inv") else "weight_scale"
        take(scale, (*_FLOATS, "F8_E8M0"), (bands, groups), *others)
        module["weight_scale"] = module.pop(scale)
        if form.zeros:
            take("weight_zero_point", _INTS, (words, groups))
        if has("weight_shape"):
            take("weight_shape", ("I32", "I64"), (2,))
        if has("weight_g_idx") and form.kind != "fp8":
            take("weight_g_idx", _INTS, (inputs,))
        return module

    def _take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Stored:
        stored = self._tensors.get(name)
        if stored is None:
            module = name.removesuffix(".weight")
            undeclared = self._formats is None and self._is_quantized(module)
            raise ConfigError(
                f"{self._folder}: the checkpoint lacks the tensor {name}, which config.json calls "
                f"for; {_UNDECLARED if undeclared else 'fetch the model again'}"
            )
        if stored.dtype not in dtypes:
            raise ConfigError(
                f"{stored.path}: {stored.name} has the type {stored.dtype}, but config.json calls "
                f"for {' or '.join(dtypes)}{'' if self._formats else f'; {_UNDECLARED}'}"
            )
        if stored.shape not in shapes:
            raise ConfigError(
                f"{stored.path}: {stored.name} has the shape {list(stored.shape)}, but config.json "
                f"calls for {list(shapes[0])}"
            )
        self._unused.discard(name)
        return stored

    def _check_experts(self, spec: ExpertsSpec) -> None:
        experts = self.experts(spec)
        for matrices in ([mlp.gate_up for mlp in experts], [mlp.down for mlp in experts]):
            by_format = {
                module.format: source.module
                for matrix in matrices
                for source, module in zip(matrix.sources, self.modules(matrix), strict=True)
            }
            if len(by_format) > 1:
                one, other, *_ = by_format.values()
                raise ConfigError(
                    f"{self._folder}: {one} and {other} are stored in different formats, which is "
                    "not supported: a layer's experts run as one matrix"
                )

    def _check_unused(self, spec: ModelSpec) -> None:
        # A layer that borrows its KV may still carry projections of its own.
        borrowed = tuple(
            f"{block.body.module}.{part}"
            for block in spec.blocks
            if isinstance(block.body, AttentionSpec) and block.body.borrows is not None
            for part in ("k_proj.", "v_proj.", "k_norm.", "v_norm.")
        )
        for name in sorted(self._unused):
            is_scale = _KV_SCALES.match(name) or (spec.formats and _ACTIVATION_SCALES.match(name))
            if not name.startswith(borrowed) and not is_scale:
                stored = self._tensors[name]
                raise ConfigError(
                    f"{stored.path}: {stored.name} has no place in the {spec.family} model that "
                    "config.json describes, and leaving it out could change the answers"
                )


def check_checkpoint(folder: Path, spec: ModelSpec) -> None:
    """Raises ConfigError unless the folder has the spec's weights. Reads only their headers."""
    Checkpoint(folder, spec)


def tensor_names(folder: Path) -> set[str]:
    """Returns the canonical names of the checkpoint's tensors."""
    return {name for stored in read_headers(folder) if (name := canonical(stored.name))}
