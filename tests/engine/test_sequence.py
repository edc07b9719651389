"""Only the parts of the engine that own a field of a sequence assign it."""

import ast
from dataclasses import fields
from pathlib import Path

from appliance import engine
from appliance.engine.sequence import Sequence

FOLDER = Path(engine.__file__).parent


def test_only_its_owner_assigns_a_field():
    writers = {field.name: set() for field in fields(Sequence)}
    for file in FOLDER.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner != "self":
                    writers.get(name, set()).add(file.relative_to(FOLDER).parts[0])
    by_scheduler = {
        name: {"scheduler"}
        for name in (
            "status",
            "row",
            "admission_order",
            "cached_tokens",
            "queued_seconds",
            "load_seconds",
        )
    }
    for_drafts_too = {name: {"scheduler", "drafting"} for name in ("scheduled", "mapped")}
    by_outputs = {name: {"outputs.py"} for name in ("computed", "has_started", "is_plain")}
    written = {name: owners for name, owners in writers.items() if owners}
    assert written == by_scheduler | for_drafts_too | by_outputs | {"encoder_work_left": {"images"}}
