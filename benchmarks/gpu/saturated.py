"""Times the real server under a full load of streams over HTTP, with FP8 weights and cache."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from appliance.spec import load_spec
from appliance.spec.blocks import VectorSpec, tensors
from benchmarks.gpu.plans import FP8, folder_with
from benchmarks.gpu.rig import DTYPE, show
from benchmarks.server import Server

REQUESTS_A_STREAM = 2
PATTERN_ROWS = 251


def saturated(rig):
    streams, prompt_tokens, new_tokens = rig.plan.saturated
    rig.free()
    with folder_with(rig.plan.dense | FP8) as folder:
        vocabulary = _write_checkpoint(folder)
        engine = {"device": "cuda", "max_running": streams, "stall_seconds": 600}
        engine["max_batch_tokens"] = rig.plan.engine.max_batch_tokens
        model = {"max_context": max(16, prompt_tokens + new_tokens), "sanity_check": False}
        cache = {"device_mib": 8 if rig.plan.dry else None, "host_mib": 0, "dtype": "fp8"}
        with Server(folder, model=model, engine=engine, cache=cache) as server:
            server.start(env=_emulator_environment() if rig.plan.dry else None)

            def stream(_):
                prompt = random.choices(range(vocabulary), k=prompt_tokens)
                options = {"stream": True, "stream_options": {"include_usage": True}}
                reply = server.complete(prompt, max_tokens=new_tokens, ignore_eos=True, **options)
                last = reply.text.rsplit("data: ", 2)[1]
                return json.loads(last)["usage"]["completion_tokens"]

            began = time.perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                tokens = sum(pool.map(stream, range(REQUESTS_A_STREAM * streams)))
            seconds = time.perf_counter() - began
            name = f"8B fp8 over HTTP, {prompt_tokens} in and {new_tokens} out"
            show(f"{name}: output tokens/s", tokens / seconds, rig.scaled(18_000))
            show(f"{name}: preemptions", server.metric("appliance_preemptions_total"))


def _emulator_environment():
    from tests.cuda.served import engine_environment

    return engine_environment(emulated=True)


def _write_checkpoint(folder):
    """Writes random weights and a tokenizer of whole words, and returns the vocabulary's size."""
    spec, stored = load_spec(folder), {}
    for part in tensors(spec):
        if isinstance(part, VectorSpec):
            stored[f"model.{part.name}"] = torch.ones(part.shape, dtype=DTYPE)
            continue
        for source in part.sources:
            name = source.module if source.module == "lm_head" else f"model.{source.module}"
            values = torch.randn(PATTERN_ROWS, part.inputs)
            if spec.format_of(part):
                stored[f"{name}.weight_scale"] = torch.tensor(part.inputs**-0.5 / 64)
                values = (values * 64).to(torch.float8_e4m3fn)
            else:
                values = (values * part.inputs**-0.5).to(DTYPE)
            rows = values.view(torch.uint8)[torch.arange(source.outputs) % PATTERN_ROWS]
            stored[f"{name}.weight"] = rows.view(values.dtype)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})

    words = {f"Ġw{token}": token for token in range(spec.vocab_size - 1)}
    tokenizer = Tokenizer(models.BPE(words, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return spec.vocab_size
