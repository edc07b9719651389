"""Operator cases for the paths that only the CUDA kernels have. See tests/ops/cases.py."""

from dataclasses import replace
from functools import partial

import torch

from appliance.ops.interface import Attention, Experts, LayerCache, Quantized
from appliance.ops.sampling import Draws, Result, Setting
from appliance.spec.kv_cache import BLOCK_TOKENS, blocks_for, kv_block_bytes
from tests.ops.cases import (
    FORMS,
    FP4_FORMS,
    delta_cache,
    delta_layer,
    delta_net,
    experts_layer,
    mamba,
    mamba_layer,
    recurrence,
    row_settings,
)
from tests.ops.cases import attention as rotated_attention


def attention(
    b,
    chunks,
    heads,
    window=0,
    padding=0,
    first_block=0,
    sharpness=1,
    fp8=False,
    sinks=False,
    values=1,
):
    """`chunks` are (start, count), by row. Blocks before `first_block` stay untouched.

    `sharpness` multiplies the scores, and `values` the values.
    """
    layer = Attention(
        *heads, sharpness * heads[2] ** -0.5, window, fp8_scales=(0, 0) if fp8 else None
    )
    if sinks:  # from slight ones to those that outweigh a thousand keys
        layer = replace(layer, sinks=b.put(torch.linspace(8, 1, layer.heads), torch.float32))
    chunks = [(row, start, count) for row, (start, count) in enumerate(chunks)]
    entries = blocks_for(max(start + count for _, start, count in chunks))
    needed = [blocks_for(start + count) for _, start, count in chunks]
    blocks = torch.randperm(sum(needed), generator=b.generator).split(needed)
    table = torch.full((len(chunks), entries), -(2**30))  # Reading through these entries faults.
    for row, own in enumerate(blocks):
        table[row, : len(own)] = own + first_block
    block_bytes = kv_block_bytes(layer.kv_heads, layer.head_size, fp8=fp8)
    pool = torch.empty(
        first_block + sum(needed), block_bytes, dtype=torch.uint8, device=b.ops.device
    )
    pool[first_block:].fill_(0xFF)
    cache, width = LayerCache(pool, b.put(table)), layer.heads * layer.head_size
    qkv_width = width + 2 * layer.kv_heads * layer.head_size

    def projected(batch):
        qkv = b.input(len(batch.positions), qkv_width)
        qkv[:, -layer.kv_heads * layer.head_size :].mul_(values)
        return qkv

    past = b.batch([(row, 0, start) for row, start, _ in chunks if start])
    b.ops.rope_store(projected(past), layer, cache, past)
    for row, start, _ in chunks if window else ():
        cache.table[row, : max(0, start - window + 1) // BLOCK_TOKENS].fill_(-(2**30))
    batch = b.batch(chunks, padding)
    qkv, out = projected(batch), b.output(len(batch.positions), width)
    b.ops.rope_store(qkv, layer, cache, batch)
    b.ops.attend(out, qkv, layer, cache, batch)
    return {"attended": out}


def only_varies_triton(name):
    """Says whether a check or case differs from another only in the Triton kernel that it runs.

    The tests of the CUDA sources leave these out, since the interpreter is slow.
    """
    is_triton = "chunked_attention" in name or name.startswith("attend_chunks")
    return is_triton and any(size in name for size in ("96", "128", "256", "512"))


def linear(b, form, tokens, outputs, inputs, gated=False, dtype=None):
    weight = b.ops.pack(*b.matrices(1, outputs, inputs, form), b.normal(outputs), gated=gated)
    results = {}
    for turn in ("first", "second"):  # split products must leave their counters at zero
        x, out = b.input(tokens, inputs), b.output(tokens, outputs // (1 + gated), dtype)
        if gated:
            b.ops.gated_linear(out, x, weight, "silu", b.output(tokens, outputs))
        else:
            b.ops.linear(out, x, weight)
        results[turn] = out
    return results


def every_code(b, form):
    """Multiplies by the identity, so each result is one weight. Integer results must be equal."""
    codes = torch.arange(256, dtype=torch.uint8).view(4, 64).repeat(4, 1)
    zeros = torch.arange(16, dtype=torch.uint8).view(16, 1) if form == "int4" else None
    codes = {
        "int8": codes.view(torch.int8),
        "int4": codes % 16,
        "fp8": codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn),
    }[form]
    weight = b.ops.pack(Quantized(form, codes, torch.ones(16, 1), zeros))
    out = b.output(64, 16, torch.float32)
    b.ops.linear(out, b.put(torch.eye(64), b.ops.dtype), weight)
    return {"weights": (out.cpu() * 512).round().long()}


def every_fp4_scale(b, form):
    """Does the same as `every_code`, for every FP4 code at each of a row's scales."""
    group = 16 if form == "nvfp4" else 32
    if form == "nvfp4":  # 0, the subnormals, and on to 448
        scales = torch.arange(128).clamp(max=126).view(16, 8).T.byte().contiguous()
        scales, unit = scales.view(torch.float8_e4m3fn), 2**-10
    else:  # as far apart in a row as float16 can tell
        powers = torch.arange(8).view(8, 1) + torch.tensor([0, 3, 7, 8, 12, 17, 19, 22])
        scales, unit = (100 + powers).byte().view(torch.float8_e8m0fnu), 2**-28
    inputs = scales.shape[1] * group
    codes = ((torch.arange(inputs) + torch.arange(8).view(8, 1)) % 16).byte()
    by_output = torch.ones(8) if form == "nvfp4" else None
    weight = b.ops.pack(Quantized(form, codes, scales, output_scales=by_output))
    out = b.output(inputs, 8, torch.float32)
    b.ops.linear(out, b.put(torch.eye(inputs), b.ops.dtype), weight)
    return {"weights": (out.cpu().double() / unit).round().long()}


def crowded_experts(b):
    """One expert gets several wide tiles and others none, and the products are split."""
    batch = b.batch([(0, 0, 150)], padding=3)
    layer = experts_layer(b, "int4_zeros", 6, 512)
    scores, out = b.input(153, 6, torch.float32), b.output(153, 512)
    scores[:, 4] += 9
    scores[:, 2] -= 9
    b.ops.mix_experts(out, b.input(153, 512), scores, layer, None, batch, b.scratch(layer, 153))
    return {"out": out}


def wide_experts(b, form, tokens, count, chosen, activation="silu"):
    """Every kernel takes these sizes. Clamped experts get biases that reach the clamps."""

    def stack(outputs, inputs, gated=False):
        biases = [5 * b.normal(outputs) for _ in range(count) if activation == "clamped_swiglu"]
        matrices = b.matrices(count, outputs, inputs, form)
        return b.ops.pack_stack(matrices, biases or None, gated=gated)

    gated = activation != "relu2"
    layer = Experts(stack(192 << gated, 128, gated), stack(128, 192), count, chosen, activation)
    batch = b.batch([(0, 0, tokens)], padding=1)
    scores, out = b.input(tokens + 1, count, torch.float32), b.output(tokens + 1, 128)
    scratch = b.scratch(layer, tokens + 1)
    b.ops.mix_experts(out, b.input(tokens + 1, 128), scores, layer, None, batch, scratch)
    return {"out": out}


def delta_prompts(b, counts, value_size=64, gate_scale=1, same_token=False):
    """Runs chunks of these lengths twice, and then one token that depends on the final state."""
    layer = delta_layer(b, 128, value_size)
    cache, results = delta_cache(b, layer, range(len(counts))), {}
    width = layer.value_heads * value_size
    for turn, padding in enumerate((0, 2, 0)):
        chunks = [(row, turn * n, n if turn < 2 else 1) for row, n in enumerate(counts)]
        batch = b.batch(chunks, padding)
        tokens = len(batch.positions)
        x, out = b.input(tokens, layer.taps.shape[1] + width), b.output(tokens, width)
        gates = b.input(tokens, 2 * layer.value_heads, torch.float32, scale=gate_scale)
        if same_token:  # equal keys, written in full and hardly decayed: the hardest to solve for
            x[1:] = x[:1].clone()
            gates[:, : layer.value_heads], gates[:, layer.value_heads :] = 9, -9
        b.ops.recur(out, x, gates, layer, cache, batch, b.scratch(layer, tokens))
        results[f"turn {turn}"] = out
    return results


def mamba_prompt(b):
    """The chunk follows earlier tokens, and has many stages, of which the last is short."""
    return recurrence(b, mamba_layer(b, 64, 128), [(2, 9, 8), (5, 0, 147)], padding=2)


def mamba_crowd(b):
    """There are more sequences than blocks, so a block takes several in turn."""
    layer, count, results = mamba_layer(b, 16, 32), 37, {}
    taps, channels = layer.taps.shape
    width = layer.heads * layer.head_size
    blocks = b.bytes(count, 4 * (width * layer.state_size + (taps - 1) * channels))
    cache = LayerCache(blocks, b.put(torch.randperm(count, generator=b.generator).view(-1, 1)))
    for start in (0, 2):
        batch = b.batch([(row, start, 2) for row in range(count)])
        x, out = b.input(2 * count, channels + width), b.output(2 * count, width)
        gates = b.input(2 * count, layer.heads, torch.float32)
        b.ops.recur(out, x, gates, layer, cache, batch, b.scratch(layer, 2 * count))
        results[f"from {start}"] = out
    return results


def sample(b, vocabulary, spread, changes):
    """Samples a token for each of `changes`, which it applies to random settings."""
    count = len(changes)
    settings = torch.stack([row_settings(b, vocabulary) for _ in changes])
    settings[:, Setting.PROMPT_LENGTH] = 600
    for words, change in zip(settings, changes, strict=True):
        for setting, value in change.items():
            (words.view(torch.float32) if setting <= Setting.REPETITION else words)[setting] = value
        if change.get(Setting.BIAS_COUNT):
            biased = torch.randperm(vocabulary, generator=b.generator)[:1024]
            words[Setting.BIASES :: 2] = biased
            words.view(torch.float32)[Setting.BIASES + 1 :: 2] = 5 * b.normal(1024)
    logits = b.normal(count, vocabulary) * spread
    history = b.put(logits.topk(700).indices.repeat(1, 2))  # the likeliest tokens are penalized
    draws = Draws(
        rows=b.put(range(count)),
        positions=b.put([1300] * count),
        mask_rows=b.put([-1] * count),
        masks=b.put(torch.zeros(1, -(-vocabulary // 32))),
        results=b.put(torch.zeros(count, Result.WORDS)),
        scratch=b.output(count, vocabulary, torch.float32),
    )
    b.ops.sample(b.put(logits, torch.float32), history, b.put(settings), draws)
    return {
        "tokens": draws.results[:, Result.TOKEN],
        "top tokens": draws.results[:, Result.TOP_TOKENS : Result.TOP_LOGPROBS],
        "top logprobs": draws.results.view(torch.float32)[:, Result.TOP_LOGPROBS :],
    }


def _warm(top_k, top_p, **more):
    plain = {Setting.TEMPERATURE: 1, Setting.MIN_P: 0, Setting.TOP_K: top_k, Setting.TOP_P: top_p}
    return plain | {Setting[name.upper()]: value for name, value in more.items()}


_FILTERS = [_warm(0, 1), _warm(20, 0.95, logprobs=20), _warm(0, 0.9), _warm(9000, 0.5)]
_FILTERS += [_warm(0, 0.01), _warm(0, 0.3, min_p=0.1)]
_PENALTIES = [
    _warm(5, 1, temperature=temperature, repetition=3, frequency=1, bias_count=biases)
    for temperature in (0, 1)
    for biases in (0, 1024)
]
_UNEVEN = [(n * 7 % 50, 1) for n in range(36)] + [(3000, 1), (15, 1), (700, 1)]

CUDA_CASES = {
    "attention-uneven": partial(attention, chunks=_UNEVEN, heads=(4, 1, 64), padding=3),
    "attention-split-drafts": partial(attention, chunks=[(900, 2), (500, 7)], heads=(10, 2, 128)),
    "attention-split-window": partial(
        attention, chunks=[(700, 1), (290, 40)], heads=(1, 1, 256), window=300
    ),
    "attention-wide-group": partial(attention, chunks=[(300, 1), (5, 2)], heads=(20, 1, 64)),
    "attention-prompt-512": partial(attention, chunks=[(200, 1), (150, 66)], heads=(2, 1, 512)),
    "attention-flash-window": partial(
        attention, chunks=[(9, 1), (0, 64), (100, 70)], heads=(4, 2, 64), window=33
    ),
    "attention-fp8-split": partial(
        attention, chunks=[(900, 2), (500, 7)], heads=(10, 2, 128), fp8=True
    ),
    # With the smallest workspace: two runs, one head at a time, and too long for that.
    "attention-flash-runs": partial(
        attention, chunks=[(0, 64), (600, 64), (700, 65)], heads=(2, 2, 256)
    ),
    "attention-flash-heads": partial(attention, chunks=[(1500, 64)], heads=(4, 2, 256)),
    "attention-flash-refused": partial(attention, chunks=[(2100, 64), (0, 65)], heads=(1, 1, 256)),
    "attention-split-sinks": partial(
        attention, chunks=[(900, 1), (500, 3)], heads=(8, 1, 64), sinks=True
    ),
    "attention-split-sinks-256": partial(
        attention, chunks=[(400, 2)], heads=(3, 1, 256), sinks=True
    ),
    "attention-flash-heads-sinks": partial(
        attention, chunks=[(1500, 64)], heads=(4, 2, 256), sinks=True
    ),
    **{
        f"attention-96{'-fp8' * fp8}": partial(
            attention, chunks=[(600, 1), (290, 5), (30, 64)], heads=(3, 3, 96), fp8=fp8
        )
        for fp8 in (False, True)
    },
    "attention-96-rotated": partial(rotated_attention, shape="drafts", head_size=96, window=True),
    **{f"every_code-{form}": partial(every_code, form=form) for form in ("int8", "int4", "fp8")},
    **{f"every_code-{form}": partial(every_fp4_scale, form=form) for form in FP4_FORMS},
    **{
        f"linear-{path}-{form}": partial(linear, form=form, **shape)
        for form in FORMS[1::2] + FORMS[4:] + FP4_FORMS
        for path, shape in {
            "thin": {"tokens": 7, "outputs": 80, "inputs": 2688, "gated": True},
            "split": {"tokens": 11, "outputs": 160, "inputs": 1664},
            "wide-split": {"tokens": 67, "outputs": 64, "inputs": 1024, "gated": True},
            "widened": {"tokens": 257, "outputs": 64, "inputs": 96, "gated": True},
        }.items()
    },
    "linear-thin-ragged": partial(
        linear, form="int4", tokens=8, outputs=37, inputs=2080, dtype=torch.float32
    ),
    "linear-widened-in-slices": partial(
        linear, form="int8", tokens=257, outputs=1101, inputs=1024, dtype=torch.float32
    ),
    # gpt-oss's width, which leaves a warp of the matvec half a turn.
    "linear-thin-2880": partial(linear, form="mxfp4", tokens=4, outputs=64, inputs=2880),
    "mix_experts-crowded": crowded_experts,
    "mix_experts-22-chosen": partial(
        wide_experts, form="nvfp4", tokens=2, count=40, chosen=22, activation="relu2"
    ),
    "mamba-prompt": mamba_prompt,
    "mamba-crowd": mamba_crowd,
    **{
        f"mamba-{head}-{state}": partial(mamba, shape="drafts", sizes=(head, state))
        for head, state in ((48, 96), (128, 256))
    },
    **{
        f"delta_net-{key}-{value}": partial(delta_net, shape="drafts", sizes=(key, value))
        for key, value in ((32, 32), (96, 160), (256, 64))
    },
    "sample-peaked": partial(sample, vocabulary=262_144, spread=4, changes=_FILTERS),
    "sample-flat": partial(sample, vocabulary=50_257, spread=0.1, changes=_FILTERS),
    "sample-level": partial(sample, vocabulary=7001, spread=0, changes=_FILTERS),
    "sample-penalties": partial(sample, vocabulary=3001, spread=3, changes=_PENALTIES),
}
# The cases are listed by candidate. Each name begins with a launch that the case must make.
CANDIDATE_CASES = {
    "streamed_matvec": {
        **{
            f"matvec-{form}": partial(
                linear, form=form, tokens=7, outputs=80, inputs=2688, gated=True
            )
            for form in FORMS + FP4_FORMS
        },
        "matvec-ragged": partial(
            linear, form="half", tokens=1, outputs=37, inputs=2080, dtype=torch.float32
        ),
        "matvec-experts-unsorted": partial(wide_experts, form="half", tokens=1, count=16, chosen=2),
        "matvec-experts-sorted": partial(wide_experts, form="int4", tokens=9, count=5, chosen=2),
        "matvec-experts-unsorted-clamped": partial(
            wide_experts, form="mxfp4", tokens=1, count=16, chosen=2, activation="clamped_swiglu"
        ),
    },
    "chunked_attention": {
        **{
            f"attend_chunks-{size}": partial(
                attention, chunks=[(70, 1), (3, 15), (0, 16), (41, 70)], heads=(6, 2, size)
            )
            for size in (64, 96, 128, 256, 512)
        },
        **{
            f"attend_chunks-split-{size}": partial(
                attention, chunks=[(900, 2), (1100, 23)], heads=(7, 1, size), padding=3
            )
            for size in (128, 512)
        },
        **{
            f"attend_chunks-fp8-{size}": partial(
                attention, chunks=[(70, 1), (601, 23)], heads=(4, 2, size), window=590, fp8=True
            )
            for size in (64, 96, 128, 256, 512)
        },
        **{
            f"attend_chunks-sinks-{window}": partial(
                attention, chunks=[(0, 20), (900, 23)], heads=(8, 1, 64), window=window, sinks=True
            )
            for window in (0, 128)
        },
        "attend_chunks-empty-split": partial(attention, chunks=[(0, 800)], heads=(1, 1, 64)),
        "attend_chunks-window": partial(
            attention, chunks=[(0, 90), (300, 150)], heads=(2, 1, 128), window=37
        ),
        "attend_chunks-split-window": partial(
            attention, chunks=[(1000, 40)], heads=(2, 1, 64), window=700
        ),
        "attend_chunks-sharp": partial(
            attention, chunks=[(600, 30)], heads=(2, 1, 64), sharpness=9
        ),
        "attend_chunks-many": partial(
            attention,
            chunks=[(n, 1) for n in range(35)] + [(5, 17)] * 3,
            heads=(2, 1, 64),
            padding=9,
        ),
    },
    "chunked_delta_net": {
        "delta_net_walk": partial(delta_prompts, counts=(1, 15, 16, 33, 130)),
        "delta_net_walk-whole": partial(delta_prompts, counts=(32, 64), value_size=128),
        "delta_net_walk-forgetful": partial(delta_prompts, counts=(70,), gate_scale=60),
        "delta_net_walk-same-token": partial(delta_prompts, counts=(70,), same_token=True),
    },
}
# This case's blocks lie over 2**31 values and 2**32 bytes from the pool's start.
far_blocks = partial(
    attention, chunks=[(40, 1), (20, 64)], heads=(2, 2, 64), first_block=2**32 // 8192 + 1
)
