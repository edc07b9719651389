"""Shows how far trained models are from the limits of the sanity check.

For each model and quantization it starts an engine on the CPU, and prints the copy loss with the
whole passage and with the shortest context. `--rounding` instead has transformers imitate a GPU's
rounding, and prints how far that moves the logprobs by the check's own measure.
"""

import argparse
import logging
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import fmean
from typing import get_args

import torch
from msgspec.structs import replace

from appliance.config import Quantization
from appliance.wire import MAX_TOP_LOGPROBS, Score
from appliance.worker import sanity
from benchmarks.folders import model_folder
from tests.support.checkpoints import load_model, reference_logprobs
from tests.worker.checked import boot_checked, passages_of

SHORTEST_CONTEXT = 16


def survey(folder, quantization):
    """Each engine's log has the figures. A check that fails raises."""
    records, log = BufferingHandler(1000), logging.getLogger(sanity.__name__)
    log.setLevel(logging.INFO)
    log.addHandler(records)
    passages = passages_of(folder)
    settings = {"model": {"quantization": quantization, "max_context": 512}}
    cache = {"device_mib": 256, "host_mib": 256}
    engine, ready = boot_checked(folder, passages=passages, cache=cache, **settings)
    shortest = replace(ready, max_context=SHORTEST_CONTEXT, host_tokens=0)
    sanity.check_answers(engine, shortest, passages, lambda: None)
    log.removeHandler(records)
    whole, short = records.buffer
    return (
        f"copy loss {whole.copy_loss:.2f}, and {short.copy_loss:.2f} in the shortest context; "
        f"logprobs apart by {max(whole.differences.values()):.3f}"
    )


def rounding(folder):
    """Compares float32 with bfloat16, and then with FP8 inputs to every matrix of the layers."""
    introduction, sentence = (raw := passages_of(folder)[0]).introduction, raw.sentence
    tokens, model = introduction + sanity.REPEATS * sentence, load_model(folder)

    def scores():
        table = reference_logprobs(model, tokens).float()[-len(sentence) : -1]
        best = table.topk(MAX_TOP_LOGPROBS)
        rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [Score(0, list(zip(*row, strict=True))) for row in rows]

    def to_fp8(_, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True).float() / 448
        return ((inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale).to(inputs[0].dtype)

    def apart():
        each = list(map(sanity.logprob_difference, exact, scores()))
        return f"{fmean(each):.2f} on average and {max(each):.2f} at most"

    exact = scores()
    model.bfloat16()
    in_bfloat16 = apart()
    for name, module in model.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear) and "router" not in name:
            module.register_forward_pre_hook(to_fp8)
    return f"bfloat16 moves logprobs by {in_bfloat16}; FP8 activations by {apart()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--rounding", action="store_true")
    options = parser.parse_args()
    for model in options.models:
        folder, name = Path(model_folder(model)), Path(model).name
        if options.rounding:
            print(f"{name}: {rounding(folder)}", flush=True)
            continue
        for quantization in get_args(Quantization):
            print(f"{name}, {quantization}: {survey(folder, quantization)}", flush=True)


if __name__ == "__main__":
    main()
