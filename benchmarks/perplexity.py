"""Measures what low-bit weights and the FP8 cache cost in perplexity, also beside llama.cpp.

The text is the language reference that comes with Python. As in llama.cpp's own tool, it is cut
into pieces of 512 tokens, and the second half of each is scored.
"""

import argparse
import contextlib
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import get_args

from appliance.config import Quantization
from benchmarks.contenders import GGUF_TYPES, QUANTIZATIONS
from benchmarks.folders import model_folder
from benchmarks.server import NAME, Server

PIECE_TOKENS = 512
TOLERANCE = 0.01


def perplexity(logprobs):
    return math.exp(-statistics.fmean(logprobs))


@contextlib.contextmanager
def serving(folder, cache="auto", **model):
    model |= {"max_context": 2 * PIECE_TOKENS}
    with Server(folder, model=model, cache={"dtype": cache}) as server:
        yield server.start()


def logprobs_from(server, text, pieces):
    tokens, scores = server.post("/tokenize", prompt=text).json["tokens"], []
    for first in range(0, pieces * PIECE_TOKENS, PIECE_TOKENS):
        piece = tokens[first : first + PIECE_TOKENS]
        (choice,) = server.complete(piece, max_tokens=0, echo=True, logprobs=0).json["choices"]
        scores += choice["logprobs"]["token_logprobs"][PIECE_TOKENS // 2 + 1 :]
    return scores


def served_logprobs(folder, text, pieces, **settings):
    with serving(folder, **settings) as server:
        return logprobs_from(server, text, pieces)


def ours(folder, text, pieces, **settings):
    return perplexity(served_logprobs(folder, text, pieces, **settings))


def transformers_logprobs(folder, weights, text, pieces):
    """Scores the text in float32, with the tokenizer in `folder` and the model in `weights`."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    tokens = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    half, scores = PIECE_TOKENS // 2, []
    for first in range(0, pieces * PIECE_TOKENS, PIECE_TOKENS):
        piece = tokens[first : first + PIECE_TOKENS]
        with torch.no_grad():
            table = model(torch.tensor([piece])).logits[0, half:-1].log_softmax(-1)
        scores += table[range(len(table)), piece[half + 1 :]].tolist()
    return scores


def compare_with_transformers(folder, text, pieces):
    served = served_logprobs(folder, text, pieces, dtype="float16")
    theirs = transformers_logprobs(folder, folder, text, pieces)
    gaps = [abs(our - their) for our, their in zip(served, theirs, strict=True)]
    print(f"Perplexity: {perplexity(served):.3f} served, {perplexity(theirs):.3f} in transformers")
    print(
        f"Logprobs differ by {statistics.fmean(gaps):.4f} on average, and {max(gaps):.3f} at most"
    )
    if abs(perplexity(served) / perplexity(theirs) - 1) > TOLERANCE:
        raise SystemExit(f"the perplexity is more than {TOLERANCE:.0%} from that of transformers")


def compare_compressed(folders, text, pieces):
    """Each build must pass the sanity check, answer the OpenAI SDK, and match its own tool."""
    failed = []
    for folder in folders:
        theirs = perplexity(transformers_logprobs(folder, folder / "dequantized", text, pieces))
        with serving(folder) as server:
            served = perplexity(logprobs_from(server, text, pieces))
            question = [{"role": "user", "content": "What is the capital of France?"}]
            reply = server.sdk.chat.completions.create(
                model=NAME, messages=question, temperature=0, max_tokens=16
            )
            loss = server.logged("sanity_check_passed")[0]["copy_loss"]
        answer, gap = reply.choices[0].message.content, served / theirs - 1
        row = f"{folder.name:32} {theirs:7.3f} {served:7.3f} {gap:+.2%}, copy loss {loss}"
        print(f"{row}: {answer!r}", flush=True)
        if abs(gap) > TOLERANCE or "Paris" not in answer:
            failed.append(folder.name)
    if failed:
        raise SystemExit(f"wrong, or over {TOLERANCE:.0%} from the tool: {', '.join(failed)}")


def llama_cpp(program, gguf, text, pieces):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        command = [program, "-m", gguf, "-f", file.name, "--no-escape", "-c", str(PIECE_TOKENS)]
        printed = subprocess.check_output(
            [*command, "--chunks", str(pieces)], stderr=subprocess.STDOUT, text=True
        )
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pieces", type=int, default=16)
    parser.add_argument("--llama-perplexity", help="llama.cpp's program of that name")
    parser.add_argument("--gguf", help="its models; {type} is f16, Q8_0 or Q4_0")
    parser.add_argument("--cache", action="store_true", help="score the FP8 cache instead")
    parser.add_argument(
        "--compressed", type=Path, nargs="+", help="builds that compress_trained.py wrote"
    )
    parser.add_argument("--transformers", action="store_true", help="compare with it in float16")
    options = parser.parse_args()
    text = "\n".join(topics.values())[: 8 * PIECE_TOKENS * options.pieces]
    if options.compressed:
        compare_compressed(options.compressed, text, options.pieces)
        return
    folder = model_folder(options.model)
    if options.transformers:
        compare_with_transformers(folder, text, options.pieces)
        return
    if options.cache:
        caches = {"none": "auto", "fp8 cache": "fp8"}
        scores = {kind: ours(folder, text, options.pieces, cache=caches[kind]) for kind in caches}
    else:
        kinds = get_args(Quantization)
        scores = {kind: ours(folder, text, options.pieces, quantization=kind) for kind in kinds}
    results = {"appliance": scores}
    if options.llama_perplexity:
        results["llama.cpp"] = {
            QUANTIZATIONS[bits]: llama_cpp(
                options.llama_perplexity, options.gguf.format(type=kind), text, options.pieces
            )
            for bits, kind in GGUF_TYPES.items()
        }
    for name, by_kind in results.items():
        for kind, value in by_kind.items():
            print(f"{name:10} {kind:15} {value:7.3f}  {value / by_kind['none'] - 1:+.1%}")


if __name__ == "__main__":
    main()
