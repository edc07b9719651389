"""Times the CPU kernels on random weights, at published sizes and for steps of several lengths.

The workloads take turns in a random order, and each one's best time counts. With `--beside`,
another installation takes turns too, such as that of an earlier commit. Run enough workloads for
each to push the others' weights out of the processor's cache.
"""

import argparse
import itertools
import random
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from functools import cache, partial

import torch

from appliance.ops.cpu import CpuOps
from appliance.ops.interface import Attention, Batch, DeltaNet, Experts, LayerCache, Norm, Quantized
from appliance.spec.kv_cache import BLOCK_TOKENS, kv_block_bytes

FORMATS = ("bfloat16", "float16", "fp8", "int8", "int4", "nvfp4", "mxfp4")
CONTEXT = 1024


@cache
def weights(outputs, inputs, form):
    """Returns a matrix whose rows repeat, which is quicker to make and no quicker to multiply."""

    def rows(some):
        return some.repeat(outputs // 64, 1)

    if "float" in form:
        return rows((torch.randn(64, inputs) * 0.03).to(getattr(torch, form)))
    codes = rows(torch.randint(16, (64, inputs), dtype=torch.uint8))
    if form == "nvfp4":
        scales = torch.ones(outputs, inputs // 16).to(torch.float8_e4m3fn)
        return Quantized(form, codes, scales, output_scales=torch.full((outputs,), 0.01))
    if form == "mxfp4":
        powers = torch.full((outputs, inputs // 32), 120, dtype=torch.uint8)
        return Quantized(form, codes, powers.view(torch.float8_e8m0fnu))
    dtype, groups = {"fp8": (torch.float8_e4m3fn, 1), "int8": (torch.int8, inputs // 64)}.get(
        form, (torch.uint8, inputs // 32)
    )
    return Quantized(form, codes.view(dtype), torch.full((outputs, groups), 0.01))


def one_sequence(tokens):
    fields = [0], [0, tokens], [CONTEXT], [0] * tokens, range(CONTEXT - tokens, CONTEXT), [0]
    return Batch(*(torch.tensor(field, dtype=torch.int32) for field in fields))


def matrices(ops, form, layers, hidden, qkv, inner):
    shapes = (qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
    packed = [
        ops.pack(weights(*shape, form), gated=shape[0] == 2 * inner) for shape in shapes * layers
    ]

    def step(tokens):
        x, out = torch.randn(tokens, inner), torch.empty(tokens, max(qkv, inner))
        for matrix in packed:
            operands = out[:, : matrix.outputs >> matrix.gated], x[:, : matrix.inputs], matrix
            ops.gated_linear(*operands, "silu", out) if matrix.gated else ops.linear(*operands)

    return step


def experts(ops, form, count=32, hidden=2048, width=768):
    """Builds a few experts of Qwen3-30B-A3B's size. Every run chooses the same ones."""
    gate_up = ops.pack_stack([weights(2 * width, hidden, form)] * count, gated=True)
    down = ops.pack_stack([weights(hidden, width, form)] * count)
    layer = Experts(gate_up, down, count, 8, "silu")

    def step(tokens):
        x, scratch = torch.randn(tokens, hidden), torch.empty(ops.scratch_bytes(layer, tokens))
        scores = torch.randn(tokens, count, generator=torch.Generator().manual_seed(0))
        ops.mix_experts(x.clone(), x, scores, layer, None, one_sequence(tokens), scratch.byte())

    return step


def layer_cache(blocks, block_bytes):
    memory = torch.ones(blocks, block_bytes // 2, dtype=torch.float16).view(torch.uint8)
    return LayerCache(memory, torch.arange(blocks, dtype=torch.int32).unsqueeze(0))


def attention(ops, layers=4):
    """Builds attention layers of Qwen3-4B's size."""
    layer = Attention(32, 8, 128, 0.09, rope=torch.ones(CONTEXT, 128) * 0.7)
    caches = [
        layer_cache(CONTEXT // BLOCK_TOKENS, kv_block_bytes(8, 128, fp8=False))
        for _ in range(layers)
    ]

    def step(tokens):
        qkv, out, batch = torch.randn(tokens, 6144), torch.empty(tokens, 4096), one_sequence(tokens)
        for blocks in caches:
            ops.rope_store(qkv, layer, blocks, batch)
            ops.attend(out, qkv, layer, blocks, batch)

    return step


def delta_net(ops, layers=4):
    """Builds delta net layers of Qwen3.5-4B's size."""
    ones, norm = torch.ones(32), Norm(torch.ones(128), 1e-6)
    layer = DeltaNet(16, 32, 128, 128, torch.randn(4, 8192), -ones / 10, ones, norm)
    states = [layer_cache(1, 4 * (4096 * 128 + 3 * 8192)) for _ in range(layers)]

    def step(tokens):
        x, gates, out = (torch.randn(tokens, width) for width in (12_288, 64, 4096))
        scratch = torch.empty(ops.scratch_bytes(layer, tokens), dtype=torch.uint8)
        for state in states:
            ops.recur(out, x, gates, layer, state, one_sequence(tokens), scratch)

    return step


LARGE = {"layers": 1, "hidden": 2048, "qkv": 6144, "inner": 8192}  # SmolLM2's
SMALL = {"layers": 15, "hidden": 576, "qkv": 960, "inner": 1536}
WORKLOADS = {
    **{f"1.7B {form}": partial(matrices, form=form, **LARGE) for form in FORMATS},
    **{f"135M {form}": partial(matrices, form=form, **SMALL) for form in ("bfloat16", "int4")},
    **{f"experts {form}": partial(experts, form=form) for form in ("bfloat16", *FORMATS[-3:])},
    "attention": attention,
    "delta net": delta_net,
}


def timer(options):
    """Returns a function from a workload's name and its tokens to seconds."""
    ops = CpuOps(options.threads, options.build)
    steps = cache(lambda name: WORKLOADS[name](ops))
    replays = cache(lambda name, tokens: ops.capture(partial(steps(name), tokens)))

    def seconds(name, tokens):
        steps(name)  # packing must not be captured
        replay, began = replays(name, tokens), time.perf_counter()
        replay()
        return time.perf_counter() - began

    return seconds


def remote_timer(python):
    command = [*shlex.split(python), "-P", __file__, *sys.argv[1:], "--answer"]
    other = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def seconds(name, tokens):
        print(tokens, name, file=other.stdin, flush=True)
        return float(other.stdout.readline())

    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex for the names of workloads")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 6, 8, 64])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--build", help="an instruction set, such as avx2")
    parser.add_argument("--beside", metavar="PYTHON", help="of the other installation")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    timers = [timer(options)]
    if options.answer:
        for line in sys.stdin:
            tokens, name = line.strip().split(" ", 1)
            print(timers[0](name, int(tokens)), flush=True)
        return
    if options.beside:
        timers.append(remote_timer(options.beside))

    names, times = [name for name in WORKLOADS if re.search(options.only, name)], defaultdict(list)
    turns = list(itertools.product(names, range(len(timers))))
    for _, tokens in itertools.product(range(options.rounds), options.tokens):
        for name, side in random.sample(turns, len(turns)):
            times[name, tokens, side].append(timers[side](name, tokens))
            time.sleep(0.001)  # for its threads to stop spinning

    def table(title, cell, rows):
        print(f"\n{title:<34}" + "".join(f"{tokens:>8}" for tokens in options.tokens))
        for name in rows:
            print(f"{name:<34}" + "".join(f"{cell(name, n):8.2f}" for n in options.tokens))

    def speed(ours, other):
        return min(times[other]) / min(times[ours])

    table("Milliseconds, by tokens", lambda *key: 1e3 * min(times[*key, 0]), names)
    if options.beside:
        table("Speed over the other's", lambda *key: speed((*key, 0), (*key, 1)), names)


if __name__ == "__main__":
    main()
