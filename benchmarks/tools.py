"""Time to the first token of a chat with ten tools: `python -m benchmarks.tools [CHECKOUT]`.

The prompt is in the cache, so this is mostly the front's work and the grammar's. Familiar tools are
the same at every turn, as an agent's are, and new ones change at every turn. With the folder of
another checkout that has a .venv, its server takes turns with this one's.
"""

import argparse
import contextlib
import itertools
import sys
import time
from pathlib import Path
from statistics import median

from tests.support import serving

ROUNDS = 200
WORDS = ("read", "write", "list", "search", "move", "delete", "run", "fetch", "plan", "ask")
CASES = {
    "familiar, not strict": (False, False),
    "familiar, strict": (True, False),
    "new, strict": (True, True),
}


def tool(word, strict, most_lines):
    properties = {
        "path": {"type": "string", "description": "The file, from the project's root."},
        "lines": {"type": "integer", "minimum": 1, "maximum": most_lines},
        "mode": {"enum": ["text", "bytes"]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]+$"}},
    }
    own = {f"{word}_{name}": schema for name, schema in properties.items()}
    schema = {"type": "object", "properties": own, "required": list(own)}
    function = {"name": word, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function | {"strict": strict}}


def tools(strict, most_lines):
    """Only the last tool takes `most_lines`, so nearly all of the prompt stays cached."""
    return [*(tool(word, strict, 999) for word in WORDS[:-1]), tool(WORDS[-1], strict, most_lines)]


def first_token_seconds(server, stated):
    began = time.perf_counter()
    server.chat("Go on.", tools=stated, max_tokens=1)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path)
    other = parser.parse_args().checkout
    with contextlib.ExitStack() as stack:
        servers = []
        for folder in (Path.cwd(), *([other] if other else [])):
            serving.COMMAND[0] = str(folder / ".venv/bin/python") if servers else sys.executable
            server = serving.Server(model={"max_context": 4096}, engine={"threads": None})
            servers.append(stack.enter_context(server).start(cwd=folder))
        numbers = itertools.count(1000)
        for name, (strict, changes) in CASES.items():
            rounds = []
            for turn in range(ROUNDS // 8 if changes else ROUNDS):
                stated = tools(strict, next(numbers) if changes else 999)
                order = 1 if turn % 2 else -1  # neither server always goes first
                seconds = [first_token_seconds(server, stated) for server in servers[::order]]
                rounds.append(seconds[::order])
            times = [f"{median(each) * 1000:6.1f} ms" for each in zip(*rounds, strict=True)]
            ratio = f"{median(ours / theirs for ours, theirs in rounds):.2f}x" if other else ""
            print(f"{name:22}", *times, ratio, flush=True)


if __name__ == "__main__":
    main()
