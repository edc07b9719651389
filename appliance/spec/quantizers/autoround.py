"""Reads the formats of a checkpoint that Intel's AutoRound wrote in its own format.

Its tensors are packed as another tool would pack them, and `packing_format` says which.
"""

import re

from appliance.spec.formats import MXFP4, NVFP4, Format, Rule
from appliance.spec.quantizers.common import any_of, left_out
from appliance.spec.quantizers.gptq import Packing, integer_format, listed_modules
from appliance.spec.settings import Settings

_INTEGER_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_FP4_PACKING = "auto_round:llm_compressor"
_REGEX_SIGNS = re.compile(r"[*+?^$()\[\]{}|\\]")  # AutoRound treats a key without these as a name.


def autoround(settings: Settings) -> list[Rule]:
    for key in ("rotation_config", "hadamard_config", "spinquant_config"):
        settings.require(key, {})
    settings = settings.over({"sym": True, "packing_format": "auto_round:auto_gptq"})
    settings.require("packing_format", *_INTEGER_PACKINGS, _FP4_PACKING)

    exceptions = settings.section("extra_config")
    names: dict[Format | None, set[str]] = {}
    patterns = []
    for key in exceptions.values:
        form = _format(exceptions.section(key).over(settings.values))
        if _REGEX_SIGNS.search(key):
            patterns.append(Rule(form, pattern=any_of(settings, "extra_config", [f".*(?:{key})"])))
        else:
            names.setdefault(form, set()).add(key)
    return [
        *(Rule(form, frozenset(modules)) for form, modules in names.items()),
        *patterns,
        left_out(settings, "modules_to_not_convert"),
        Rule(_format(settings), pattern=f"(?={_blocks(settings)}){listed_modules(settings)}"),
    ]


def _format(settings: Settings) -> Format | None:
    if settings.count("bits") >= 16:
        return None
    packing = settings.get("packing_format", str)
    if packing in _INTEGER_PACKINGS:
        settings.require("data_type", "int", "int_sym", "int_asym")
        return integer_format(settings, _INTEGER_PACKINGS[packing])
    settings.require("bits", 4)
    data_type = settings.get("data_type", str)
    if not data_type.startswith(("nv_fp", "mx_fp")):
        settings.refuse("data_type", "it must be NVFP4 or MXFP4")
    form = NVFP4 if data_type.startswith("nv_fp") else MXFP4
    settings.require("group_size", form.group)
    return form


def _blocks(settings: Settings) -> str:
    """Returns a pattern for the stacks of layers that are quantized, which by default are all."""
    key = "block_name_to_quantize"
    is_text = isinstance(settings.values.get(key), str)
    names = settings.get(key, str).split(",") if is_text else settings.get(key, list[str], [])
    return "|".join(re.escape(name.strip()) for name in names)
