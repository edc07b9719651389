"""Compares any implementation of `Ops` with the reference, on seeded random ragged shapes.

    @pytest.mark.parametrize("seed", range(3))
    @pytest.mark.parametrize("name", CASES)
    def test_equals_the_reference(name, seed):
        check(MyOps(), name, seed)

A case takes a Bench and returns its results by name. Integers must be equal, and floats close.
"""

from dataclasses import replace
from functools import partial

import torch

from appliance.ops.interface import Attention, DeltaNet, Experts, Mamba
from appliance.ops.reference import ReferenceOps
from appliance.ops.sampling import Draws, Result, Setting
from appliance.spec.kv_cache import BLOCK_TOKENS
from tests.ops.bench import Bench

FORMS = ("half", "int8", "int4", "int4_zeros", "fp8")
FP4_FORMS = ("nvfp4", "mxfp4")
# These bound each error, relative to the result's root mean square plus the value's own size.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Each shape of batch has choices for its sequences' counts and starts, and its padding.
SHAPES = {
    "prefill": ((1, 2, 15, 16, 17, 37, 70), (0, 0, 1, 16, 45, 130), 0),
    "decode": ((1,), (0, 1, 15, 16, 17, 63, 64, 150, 300), 2),
    "drafts": ((1, 2, 3, 5), (0, 14, 31, 100), 3),
}


def check(ops, name, seed, *, half=None, tolerance=None):
    """`name` is a key of CASES or CPU_CASES, or a case. `half` is the type of 16-bit weights."""
    case = (CASES | CPU_CASES | IMAGE_CASES)[name] if isinstance(name, str) else name
    if half is None:
        half = (
            (torch.bfloat16, torch.float16)[seed % 2] if ops.dtype == torch.float32 else ops.dtype
        )
    bench = Bench(ops, seed, half)
    got, expected = case(bench), case(Bench(ReferenceOps("cpu", ops.dtype), seed, half))
    assert bench.margins_are_intact(), "it wrote outside its tensors"
    for key, wanted in expected.items():
        actual = got[key].cpu()
        if not wanted.is_floating_point():
            assert actual.tolist() == wanted.tolist(), key
            continue
        allowed = tolerance or TOLERANCES[ops.dtype]
        if key == "attended" and ops.dtype == torch.float32:  # it has passed through 16-bit KV
            allowed = tolerance or TOLERANCES[torch.float16]
        if key == "attended in fp8":  # a difference in the last bit may tip a code
            allowed = max(allowed, 1.5e-2)
        size = float(wanted.float().nan_to_num(0, 0, 0).square().mean().sqrt())
        torch.testing.assert_close(
            actual.float(),
            wanted.float(),
            rtol=allowed,
            atol=allowed * size,
            msg=lambda text, key=key: f"{key}: {text}",
        )


