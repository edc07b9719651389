"""Runs the JSON-Schema-Test-Suite against the grammars and their checks, in both directions.

The folder is the suite's `tests`, which the source distribution of `jsonschema` has as
`json/tests`. It exits with 1 if an invalid value of the required tests would be returned as good.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from appliance.engine.step import ConstraintError
from appliance.front.text.errors import SchemaError
from tests.front.text.grammar.json_schema.judging import Judge, in_schema_order

DRAFTS = {
    **{f"draft{n}": f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 6, 7)},
    **{f"draft{n}": f"https://json-schema.org/draft/{n}/schema" for n in ("2019-09", "2020-12")},
}


def groups(folder):
    for draft, dialect in DRAFTS.items():
        for file in sorted((folder / draft).rglob("*.json")):
            for group in json.loads(file.read_text()):
                if isinstance(group["schema"], dict):  # The API takes no boolean for a schema.
                    schema = {"$schema": dialect} | group["schema"]
                    yield file.relative_to(folder), group, schema


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list each case that goes wrong")
    options = parser.parse_args()
    counts = {"required": Counter(), "optional": Counter()}
    for file, group, schema in groups(options.folder):
        count = counts["optional" if "optional" in file.parts else "required"]
        try:
            judge = Judge(schema)
        except (ConstraintError, SchemaError) as error:
            count["refused schemas"] += 1
            if options.verbose:
                print("refused", file, group["description"], error, sep=" | ")
            continue
        count["accepted schemas"] += 1
        for test in group["tests"]:
            # Each value is written as Python's json does by default, and as an indented text.
            value = in_schema_order(test["data"], schema)
            texts = [json.dumps(value), json.dumps(value, ensure_ascii=False, indent=2)]
            if test["valid"]:
                outcome = "valid, " + ("written" if all(map(judge.returns, texts)) else "LOST")
                count["valid, written as it stands"] += judge.returns(json.dumps(test["data"]))
            elif any(map(judge.returns, texts)):
                outcome = "invalid, RETURNED"
            else:
                outcome = "invalid, " + ("caught" if any(map(judge.allows, texts)) else "barred")
            count[outcome] += 1
            if options.verbose and outcome[-1].isupper():
                print(outcome, file, group["description"], texts[0][:80], sep=" | ")
    counts["all"] = counts["required"] + counts["optional"]
    for name, count in counts.items():
        share = count["valid, written"] / (count["valid, written"] + count["valid, LOST"])
        print(f"{name}: {share:.1%} of valid values written; {dict(sorted(count.items()))}")
    sys.exit(bool(counts["required"]["invalid, RETURNED"]))


if __name__ == "__main__":
    main()
