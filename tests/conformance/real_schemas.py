"""Counts the real schemas that are accepted, and validates random replies under their masks.

The file is gzipped JSON: rows that each end in a schema, as JSONSchemaBench's do.
"""

import argparse
import gzip
import json
import random
import time
from collections import Counter
from statistics import median

import jsonschema

from appliance.engine.step import ConstraintError
from appliance.front.text.chat import Expectation, OutputShape, Tool
from appliance.front.text.errors import InputError, SchemaError
from appliance.front.text.formats.reply_grammar import build_grammar
from appliance.front.text.grammar.json_schema.check import violation
from tests.engine.structured_output.grammars import compiled
from tests.front.text.grammar.json_schema.walks import errors_in, random_reply
from tests.front.text.models import sample


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--walks", type=int, default=3, help="for each schema")
    parser.add_argument("--tool", help="as a strict tool in this format, such as qwen_xml")
    parser.add_argument("--lenient", action="store_true")
    options = parser.parse_args()
    with gzip.open(options.file) as file:
        rows = json.load(file)
    model, counts, seconds = sample(options.tool or "hermes"), Counter(), []
    for *name, schema in rows:
        expected = Expectation(shape=OutputShape(schema, lenient=options.lenient))
        if options.tool:
            tool = Tool("f", None, schema, strict=not options.lenient)
            expected = Expectation(tools=(tool,), must_call=True, one_call=True)
        began = time.process_time()
        try:
            constraint = compiled(model, expected)
        except (ConstraintError, InputError, SchemaError) as error:
            print("refused", *name, str(error)[:160])
            continue
        seconds.append(time.process_time() - began)
        built = build_grammar(expected, *model.text.formats, {})
        check = built.answer_check or built.call_checks.get("f")
        counts["schemas with a check"] += check is not None
        chooser = random.Random(str(name))
        for _ in range(0 if options.lenient else options.walks):
            try:
                text = random_reply(model, constraint, expected, chooser)
                errors = text and errors_in(text, schema)
                if text and check and (cause := violation(check, text)):
                    print("caught", *name, cause, "" if errors else "(jsonschema finds no fault)")
                    counts["caught by the check"] += 1
                    continue
            except (ConstraintError, jsonschema.exceptions._WrappedReferencingError) as error:
                text, errors = "", [str(error)]
            counts["unfinished" if text is None else "invalid" if errors else "valid"] += 1
            if errors:
                print("INVALID", *name, errors[0][:300])
    print(f"accepted {len(seconds)} of {len(rows)}; {dict(counts)}")
    print(
        f"processor time: median {median(seconds) * 1e3:.0f} ms, most {max(seconds) * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    main()
