"""Times a chat's next turn in the front, with the cache of its history's tokens and without it."""

import argparse
import time
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from appliance.config import ModelConfig
from appliance.front.tenant_cache import CacheScope
from appliance.front.text.chat import Chat, ChatMessage
from appliance.front.text.model import load_text
from appliance.spec import load_spec
from benchmarks.folders import model_folder

MESSAGE_CHARACTERS = 370  # That is about 100 tokens.
TURNS = 5
LIMIT = 1 << 20


def timed(builder, chat, scope):
    began = time.perf_counter()
    tokens = builder.prompt(chat, LIMIT, scope=scope).tokens
    return tokens, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = Path(model_folder(parser.parse_args().model))
    builder = load_text(folder, ModelConfig(""), load_spec(folder).vocab_size).prompt_builder
    text = "\n".join(topics.values()) * 4
    starts = range(0, len(text), MESSAGE_CHARACTERS)
    messages = tuple(
        ChatMessage(role, f"{start}: {text[start : start + MESSAGE_CHARACTERS]}")
        for role, start in zip(cycle(("user", "assistant")), starts)
    )
    for count in (301, 3001):
        scope, spans = CacheScope(str(count)), []
        timed(builder, Chat(messages[:count]), scope)
        for turn in range(1, TURNS + 1):
            chat = Chat(messages[: count + 2 * turn])
            (tokens, warm), (whole, cold) = timed(builder, chat, scope), timed(builder, chat, None)
            if tokens != whole:
                raise SystemExit("the ids differ")
            spans.append((warm, cold))
        warm, cold = map(median, zip(*spans, strict=True))
        print(f"{len(tokens):,} tokens: {warm * 1000:.1f} ms, and {cold * 1000:.0f} ms without")


if __name__ == "__main__":
    main()
