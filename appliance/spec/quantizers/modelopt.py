"""Reads the formats of a checkpoint that NVIDIA's ModelOpt wrote."""

from typing import Any

from appliance.spec.formats import MXFP4, NVFP4, Format, Rule
from appliance.spec.quantizers.common import LAYERS, LINEARS, left_out
from appliance.spec.settings import Settings

_FORMATS = {
    "FP8": Format("fp8", group_rows=0, rounds_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8", rounds_inputs=True),
    "FP8_PB_WO": Format("fp8", 128, 128),
    "W8A16_FP8": Format("fp8", group_rows=0),
    "W8A16": Format("int8"),
    "NVFP4": Format("nvfp4", NVFP4.group, rounds_inputs=True),
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
}


def modelopt(settings: Settings) -> list[Rule]:
    def format_in(part: Settings) -> Format:
        algorithm = part.get("quant_algo", str).upper()  # Older versions wrote it in lower case.
        if algorithm not in _FORMATS:
            part.require("quant_algo", *_FORMATS)
        form = _FORMATS[algorithm]
        if form.group:
            part.require("group_size", form.group)
        return form

    if "quant_algo" not in settings and not settings.values.get("config_groups"):
        return []  # The checkpoint only has scales for the KV cache.
    keys = "exclude_modules", "ignore"
    if settings.get("quant_algo", str) != "MIXED_PRECISION":
        # Versions that list nothing leave the head at 16 bits.
        covered = LINEARS if any(settings.values.get(key) for key in keys) else LAYERS
        return [left_out(settings, *keys), Rule(format_in(settings), pattern=covered)]
    layers, names = settings.section("quantized_layers"), dict[Format, set[str]]()
    for name in settings.get("quantized_layers", dict[str, Any]):
        names.setdefault(format_in(layers.section(name)), set()).add(name)
    return [Rule(form, frozenset(modules)) for form, modules in names.items()]