def embed(b, form, shifted=False):
    vocabulary, width = b.pick(33, 100, 272), b.pick(32, 96, 256, 576)
    table = b.ops.pack(*b.matrices(1, vocabulary, width, form))
    batch = b.batch(b.chunks((1, 3, 20), (0, 7)), padding=b.pick(0, 2))
    # A drafter reads the history a place later, and may meet tokens that its table lacks.
    tokens = torch.randint(vocabulary + vocabulary // 4 * shifted, (8, 31), generator=b.generator)
    history = b.put(tokens)[:, int(shifted) :]
    out = b.output(len(batch.positions), width, torch.float32)
    b.ops.embed(out, table, history, batch, b.pick(1.0, 11.3))
    return {"out": out}


def add_norm(b):
    tokens, width = b.pick(1, 3, 37), b.pick(32, 96, 576, 2080, 5376)
    residual, results = b.input(tokens, width, torch.float32, scale=3), {}
    for variant in ("alone", "plain", "in place", "normed", "no norm"):
        delta = None if variant == "alone" else b.input(tokens, width)
        out = delta if variant in ("in place", "no norm") else b.output(tokens, width)
        extras = (b.norm(width), 0.7) if variant in ("normed", "no norm") else ()
        norm = None if variant == "no norm" else b.norm(width)
        b.ops.add_norm(out, residual, delta, norm, *extras)
        results |= {variant: out, f"residual after {variant}": residual.clone()}
    return results


def linear(b, form, floats=False):
    tokens, inputs = b.pick(1, 2, 3, 5, 8, 17, 40, 70), b.pick(32, 96, 128, 384, 576)
    outputs = b.pick(1, 4, 9, 129, 272, 1001) if floats else b.pick(32, 64, 160, 320)
    bias = b.normal(outputs) if b.pick(False, not floats) else None
    weight = b.ops.pack(*b.matrices(1, outputs, inputs, form), bias)
    out = b.output(tokens, outputs, torch.float32 if floats else None)
    b.ops.linear(out, b.input(tokens, inputs), weight)
    return {"out": out}


def gated_linear(b, form):
    tokens, inputs, width = b.pick(1, 2, 7, 19, 50), b.pick(32, 128, 288), b.pick(32, 96, 192)
    bias = b.normal(2 * width) if b.pick(False, True) else None
    weight = b.ops.pack(*b.matrices(1, 2 * width, inputs, form), bias, gated=True)
    out, scratch = b.output(tokens, width), b.output(tokens, 2 * width)
    b.ops.gated_linear(out, b.input(tokens, inputs), weight, b.pick("silu", "gelu_tanh"), scratch)
    return {"out": out}


def with_image_tokens(b, batch, chunks, rope_rows):
    """Gives each token any row of RoPE's table, and makes runs of tokens that see each other."""
    ends = [0] * len(batch.positions)
    token = 0
    for _, start, count in sorted(chunks, key=lambda chunk: chunk[2]):
        position = start
        while position < start + count:
            run = min(b.pick(1, 1, 3, 20, 50), start + count - position)
            ends[token : token + run] = [position + run] * run
            token, position = token + run, position + run
    rows = [b.random.randrange(rope_rows) for _ in ends]
    return replace(batch, rope_rows=b.put(rows), visible_ends=b.put(ends))


def attention(
    b, shape, head_size, window=False, borrowed=False, fp8=False, sinks=False, images=None
):
    """Caches each sequence's past, and then computes one batch.

    With `images`, the batch has image tokens, and the layer is "causal" or "bidirectional".
    """
    counts, starts, padding = SHAPES[shape]
    chunks = b.chunks(counts, starts, most=4 if head_size <= 128 else 2)
    kv_heads, group = b.pick(1, 2, 3) if head_size <= 128 else 1, b.pick(1, 2, 3, 4, 7, 8)
    rotary = b.pick(0, head_size, head_size, max(16, head_size // 64 * 16))
    angles = b.normal(max(starts) + max(counts), rotary // 2) * 3
    normed = b.pick(0, 2, 3)
    layer = Attention(
        kv_heads * group,
        kv_heads,
        head_size,
        b.pick(1.0, 1.5) * head_size**-0.5,
        b.pick(1, 5, 16, 33, 64) if window else 0,
        b.put(torch.cat([angles.cos(), angles.sin()], 1), torch.float32) if rotary else None,
        *(b.norm(head_size) for _ in range(normed)),
        fp8_scales=b.pick((0, 0), (0.02, 0.005)) if fp8 else None,
    )
    if sinks:
        layer = replace(
            layer,
            sinks=b.put(1 + 2 * b.normal(layer.heads), torch.float32),
            query_scales=b.put(1 + 0.2 * b.normal(len(angles)), torch.float32),
        )
    cache, width = b.kv_cache(layer, chunks), layer.heads * head_size
    qkv_width = width + 2 * kv_heads * head_size
    if past := [(row, 0, start) for row, start, _ in chunks if start]:
        earlier = b.batch(past)
        b.ops.rope_store(b.input(len(earlier.positions), qkv_width), layer, cache, earlier)
    for row, start, _ in chunks if window else ():
        cache.table[row, : max(0, start - layer.window + 1) // BLOCK_TOKENS] = 0

    batch = b.batch(chunks, padding)
    if images:
        layer = replace(layer, bidirectional=images == "bidirectional")
        batch = with_image_tokens(b, batch, chunks, len(angles))
    tokens = len(batch.positions)
    qkv, out = b.input(tokens, qkv_width), b.output(tokens, width)
    b.ops.rope_store(qkv, layer, cache, batch)
    if borrowed:
        layer, qkv = replace(layer, stores=False, k_norm=None, v_norm=None), b.input(tokens, width)
        b.ops.rope_store(qkv, layer, cache, batch)
    b.ops.attend(out, qkv, layer, cache, batch)
    return {
        "queries": qkv[: tokens - padding, :width],
        "attended in fp8" if fp8 else "attended": out,
    }


def delta_layer(b, key_size, value_size):
    key_heads = b.pick(1, 2)
    value_heads = key_heads * b.pick(1, 2, 3)
    channels = 2 * key_heads * key_size + value_heads * value_size
    return DeltaNet(
        key_heads,
        value_heads,
        key_size,
        value_size,
        taps=b.put(b.normal(b.pick(4, 4, 2, 3), channels) / 2, torch.float32),
        decay=b.put(-(b.normal(value_heads) - 1).exp(), torch.float32),
        decay_bias=b.put(b.normal(value_heads), torch.float32),
        norm=b.norm(value_size),
    )


def mamba_layer(b, head_size, state_size):
    groups = b.pick(1, 2)
    heads = groups * b.pick(2, 4, 6)
    channels = heads * head_size + 2 * groups * state_size
    return Mamba(
        heads,
        groups,
        head_size,
        state_size,
        taps=b.put(b.normal(b.pick(4, 4, 2, 3), channels) / 2, torch.float32),
        taps_bias=b.put(b.normal(channels) / 2, torch.float32),
        decay=b.put(-(b.normal(heads) - 1).exp(), torch.float32),
        step_bias=b.put(b.normal(heads) - 1, torch.float32),
        skip=b.put(b.normal(heads), torch.float32),
        norm=b.norm(heads * head_size),
    )


def recurrent_widths(layer):
    """Returns the widths of the input, the gates and the output."""
    if isinstance(layer, Mamba):
        gates, width = layer.heads, layer.heads * layer.head_size
    else:
        gates, width = 2 * layer.value_heads, layer.value_heads * layer.value_size
    return layer.taps.shape[1] + width, gates, width


def delta_cache(b, layer, rows):
    """Returns a cache for a delta net or a Mamba layer."""
    taps, channels = layer.taps.shape
    depth = layer.state_size if isinstance(layer, Mamba) else layer.key_size
    cells = recurrent_widths(layer)[2] * depth
    return b.cache(4 * (cells + (taps - 1) * channels), dict.fromkeys(rows, 1))


def recurrence(b, layer, chunks, padding, kept=None):
    """Runs each sequence's past, then one batch, and then a token that reveals the state.

    `kept` has, by row, how many tokens each drafted sequence of the batch keeps.
    """
    cache, results = delta_cache(b, layer, [row for row, _, _ in chunks]), {}
    inputs, gate_count, width = recurrent_widths(layer)
    ends = [(row, start + (kept or {}).get(row, count), 1) for row, start, count in chunks]
    steps = {
        "past": ([(row, 0, start) for row, start, _ in chunks if start], 0),
        "batch": (chunks, padding, kept),
        "next": (ends, 0),
    }
    for name, step in steps.items():
        if step[0]:
            batch = b.batch(*step)
            tokens = len(batch.positions)
            x, out = b.input(tokens, inputs), b.output(tokens, width)
            gates = b.input(tokens, gate_count, torch.float32, scale=b.pick(1, 1, 15))
            b.ops.recur(out, x, gates, layer, cache, batch, b.scratch(layer, tokens))
            if batch.drafted is not None:
                by_row = b.put([kept.get(row, 1 << 20) for row in range(8)])
                b.ops.keep(x, gates, layer, cache, batch, by_row, b.scratch(layer, tokens))
            results |= {name: out, f"input of {name}": x}
    return results


def recurrent_chunks(b, shape):
    return b.chunks([count for count in SHAPES[shape][0] if count < 40], (0, 1, 2, 9), most=3)


def delta_net(b, shape, sizes=None):
    chunks = recurrent_chunks(b, shape)
    layer = delta_layer(b, *(sizes or (b.pick(32, 64, 96, 256), b.pick(32, 64, 160))))
    return recurrence(b, layer, chunks, SHAPES[shape][2])


def mamba(b, shape, sizes=None):
    layer = mamba_layer(b, *(sizes or (b.pick(16, 48, 128), b.pick(32, 96, 256))))
    return recurrence(b, layer, recurrent_chunks(b, shape), SHAPES[shape][2])


def keep(b, make_layer, sizes):
    """Three sequences keep none, some and all of their drafts, and a fourth has no drafts."""
    counts = [b.pick(1, 2, 4), b.pick(3, 5, 16), b.pick(2, 6), b.pick(1, 7, 20)]
    starts = [b.pick(1, 2, 9) for _ in range(3)] + [b.pick(0, 3)]
    rows = b.random.sample(range(8), 4)
    kept = dict(zip(rows, (1, b.random.randrange(2, counts[1]), counts[2]), strict=False))
    chunks = list(zip(rows, starts, counts, strict=True))
    return recurrence(b, make_layer(b, *sizes), chunks, b.pick(0, 3), kept)


def experts_layer(b, form, count, hidden):
    width = b.pick(32, 64, 96)
    return Experts(
        b.ops.pack_stack(b.matrices(count, 2 * width, hidden, form), gated=True),
        b.ops.pack_stack(b.matrices(count, hidden, width, form)),
        count,
        chosen=min(count, b.pick(1, 2, 3, 8, 10)),
        activation=b.pick("silu", "gelu_tanh"),
        normalize=b.pick(True, False),
        scales=b.pick(None, b.put(1 + 0.3 * b.normal(count), torch.float32)),
    )


def general_experts_layer(b, form, count, hidden, activation):
    """Returns gpt-oss's experts with biases that reach its clamps, or a sigmoid router's."""
    width, gated = b.pick(32, 96, 160), activation != "relu2"

    def stack(outputs, inputs, **options):
        biases = [5 * b.normal(outputs) for _ in range(count)] if is_clamped else None
        return b.ops.pack_stack(b.matrices(count, outputs, inputs, form), biases, **options)

    is_clamped = activation == "clamped_swiglu"
    return Experts(
        stack(width << gated, hidden, gated=gated),
        stack(hidden, width),
        count,
        chosen=min(count, b.pick(1, 4, 6)),
        activation=activation,
        normalize=b.pick(True, True, False),
        scales=b.pick(None, b.put([2.5] * count, torch.float32)),
        choice_bias=None if is_clamped else b.put(b.normal(count).round() / 7, torch.float32),
    )


def mix_experts(b, shape, form="half", count=None, activation=None, chosen=None):
    counts, _, padding = SHAPES[shape]
    batch = b.batch(b.chunks([count for count in counts if count < 40], (0,)), padding)
    tokens, hidden = len(batch.positions), 32 if count else b.pick(32, 128, 160)
    make_layer = (
        partial(general_experts_layer, activation=activation) if activation else experts_layer
    )
    layer = make_layer(b, form, count or b.pick(2, 5, 12, 33), hidden)
    layer = replace(layer, chosen=chosen or layer.chosen)
    shared = b.pick(None, b.input(tokens, hidden))
    gates_shared = shared is not None and not activation
    scores = b.input(tokens, layer.count + gates_shared, torch.float32)
    scores[::2] = scores[::2].round()  # ties
    scores[:, 1] += b.pick(0, 5)  # an expert that every token wants
    if layer.chosen < layer.count:
        scores[0, 0] = torch.nan
    x = b.input(tokens, hidden)
    out = b.pick(x, b.output(tokens, hidden))
    b.ops.mix_experts(out, x, scores, layer, shared, batch, b.scratch(layer, tokens))
    return {"out": out}


def gate(b):
    tokens, width, results = b.pick(1, 5, 33), b.pick(32, 256, 1056), {}
    for activation in ("sigmoid", "silu", "gelu_tanh", "relu"):
        x, gates = b.input(tokens, width), b.input(tokens, width, scale=b.pick(1, 4, 60))
        floats = b.input(tokens, width, torch.float32)
        b.ops.gate(x, x, gates, activation)
        b.ops.gate(gates, floats, gates, activation)
        results |= {activation: x, f"{activation} of float32": gates}
    return results


def soft_cap(b):
    logits = b.input(b.pick(1, 3), b.pick(7, 272, 5003), torch.float32, scale=b.pick(1, 30, 3000))
    b.ops.soft_cap(logits, 30.0)
    return {"logits": logits}


def clear(b):
    tokens, width = b.pick(1, 9), b.pick(32, 1056)
    x = b.output(1, tokens * width, torch.float32).view(tokens, width)
    b.ops.clear(x)
    return {"x": x}


def take(b):
    tokens, width, count = b.pick(1, 9, 40), b.pick(32, 576), b.pick(1, 3, 50)
    out, index = b.output(count, width), torch.randint(tokens, (count,), generator=b.generator)
    b.ops.take(out, b.input(tokens, width), b.put(index))
    return {"out": out}


def take_columns(b):
    tokens, width = b.pick(1, 9, 40), b.pick(32, 576)
    out, index = b.output(tokens, width), torch.randperm(width, generator=b.generator)
    b.ops.take_columns(out, b.input(tokens, width), b.put(index))
    return {"out": out}


def rescore(b):
    rows, width, vocabulary = b.pick(1, 2, 9), b.pick(32, 576, 2080), b.pick(32, 101, 9001)
    head = b.ops.pack(*b.matrices(1, vocabulary, width, b.pick("half", "int8")))
    logits = b.output(rows, vocabulary, torch.float32)
    logits.copy_(b.normal(rows, vocabulary).round())  # so that many are equal
    b.ops.rescore(logits, b.input(rows, width), head, 32)
    return {"logits": logits}


def spread_columns(b):
    """Spreads a draft head's logits over a larger vocabulary."""
    tokens, width, wider = b.pick(1, 5), b.pick(7, 100), b.pick(101, 272, 5003)
    index = torch.randint(-width, width, (wider,), generator=b.generator)
    out = b.output(tokens, wider, torch.float32)
    b.ops.take_columns(out, b.input(tokens, width, torch.float32), b.put(index))
    return {"out": out}


def put_rows(b):
    rows, width = b.pick(3, 9, 40), b.pick(32, 576)
    index = torch.randperm(rows + 2, generator=b.generator)[:rows] - 2
    target = b.input(rows, width)
    b.ops.put_rows(target, b.put(index), b.input(rows, width))
    return {"target": target}


def add_at(b):
    size = b.pick(1, 50, 3000)
    words, index = b.put(range(size)), torch.randint(-2, 9, (size,), generator=b.generator)
    b.ops.add_at(words, b.put(torch.randint(-99, 99, (9,), generator=b.generator)), b.put(index))
    return {"words": words}


def accept(b):
    rows, tokens, drafts = [], [], []
    for row in b.random.sample(range(300), b.pick(1, 7, 200)):
        drawn = [b.pick(-1, *range(9)) for _ in range(b.pick(1, 2, 4, 16))]
        rows += [row] * len(drawn)
        tokens += drawn
        drafts += [b.pick(5, *[token] * 5) for token in drawn[:-1]] + [-1]
    results = torch.full((len(rows), Result.WORDS), 7)
    results[:, Result.TOKEN] = torch.tensor(tokens)
    unused, kept = b.put([0] * len(rows)), b.put([-5] * 300)
    scratch = b.output(len(rows), 16, torch.float32)
    draws = Draws(b.put(rows), unused, unused, b.put([[0]]), b.put(results), scratch)
    b.ops.accept(kept, draws, b.put(drafts))
    return {"kept": kept}


def add_norm_into_columns(b):
    """Writes two norms side by side, as a draft head does."""
    tokens, width = b.pick(1, 5), b.pick(32, 576)
    out = b.output(tokens, 2 * width)
    for half in out.chunk(2, dim=1):
        b.ops.add_norm(half, b.input(tokens, width, torch.float32), None, b.norm(width))
    return {"out": out}


def put(b):
    size = b.pick(1, 50, 3000)
    index = torch.randperm(size, generator=b.generator)[: b.random.randint(1, size)]
    target = b.put(torch.arange(size))
    b.ops.put(target, b.put(index), b.put(-1 - index))
    return {"target": target}


def row_settings(b, vocabulary):
    words = torch.zeros(Setting.WORDS, dtype=torch.int32)
    floats = words.view(torch.float32)
    floats[Setting.TEMPERATURE] = b.pick(0, 0.3, 1, 1, 2.5)
    floats[Setting.TOP_P] = b.pick(1, 1, 0.9, 0.4, 0)
    floats[Setting.MIN_P] = b.pick(0, 0, 0.05, 1)
    floats[Setting.PRESENCE] = b.pick(0, 0, 1.5, -2)
    floats[Setting.FREQUENCY] = b.pick(0, 0, 0.75, -1)
    floats[Setting.REPETITION] = b.pick(1, 1, 2, 0.5)
    words[Setting.TOP_K] = b.pick(0, 0, 1, 5, 40, 10**6)
    words[Setting.KEY_LOW] = b.pick(-1, b.random.randrange(-(2**31), 2**31))
    words[Setting.KEY_HIGH] = b.random.randrange(-(2**31), 2**31)
    words[Setting.PROMPT_LENGTH] = b.pick(1, 5, 20)
    words[Setting.LOGPROBS] = b.pick(-1, 0, 1, 5, 20)
    biased = b.random.sample(range(vocabulary), b.pick(0, 0, 1, 30))
    words[Setting.BIAS_COUNT] = len(biased)
    for index, token in enumerate(biased):
        words[Setting.BIASES + 2 * index] = token
        floats[Setting.BIASES + 2 * index + 1] = b.pick(-100, -1, 0.5, 4)
    return words


def sample(b):
    vocabulary = b.pick(33, 272, 1001, 5003)
    places = [
        (row, start + i)
        for row, start, count in b.chunks((1, 1, 3), (2, 18, 40), 8)
        for i in range(count)
    ]
    settings = torch.stack([row_settings(b, vocabulary) for _ in range(8)])
    history = torch.randint(b.pick(8, vocabulary), (8, 45), generator=b.generator)
    logits = b.normal(len(places), vocabulary) * b.pick(0.5, 3)
    logits[::2] = (logits[::2] * 4).round() / 4  # ties
    masks = torch.randint(-(2**31), 2**31, (4, -(-vocabulary // 32)), generator=b.generator)
    masks[2:] = 0
    masks[2, (vocabulary - 1) // 32] = -1  # few tokens, and bits past the last one
    mask_rows = [b.pick(-1, -1, -1, 0, 1, 2) for _ in places]
    for index, (row, _) in enumerate(places):
        if settings[row, Setting.LOGPROBS] < 0:  # else the logprobs would have no definition
            logits[index, :: b.pick(1, 2, 3, 1000)] = b.pick(torch.nan, -torch.inf)
            mask_rows[index] = b.pick(3, *[mask_rows[index]] * 5)
    draws = Draws(
        rows=b.put([row for row, _ in places]),
        positions=b.put([position for _, position in places]),
        mask_rows=b.put(mask_rows),
        masks=b.put(masks),
        results=b.put(torch.full((len(places), Result.WORDS), 7)),
        scratch=b.put(torch.full(logits.shape, torch.nan), torch.float32),
    )
    history = b.put(history)
    b.ops.sample(b.put(logits, torch.float32), history, b.put(settings), draws)
    floats = draws.results.view(torch.float32)
    return {
        "tokens": draws.results[:, Result.TOKEN],
        "history": history,
        "top tokens": draws.results[:, Result.TOP_TOKENS : Result.TOP_LOGPROBS],
        "logprobs": floats[:, Result.LOGPROB],
        "top logprobs": floats[:, Result.TOP_LOGPROBS :],
    }


# The dense families need these operators.
DENSE_CASES = {
    **{case.__name__: case for case in (add_norm, take, put, sample)},
    **{f"embed-{form}": partial(embed, form=form) for form in ("half", "int8")},
    **{f"linear-{form}": partial(linear, form=form) for form in FORMS},
    **{f"logits-{form}": partial(linear, form=form, floats=True) for form in FORMS},
    **{f"gated_linear-{form}": partial(gated_linear, form=form) for form in FORMS},
    **{
        f"attention-{shape}-{size}{'-window' * window}": partial(
            attention, shape=shape, head_size=size, window=window
        )
        for shape in SHAPES
        for size in (64, 128, 256, 512)
        for window in (False, True)
    },
    **{
        f"attention-{shape}-{size}-fp8": partial(
            attention,
            shape=shape,
            head_size=size,
            window=size == 128,
            borrowed=size == 256,
            fp8=True,
        )
        for shape in SHAPES
        for size in (64, 128, 256)
    },
    **{
        f"attention-{shape}-borrowed": partial(attention, shape=shape, head_size=64, borrowed=True)
        for shape in SHAPES
    },
}
# The other families and checkpoint formats add these.
FAMILY_CASES = {
    **{case.__name__: case for case in (gate, soft_cap, clear, take_columns)},
    **{f"delta_net-{shape}": partial(delta_net, shape=shape, sizes=(128, 128)) for shape in SHAPES},
    **{
        f"mix_experts-{shape}-{form}": partial(mix_experts, shape=shape, form=form)
        for shape in ("prefill", "decode")
        for form in FORMS
    },
    "mix_experts-512": partial(mix_experts, shape="drafts", count=512),
    "mix_experts-22-chosen": partial(
        mix_experts, shape="decode", count=40, activation="relu2", chosen=22
    ),
    **{f"mamba-{shape}": partial(mamba, shape=shape, sizes=(64, 128)) for shape in SHAPES},
    "mamba-80": partial(mamba, shape="drafts", sizes=(80, 128)),
    **{
        f"attention-{shape}-sinks{'-window' * window}": partial(
            attention, shape=shape, head_size=64, window=window, sinks=True
        )
        for shape in SHAPES
        for window in (False, True)
    },
    "attention-decode-sinks-fp8": partial(
        attention, shape="decode", head_size=64, fp8=True, sinks=True
    ),
    **{
        f"mix_experts-{shape}-{activation}": partial(
            mix_experts, shape=shape, activation=activation
        )
        for shape in ("prefill", "decode")
        for activation in ("clamped_swiglu", "relu2", "silu")
    },
}
DRAFT_CASES = {
    **{
        case.__name__: case
        for case in (rescore, spread_columns, put_rows, add_at, accept, add_norm_into_columns)
    },
    "embed-shifted": partial(embed, form="half", shifted=True),
    "keep-delta_net": partial(keep, make_layer=delta_layer, sizes=(128, 128)),
    "keep-mamba": partial(keep, make_layer=mamba_layer, sizes=(64, 128)),
}
FP4_CASES = {
    f"{name}-{form}": partial(case, form=form)
    for name, case in {
        "embed": embed,
        "linear": linear,
        "logits": partial(linear, floats=True),
        "gated_linear": gated_linear,
        "mix_experts-prefill": partial(mix_experts, shape="prefill", activation="clamped_swiglu"),
        "mix_experts-decode": partial(mix_experts, shape="decode", activation="relu2"),
    }.items()
    for form in FP4_FORMS
}
CASES = DENSE_CASES | FAMILY_CASES | DRAFT_CASES | FP4_CASES
# Only a CPU has to serve these sizes.
CPU_CASES = {
    **{f"delta_net-{shape}-any": partial(delta_net, shape=shape) for shape in SHAPES},
    **{f"mamba-{shape}-any": partial(mamba, shape=shape) for shape in SHAPES},
    **{
        f"attention-{shape}-{size}": partial(attention, shape=shape, head_size=size)
        for shape in SHAPES
        for size in (32, 96)
    },
}
IMAGE_CASES = {
    "attention, M-RoPE in decode": partial(
        attention, shape="decode", head_size=128, images="causal"
    ),
    "attention, M-RoPE in prefill": partial(
        attention, shape="prefill", head_size=256, images="causal"
    ),
    **{
        f"attention, bidirectional, {size}, window {window}, fp8 {fp8}": partial(
            attention,
            shape="prefill",
            head_size=size,
            window=window,
            fp8=fp8,
            images="bidirectional",
        )
        for size, window, fp8 in ((128, False, False), (256, True, False), (128, True, True))
    },
}
