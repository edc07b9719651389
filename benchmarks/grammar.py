"""Measures the decode speed with a grammar and without, for one stream and for a batch."""

import time
from pathlib import Path
from statistics import median

from appliance.config import ModelConfig
from appliance.front.text.chat import Chat, ChatMessage, Expectation, OutputShape, Tool
from appliance.front.text.model import load_text
from appliance.spec import load_spec
from appliance.wire import Grammar, Request, Sampling
from benchmarks.in_process import arguments, start

ROUNDS = 9
TOKENS = 48
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["baker", "sailor", "teacher"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "story"],
    "additionalProperties": False,
}
CASES = {
    "json_schema": Expectation(
        shape=OutputShape({"type": "array", "items": PERSON, "minItems": 9})
    ),
    "regex": Expectation(shape=OutputShape(regex=r"([A-Z][a-z]+( [a-z]+){3,9}\. ){40}")),
    "strict tool, auto": Expectation(tools=(Tool("add", None, PERSON, strict=True),)),
}


def speed(engine, prompt, requests, choices, seed, grammar):
    """Returns the tokens a second after every stream has had its first token."""
    streams = requests * choices
    for first in range(0, streams, choices):
        sampling = Sampling(seed * streams + first, 0.8)
        engine.receive(Request(first, prompt, TOKENS, sampling, choices, grammar=grammar))
    began, tokens = None, 0
    while engine.busy:
        outputs = engine.step().outputs
        assert not any(output.error for output in outputs), outputs
        streams -= sum(output.start is not None for output in outputs)
        if began is not None:
            tokens += sum(len(output.tokens) for output in outputs)
        elif not streams:
            began = time.perf_counter()
    return tokens / (time.perf_counter() - began)


def main():
    options = arguments(__doc__)
    folder = Path(options.model)
    text = load_text(folder, ModelConfig(options.model), load_spec(folder).vocab_size)
    question = ChatMessage("user", "Describe nine people of a harbour town, at length.")
    prompt = text.prompt_builder.prompt(Chat((question,)), 1024).tokens
    engine, _ = start(options, 1024)
    print(f"{'grammar':<20}{'requests':>8}{'n':>3}{'free tok/s':>12}{'constrained':>13}{'cost':>8}")
    for name, expected in CASES.items():
        grammar = Grammar(text.grammar(expected))  # with no end token, every run is as long
        for requests, choices in ((1, 1), (8, 1), (1, 8)):
            pairs = [
                [
                    speed(engine, prompt, requests, choices, seed, chosen)
                    for chosen in (None, grammar)
                ]
                for seed in range(ROUNDS)
            ]
            free, constrained = (median(speeds) for speeds in zip(*pairs, strict=True))
            cost = 1 - median(after / before for before, after in pairs)
            print(
                f"{name:<20}{requests:>8}{choices:>3}{free:>12.0f}{constrained:>13.0f}{cost:>8.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
