"""Holds the manual's generated tables to the code that they come from."""

from pathlib import Path

from appliance.commands.config_tables import settings
from appliance.commands.vllm_flags import EQUIVALENTS
from benchmarks import sizing
from tests.spec.published import write_config

DOCS = Path(__file__).parents[2] / "docs"


def flag_rows():
    for flags, setting, remark in EQUIVALENTS:
        names = ", ".join(f"`--{flag}`" for flag in flags.split() if len(flag) > 2)
        answer = " ".join(filter(None, (setting and f"`{setting}`{'.' * bool(remark)}", remark)))
        yield f"| {names} | {answer} |"


def test_the_page_for_vllms_users_shows_the_table_in_the_code():
    lines = (DOCS / "from-vllm.md").read_text().splitlines()
    assert [line for line in lines if line.startswith("| `--")] == list(flag_rows())


def test_every_equivalent_is_a_real_setting():
    assert {row.setting for row in EQUIVALENTS if row.setting} <= settings().keys()


def test_the_sizing_table_agrees_with_todays_plan(tmp_path):
    row = sizing.row("meta-llama/Llama-3.1-8B-Instruct", write_config(tmp_path, "Llama-3.1-8B"))
    assert row in (DOCS / "sizing.md").read_text(), "run `python -m benchmarks.sizing` again"
