"""Counts the facts that a model finds in a long context, with the 16-bit and the FP8 cache."""

import argparse
from pydoc_data.topics import topics
from random import Random

from benchmarks.server import Server

PLACES = ("harbour", "library", "bakery", "stadium", "garage", "museum", "hospital", "airport")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--characters", type=int, default=26_000)
    options = parser.parse_args()
    random, step = Random(0), options.characters // len(PLACES)
    codes, filler = [str(random.randrange(10**5, 10**6)) for _ in PLACES], topics["specialnames"]
    text = "".join(
        f"\n\nThe door code of the {place} is {code}.\n\n{filler[at * step :][:step]}"
        for at, (place, code) in enumerate(zip(PLACES, codes, strict=True))
    )
    for dtype in ("auto", "fp8"):
        cache = {"dtype": dtype, "device_mib": 2048}
        with Server(options.model, model={"max_context": 8192}, cache=cache) as server:
            server.start()
            prompts = (f"{text}\n\nAs said above, the door code of the {p} is" for p in PLACES)
            replies = [server.complete(p, max_tokens=8, temperature=0).json for p in prompts]
        answers = (reply["choices"][0]["text"] for reply in replies)
        found = [place for place, c, a in zip(PLACES, codes, answers, strict=True) if c in a]
        tokens = replies[0]["usage"]["prompt_tokens"]
        print(f"{dtype}: {len(found)} of {len(PLACES)} in {tokens:,} tokens: {', '.join(found)}")


if __name__ == "__main__":
    main()
