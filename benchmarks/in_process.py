"""Boots an engine in this process and times requests on it, with no front in between."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.wire import Launch, Request, Sampling
from appliance.worker.boot import boot

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Reply:
    tokens: list[int]
    cached_tokens: int
    first_token_seconds: float
    seconds: float  # until the engine is idle, its transfers included


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if not Path(options.model).is_dir():
        options.model = snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    return options


def start(options, context, *, speculation="off", **cache):
    engine = EngineConfig(device=options.device, threads=options.threads, speculation=speculation)
    model = ModelConfig(options.model, max_context=context)
    return boot(Launch(options.model, model, engine, CacheConfig(**cache)))


def ask(engine, prompt, max_tokens, temperature=0, **fields):
    began = time.perf_counter()
    engine.receive(Request(0, prompt, max_tokens, Sampling(0, temperature), **fields))
    reply = Reply([], 0, 0, 0)
    while engine.busy:
        for output in engine.turn().outputs:
            if output.error:
                raise SystemExit(output.error)
            if output.start:
                reply.first_token_seconds = time.perf_counter() - began
                reply.cached_tokens = output.start.cached_tokens
            reply.tokens += output.tokens
    reply.seconds = time.perf_counter() - began
    return reply
