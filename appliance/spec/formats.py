"""The formats of quantized matrices, and which of them a checkpoint's config gives to a module."""

import math
import re
from typing import Literal

from msgspec import Struct

from appliance.spec.tensor_names import spellings

Kind = Literal["int8", "int4", "fp8", "nvfp4", "mxfp4"]  # see `appliance.ops.interface.Quantized`
NOTHING = "(?!)"  # a pattern that matches no name


class Format(Struct, frozen=True):
    kind: Kind
    group: int = 0  # inputs that share a scale; 0 is all
    group_rows: int = 1  # outputs that share a scale; 0 is all
    # "rows" is `[outputs, inputs]`, with codes from the lowest bits of a byte or a word up.
    packing: Literal["rows", "gptq", "gptq_v2", "awq"] = "rows"
    zeros: bool = False
    rounds_inputs: bool = False  # the checkpoint declares activations in FP8 or NVFP4 too

    def loaded_group(self, inputs: int) -> int:
        """If the last group is short, all groups are cut to a length that divides the inputs."""
        return math.gcd(self.group, inputs)

    def row_bytes(self, inputs: int, *, on_cpu: bool) -> float:
        codes = inputs if self.kind in ("int8", "fp8") else inputs / 2
        if self.kind in ("nvfp4", "mxfp4"):
            group_bytes = 1
        else:  # a CPU keeps a scale and a zero in float16, and a GPU both in one float32
            group_bytes = 2 if on_cpu and not self.zeros else 4
        return codes + group_bytes * inputs // self.loaded_group(inputs)


NVFP4, MXFP4 = Format("nvfp4", 16), Format("mxfp4", 32)


class Rule(Struct, frozen=True):
    """Gives a format to the modules that it names, or whose names start with its pattern."""

    format: Format | None  # None stands for 16 bits
    names: frozenset[str] = frozenset()
    pattern: str = NOTHING


class Formats(Struct, frozen=True):
    """The formats that a checkpoint declares. The first rule that matches a module decides.

    The memory plan relies on these rules. The loader goes by each module's tensors, which decide
    which of the declared formats it has, if any.
    """

    method: str
    rules: tuple[Rule, ...]

    @property
    def declared(self) -> list[Format]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format))

    def of(self, module: str) -> Format | None:
        names = spellings(module)
        for rule in self.rules:
            if rule.names & names or any(re.match(rule.pattern, name) for name in names):
                return rule.format
        return None
