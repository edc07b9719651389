"""Measures the share of right calls on the Berkeley Function Calling Leaderboard's cases.

    python -m benchmarks.function_calling DATA [--model M] [--quantization Q] [--cases N]

DATA is the `data` folder of the bfcl-eval package. Each case is asked twice of one server: through
/v1/chat/completions, and through /v1/completions as the token ids of transformers' own prompt,
with calls read from the text by a regular expression. It fails if chat is over 2 points behind.
"""

import argparse
import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.server import NAME, Server

SHARES = {"simple_python": 0.55, "multiple": 0.2, "parallel": 0.2, "parallel_multiple": 0.05}
TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
LIST = re.compile(r"\[.*\]", re.DOTALL)
GREEDY = {"model": NAME, "temperature": 0, "max_tokens": 256}
STREAMS = 20
TOLERANCE = 0.02


def load_cases(folder, count):
    def rows(path):
        return [json.loads(line) for line in path.read_text().splitlines()]

    chosen = []
    for kind, share in SHARES.items():
        name = f"BFCL_v4_{kind}.json"
        answers = {
            row["id"]: row["ground_truth"] for row in rows(folder / "possible_answer" / name)
        }
        for row in random.Random(0).sample(rows(folder / name), round(count * share)):
            tools = [{"type": "function", "function": as_json_schema(f)} for f in row["function"]]
            chosen.append((row["question"][0], tools, answers[row["id"]]))
    return chosen


def as_json_schema(node):
    """Translates the data set's Python type names into those of JSON Schema."""
    if not isinstance(node, dict):
        return node
    return {
        key: TYPES.get(value, value)
        if key == "type" and isinstance(value, str)
        else as_json_schema(value)
        for key, value in node.items()
    }


def is_right(calls, truth):
    """Returns whether the calls are those of the expected answer, in any order."""

    def same(call, expected):
        ((name, parameters),) = expected.items()
        return call["name"] == name and fits(call["arguments"], parameters)

    orders = permutations(calls) if len(calls) == len(truth) else ()
    return any(all(map(same, order, truth)) for order in orders)


def fits(value, allowed):
    """In an object, each key lists its right values, and "" among them makes it optional."""
    if isinstance(allowed, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= allowed.keys()
            and all(
                any(fits(value[key], option) for option in options)
                if key in value
                else "" in options
                for key, options in allowed.items()
            )
        )
    if isinstance(allowed, list):
        return (
            isinstance(value, list)
            and len(value) == len(allowed)
            and all(map(fits, value, allowed))
        )
    if isinstance(allowed, str) and isinstance(value, str):  # the set ignores case and punctuation
        return len({re.sub(r"[ ,./\-_*^]", "", text).lower() for text in (value, allowed)}) == 1
    return value == allowed


def through_chat(sdk, messages, tools):
    more = {"reasoning_effort": "none", "extra_body": {"return_token_ids": True}}
    reply = sdk.chat.completions.create(messages=messages, tools=tools, **GREEDY, **more)
    choice = reply.choices[0]
    whole = choice.message.tool_calls if choice.finish_reason == "tool_calls" else []
    calls = [
        {"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in whole
    ]
    return reply.prompt_token_ids, calls


def through_transformers_prompt(sdk, tokenizer, messages, tools):
    options = {"tools": tools, "add_generation_prompt": True, "enable_thinking": False}
    prompt = tokenizer.apply_chat_template(messages, **options)["input_ids"]
    text = sdk.completions.create(prompt=prompt, **GREEDY).choices[0].text
    try:
        calls = list(map(json.loads, BLOCK.findall(text))) or json.loads(LIST.search(text)[0])
        return prompt, [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    except (ValueError, LookupError, TypeError):
        return prompt, []


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM3-3B",
        help="one that writes Hermes or a list of calls",
    )
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--cases", type=int, default=100)
    options = parser.parse_args()
    cases = load_cases(options.data, options.cases)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = {"quantization": options.quantization, "max_context": 8192}
    tables = {"model": model, "cache": {"device_mib": 4096}}
    with Server(options.model, **tables) as server, ThreadPoolExecutor(STREAMS) as pool:
        sdk = server.start().sdk.with_options(timeout=3600)

        def ask(case):
            messages, tools, truth = case
            our_prompt, ours = through_chat(sdk, messages, tools)
            their_prompt, theirs = through_transformers_prompt(sdk, tokenizer, messages, tools)
            print(".", end="", file=sys.stderr, flush=True)
            return is_right(ours, truth), is_right(theirs, truth), our_prompt == their_prompt

        ours, theirs, same = map(sum, zip(*pool.map(ask, cases), strict=True))
    print(
        f"\nRight calls of {len(cases)}: {ours} through chat, {theirs} under transformers' prompt."
    )
    print(f"The prompts' token ids were the same in {same} cases.")
    sys.exit(theirs - ours > TOLERANCE * len(cases))


if __name__ == "__main__":
    main()
