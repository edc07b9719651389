"""What int8 and int4 weights cost in perplexity, beside llama.cpp's Q8_0 and Q4_0.

The text is the language reference that comes with Python. As in llama.cpp's own tool, it is cut
into pieces of 512 tokens, and the second half of each is scored.
"""

import argparse
import math
import re
import statistics
import subprocess
import tempfile
from pydoc_data.topics import topics

from benchmarks.contenders import GGUF_TYPES, QUANTIZATIONS
from benchmarks.folders import model_folder
from tests.serving import Server

PIECE_TOKENS = 512


def ours(folder, bits, text, pieces):
    model = {"quantization": QUANTIZATIONS[bits], "max_context": 2 * PIECE_TOKENS}
    with Server(folder, model=model, engine={"threads": None}) as server:
        tokens = server.start().post("/tokenize", prompt=text).json["tokens"]
        scores = []
        for first in range(0, pieces * PIECE_TOKENS, PIECE_TOKENS):
            piece = tokens[first : first + PIECE_TOKENS]
            (choice,) = server.complete(piece, max_tokens=0, echo=True, logprobs=0).json["choices"]
            scores += choice["logprobs"]["token_logprobs"][PIECE_TOKENS // 2 + 1 :]
    return math.exp(-statistics.fmean(scores))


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
    options = parser.parse_args()
    folder = model_folder(options.model)
    text = "\n".join(topics.values())[: 8 * PIECE_TOKENS * options.pieces]
    results = {"appliance": {bits: ours(folder, bits, text, options.pieces) for bits in GGUF_TYPES}}
    if options.llama_perplexity:
        results["llama.cpp"] = {
            bits: llama_cpp(
                options.llama_perplexity, options.gguf.format(type=kind), text, options.pieces
            )
            for bits, kind in GGUF_TYPES.items()
        }
    for name, by_bits in results.items():
        for bits, value in by_bits.items():
            print(f"{name:10} {bits:2} bits  {value:7.3f}  {value / by_bits[16] - 1:+.1%}")


if __name__ == "__main__":
    main()
