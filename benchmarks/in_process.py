"""Boots engines in this process and times requests on them, with no front in between."""

import argparse
import time
from dataclasses import dataclass

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.wire import Launch, Request, Sampling
from appliance.worker.boot import boot
from benchmarks.folders import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLICE_SECONDS = 0.05


@dataclass
class Reply:
    tokens: list[int]
    cached_tokens: int = 0
    first_token_seconds: float = 0
    seconds: float = 0  # until the engine is idle, its transfers included


def arguments(description, **more_models):
    """`more_models` are further options like --model, with their help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    for name, text in more_models.items():
        parser.add_argument(f"--{name}", type=model_folder, help=text)
    options = parser.parse_args()
    options.model = model_folder(options.model)
    return options


def start(options, context, *, speculation="off", **cache):
    engine = EngineConfig(device=options.device, threads=options.threads, speculation=speculation)
    model = ModelConfig(options.model, max_context=context)
    draft = options.draft if speculation == "draft" else None
    return boot(Launch(options.model, model, engine, CacheConfig(**cache), draft))


def race(engines, prompt, max_tokens, temperature=0, **fields):
    """Gives each engine the same request, and returns their replies.

    The engines take short turns, so that a change in the machine's speed affects all alike.
    """
    replies = {engine: Reply([]) for engine in engines}
    for engine in engines:
        engine.receive(Request(0, prompt, max_tokens, Sampling(0, temperature), **fields))
    while busy := [engine for engine in engines if engine.busy]:
        engine = min(
            busy, key=lambda engine: (len(replies[engine].tokens), replies[engine].seconds)
        )
        reply = replies[engine]
        until = reply.seconds + SLICE_SECONDS
        while engine.busy and reply.seconds < until:
            _turn(engine, reply)
    return list(replies.values())


def _turn(engine, reply):
    began = time.perf_counter()
    outputs = engine.step().outputs
    reply.seconds += time.perf_counter() - began
    for output in outputs:
        if output.error:
            raise SystemExit(output.error)
        if output.start:
            reply.first_token_seconds = reply.seconds
            reply.cached_tokens = output.start.cached_tokens
        reply.tokens += output.tokens
