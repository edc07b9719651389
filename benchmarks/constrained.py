"""Samples constrained replies from a real model and validates each one.

`python -m benchmarks.constrained`. Half of them are answers to a schema, and half are strict calls.
"""

import argparse
import json
import sys
from collections import Counter

import jsonschema

from tests.front.text.schemas import SCHEMAS
from tests.support.serving import SMALL_MODEL, Server


def outcome(choice, schema):
    if choice["finish_reason"] == "length":
        return "length"
    message = choice["message"]
    texts = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    try:
        for text in texts or [message["content"]]:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(text), schema, format_checker=checker)
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"invalid: {message}: {error}")
        return "invalid"
    return "valid"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--replies", type=int, default=500, help="at least this many")
    options = parser.parse_args()
    choices = -(-options.replies // (2 * len(SCHEMAS)))
    counts = Counter()
    with Server(options.model, model={"max_context": 2048}, engine={"threads": None}) as server:
        server.start()
        for seed, schema in enumerate(SCHEMAS.values()):
            form = {"type": "json_schema", "json_schema": {"name": "value", "schema": schema}}
            tool = {
                "type": "function",
                "function": {"name": "f", "parameters": schema, "strict": True},
            }
            calling = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
            for fields in ({"response_format": form}, calling):
                sampling = {"temperature": 1, "seed": seed, "n": choices, "max_tokens": 100}
                reply = server.chat("Make up an example, as JSON.", **sampling, **fields)
                counts.update(outcome(choice, schema) for choice in reply.json["choices"])
    print(
        f"{counts.total()} replies over {len(SCHEMAS)} schemas: {counts['valid']} valid, "
        f"{counts['length']} ended in length, {counts['invalid']} invalid"
    )
    sys.exit(bool(counts["invalid"]))


if __name__ == "__main__":
    main()
