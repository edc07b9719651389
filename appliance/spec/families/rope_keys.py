"""Gathers RoPE's parameters into one table, from all the places where a config may have them."""

import dataclasses
from typing import Any

from appliance.spec.families.parts import FULL, Family
from appliance.spec.overrides import Table, merged
from appliance.spec.rope import rope_kind
from appliance.spec.settings import Settings

# transformers 5 writes the first of these. The second is its older name, which model cards tell
# their readers to add, and so it is merged over the first.
ROPE_KEYS = ("rope_parameters", "rope_scaling")


def with_one_rope_table(
    text: Settings, outer: Settings, overrides: Table, family: Family
) -> Settings:
    """Returns the language model's config `text` with at most one of the `ROPE_KEYS`.

    Later sources win: `text` itself, then a scaling that stands beside it in `outer`, and then
    the overrides. Each keeps the parameters that it does not name, such as `rope_theta`.
    """
    tables = [text.section(key) for key in ROPE_KEYS]
    if outer is not text:
        beside = (outer.section(key) for key in ROPE_KEYS)
        tables += [table for table in beside if rope_kind(table) != "default"]
    tables += [Settings(text.path, overrides).section(key) for key in ROPE_KEYS]
    tables = [table for table in tables if table.values]
    if not tables:
        return text

    rope: dict[str, Any] = {}
    has_own = any(text.values.get(key) for key in ROPE_KEYS)
    if not has_own or (family.has_rope_by_layer_type and "rope_parameters" not in text):
        rope = family.defaults.get("rope_parameters", {})
    for table in tables:
        is_flat = not any(isinstance(value, dict) for value in table.values.values())
        # Gemma stretches only its full-attention layers.
        by_type = family.has_rope_by_layer_type and is_flat
        rope = merged(rope, {FULL: dict(table.values)} if by_type else table.values)
    # A lone `rope_scaling` keeps its name, so that an error names the key that the file has.
    is_scaling = all(table.prefix.endswith("rope_scaling.") for table in tables)
    key = "rope_scaling" if is_scaling and not family.has_rope_by_layer_type else "rope_parameters"
    return dataclasses.replace(text, values={**text.values, **dict.fromkeys(ROPE_KEYS), key: rope})
