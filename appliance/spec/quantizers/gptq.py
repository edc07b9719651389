"""Reads the formats of GPTQ and AWQ checkpoints, which pack integer codes into 32-bit words."""

import re
from itertools import groupby
from typing import Any, Literal

from appliance.spec.formats import Format, Rule
from appliance.spec.quantizers.common import LAYERS, LINEARS, any_of, left_out, read_group
from appliance.spec.settings import Settings

Packing = Literal["gptq", "gptq_v2", "awq"]


def gptq(settings: Settings) -> list[Rule]:
    settings.require("pack_dtype", "int32")
    settings.require("is_marlin_format", False)
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    settings.require(key, "gptq", "gptq_v2")
    packing: Packing = "gptq_v2" if settings.get(key, str, "gptq") == "gptq_v2" else "gptq"
    form = integer_format(settings, packing)
    covered = listed_modules(settings) + "|lm_head" * settings.flag("lm_head")
    return [*_dynamic_rules(settings, packing, covered), Rule(form, pattern=covered)]


def awq(settings: Settings) -> list[Rule]:
    for key in ("version", "format", "checkpoint_format"):
        settings.require(key, "gemm", "GEMM")
    older = {
        "bits": settings.values.get("w_bit"),
        "group_size": settings.values.get("q_group_size"),
    }
    form = integer_format(settings.over(older), "awq")
    return [
        left_out(settings, "ignored_layers", "modules_to_not_convert"),
        Rule(form, pattern=LINEARS if settings.flag("lm_head") else LAYERS),
    ]


def integer_format(settings: Settings, packing: Packing) -> Format:
    """Reads `bits`, `group_size` and `sym`.

    The zero of a symmetric GPTQ format is the middle code, whatever is stored: some tools store it
    less one, as the format says, and others store it as it is.
    """
    is_symmetric = packing != "awq" and settings.flag("sym")
    bits = settings.count("bits")
    if bits != 4 and not (bits == 8 and is_symmetric):
        settings.refuse("bits", "it must be 4, or 8 in symmetric GPTQ")
    kind: Literal["int4", "int8"] = "int4" if bits == 4 else "int8"
    return Format(kind, read_group(settings), packing=packing, zeros=not is_symmetric)


def listed_modules(settings: Settings) -> str:
    """Returns a pattern for the modules of a layer that are quantized, which by default are all."""
    listed: list[Any] = settings.get("modules_in_block_to_quantize", list[str | list[str]], [])
    names = [name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)]
    return f".*(?:{'|'.join(map(re.escape, names))})" if names else LAYERS


def _dynamic_rules(settings: Settings, packing: Packing, covered: str) -> list[Rule]:
    """Reads GPTQModel's exceptions, in which "-:" excludes modules and "+:" changes settings."""
    dynamic = settings.section("dynamic")

    def format_of(key: str) -> Format | None:
        if key.startswith("-:"):
            return None
        return integer_format(dynamic.section(key).over(settings.values), packing)

    rules = []
    for form, keys in groupby(dynamic.values, format_of):
        pattern = any_of(settings, "dynamic", [re.sub("^[-+]:", "", key) for key in keys])
        rules.append(Rule(form, pattern=f"(?={covered})(?:{pattern})" if form else pattern))
    return rules
