"""Finds a checkpoint's declaration of its formats, in whichever file its quantizer wrote that."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from appliance.spec.formats import MXFP4, Format, Formats, Rule
from appliance.spec.quantizers.autoround import autoround
from appliance.spec.quantizers.common import LAYERS, left_out, read_block
from appliance.spec.quantizers.compressed_tensors import compressed_tensors
from appliance.spec.quantizers.gptq import awq, gptq
from appliance.spec.quantizers.modelopt import modelopt
from appliance.spec.settings import Settings


def read_formats(folder: Path, *configs: Settings) -> Formats | None:
    """Returns the checkpoint's formats, or None if no weight is quantized.

    `configs` are config.json and its `text_config`.
    """
    settings = _declaration(folder, configs)
    if settings is None:
        return None
    for key in ("rotation", "adapter"):  # These GPTQModel options would change the forward pass.
        settings.require(key)
    method = settings.get("quant_method", str).lower().replace("_", "-")
    if method not in _READERS:
        settings.require("quant_method", *_READERS)
    formats = Formats(method, tuple(_READERS[method](settings)))
    return formats if formats.declared else None


def _declaration(folder: Path, configs: tuple[Settings, ...]) -> Settings | None:
    def in_config(key: str) -> Settings | None:
        return next((config.section(key) for config in configs if key in config), None)

    def in_file(name: str) -> Settings | None:
        return Settings.read(folder / name) if (folder / name).exists() else None

    declared = in_config("quantization_config")
    if declared and not _is_modelopt(declared):
        return declared
    # What ModelOpt puts into config.json is a translation of its own file, and in older versions a
    # partial one.
    if found := in_file("hf_quant_config.json") or declared:
        found = found.section("quantization") if "quantization" in found else found
        return replace(found, values={**found.values, "quant_method": "modelopt"})
    if compressed := in_config("compression_config"):
        return compressed.over({"quant_method": "compressed-tensors"})
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if found := in_file(name):
            return found.over({"quant_method": method})
    return None


def _is_modelopt(settings: Settings) -> bool:
    if "quant_method" in settings:
        return settings.get("quant_method", str).startswith("modelopt")
    return "quant_algo" in settings or "quantization" in settings


def _fp8(settings: Settings) -> list[Rule]:
    settings.require("fmt", "e4m3")
    rows, group = 0, 0
    if "weight_block_size" in settings:
        rows, group = read_block(settings, "weight_block_size")
    rounds = settings.get("activation_scheme", str, "dynamic") in ("dynamic", "static")
    return [
        left_out(settings, "ignored_layers", "modules_to_not_convert"),
        Rule(Format("fp8", group, rows, rounds_inputs=rounds), pattern=LAYERS),
    ]


def _mxfp4(settings: Settings) -> list[Rule]:
    """Reads gpt-oss's format, which covers only the experts."""
    return [left_out(settings, "modules_to_not_convert"), Rule(MXFP4, pattern=r".*\.experts\b")]


_READERS: dict[str, Callable[[Settings], list[Rule]]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": modelopt,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "auto-round": autoround,
}
