"""Reads the formats of a compressed-tensors checkpoint, which llmcompressor writes."""

from appliance.spec.formats import MXFP4, NVFP4, Format, Rule
from appliance.spec.quantizers.common import LINEARS, any_of, read_block, read_group
from appliance.spec.settings import Settings

_LAYOUTS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
# Targets that are names rank first, then regular expressions in sorted order, and then classes.
_Rank = tuple[int, str]


def compressed_tensors(settings: Settings) -> list[Rule]:
    settings.require("quantization_status", "compressed", "frozen")
    settings.require("transform_config", {})
    settings.section("sparsity_config").require("format", "dense")
    ignored = [rule for _, rule in _targets(settings, "ignore", None)]
    ranked: list[tuple[_Rank, Rule]] = []
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.values):
        if "weights" in group:
            form = _scheme(group, group if "format" in group else settings)
            ranked += _targets(group.over({"targets": ["Linear"]}), "targets", form)
    return [*ignored, *(rule for _, rule in sorted(ranked, key=lambda pair: pair[0]))]


def _targets(settings: Settings, key: str, form: Format | None) -> list[tuple[_Rank, Rule]]:
    targets = settings.get(key, list[str], [])
    ranked: list[tuple[_Rank, Rule]] = [((0, ""), Rule(form, frozenset(targets)))]
    classes = {"Linear": LINEARS, "Embedding": ".*embed"}
    for target in targets:
        if target.startswith("re:"):
            pattern = any_of(settings, key, [target.removeprefix("re:")])
            ranked.append(((1, target), Rule(form, pattern=pattern)))
        elif target in classes:
            ranked.append(((2, ""), Rule(form, pattern=classes[target])))
    return ranked


def _scheme(group: Settings, layout: Settings) -> Format:
    layout.require("format", *_LAYOUTS)
    weights = group.section("weights")
    number, bits = weights.get("type", str, "int"), weights.count("num_bits")
    if number not in ("int", "float") or bits not in (4, 8):
        weights.refuse("num_bits", f"weights must have 4 or 8 bits, and are {number}{bits}")
    if (number, bits) == ("int", 4):
        layout.require("format", "pack-quantized", "mixed-precision")
        weights.require("strategy", "group", "channel")
        size = read_group(weights) if "group_size" in weights else 0
        return Format("int4", size, zeros=not weights.flag("symmetric", True))
    weights.require("symmetric", True)
    inputs = group.section("input_activations").values
    rounds = (inputs.get("type"), inputs.get("num_bits")) == ("float", bits)
    if bits == 4:
        weights.require("group_size", NVFP4.group, MXFP4.group)
        is_nvfp4 = weights.count("group_size") == NVFP4.group
        return Format("nvfp4", NVFP4.group, rounds_inputs=rounds) if is_nvfp4 else MXFP4
    weights.require("strategy", "tensor", "channel", "group", "block")
    strategy = weights.get("strategy", str)
    rows, size = 0 if strategy == "tensor" else 1, 0
    if strategy == "block":
        rows, size = read_block(weights, "block_structure")
    elif strategy == "group":
        size = read_group(weights)
    if number == "int":
        return Format("int8", size, rows)
    return Format("fp8", size, rows, rounds_inputs=rounds)
