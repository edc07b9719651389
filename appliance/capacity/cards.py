"""The memory of common GPUs, for planning on a machine that does not have them."""

import re

from msgspec import Struct

from appliance.system.resources import MIB

# What CUDA reports as each card's total memory under Linux, in MiB, with ECC as it ships. That is
# about half a GiB less than nvidia-smi shows, which is in turn less than the nominal size. Drivers
# differ by up to 200 MiB, and each figure is near the lowest in published torch and llama.cpp logs.
# The smallest card comes first.
CARD_MIB = {
    "L4": 22_563,
    "A10G": 22_587,
    "RTX 4090": 24_074,
    "RTX 3090": 24_123,
    "RTX 5090": 32_109,
    "A100 40GB": 40_326,
    "A40": 45_416,
    "L40S": 45_457,
    "RTX 6000 Ada": 48_622,
    "RTX A6000": 48_676,
    "A100 80GB": 81_051,
    "H100": 81_079,
    "H100 NVL": 95_248,
    "RTX PRO 6000": 97_247,
    "H200": 143_156,
    "B200": 182_631,
}
MAX_CARD_GIB = 2048
# These words may stand in a card's name, as nvidia-smi prints it, without changing its memory.
_FILLER = re.compile(
    r"nvidia|geforce|rtx|sxm\d?|pcie|hbm\de?|generation|blackwell|server|workstation|edition|[\W_]"
)
_ALIASES = {"h10080gb": "h100", "h200nvl": "h200"}


class Card(Struct, frozen=True):
    name: str  # empty if only its size was given
    memory_bytes: int


def find_card(text: str) -> Card:
    """Reads a card's name or its usable memory in GiB. Raises ValueError with advice."""
    key = _key(text)
    for name, mib in CARD_MIB.items():
        if _key(name) == _ALIASES.get(key, key):
            return Card(name, mib * MIB)
    size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:g|gb|gib)?\s*", text, re.IGNORECASE)
    if size and 1 <= float(size[1]) <= MAX_CARD_GIB:
        return Card("", round(float(size[1]) * 1024) * MIB)
    similar = [name for name in CARD_MIB if key and _key(name).startswith(key)]
    names = ", ".join(name.replace(" ", "-") for name in similar or CARD_MIB)
    raise ValueError(f"{text!r} names no single card; give a size in GiB, or one of {names}")


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())
