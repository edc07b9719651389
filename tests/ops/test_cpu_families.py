"""Tests the CPU kernels for experts, recurrent layers, drafts and the small operators."""

import itertools

import pytest
import torch

from appliance.ops.cpu import CpuOps
from appliance.ops.cpu.native import runnable_builds
from tests.ops.bench import Bench
from tests.ops.builds import rounds_activations
from tests.ops.cases import (
    CPU_CASES,
    DRAFT_CASES,
    FAMILY_CASES,
    FORMS,
    check,
    delta_cache,
    delta_layer,
    experts_layer,
    mamba_layer,
    recurrent_widths,
)

NAMES = [*FAMILY_CASES, *DRAFT_CASES, *(name for name in CPU_CASES if name.endswith("any"))]


@pytest.fixture(scope="module", params=runnable_builds())
def build(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_equals_the_reference(build, name):
    ops = CpuOps(2, build)
    for seed in range(4):
        rounds = rounds_activations(build, name, seed)
        check(ops, name, seed, tolerance=0.06 if rounds and "experts" in name else None)


def run_recurrence(ops, make_layer, cuts, companions=(), rejected=0):
    """Runs 50 tokens in row 0, beside other sequences, and returns its outputs and last state.

    Each step after the first ends in `rejected` wrong drafts.
    """
    b = Bench(ops, 0, torch.bfloat16)
    layer = make_layer(b, 128, 64)
    inputs, gate_count, width = recurrent_widths(layer)
    x, gates = b.input(50, inputs), b.input(50, gate_count)
    cache, outputs = delta_cache(b, layer, range(3)), []
    for start, end in itertools.pairwise([0, *cuts, 50]):
        wrong = rejected if start else 0
        chunks = [(0, start, end - start + wrong), *((row, 0, 7 * row) for row in companions)]
        batch = b.batch(chunks, drafted=[0] if wrong else None)
        mine, tokens = (batch.token_rows == 0) & (batch.positions < end), len(batch.positions)
        all_x, all_gates = b.input(tokens, inputs), b.input(tokens, gate_count)
        all_x[mine], all_gates[mine] = x[start:end], gates[start:end]
        out, scratch = b.output(tokens, width), b.scratch(layer, tokens)
        ops.recur(out, all_x, all_gates, layer, cache, batch, scratch)
        if wrong:
            ops.keep(all_x, all_gates, layer, cache, batch, b.put([end - start, 0, 0]), scratch)
        outputs.append(out[mine])
    return torch.cat(outputs), cache.blocks[cache.table[0, 0]]


@pytest.mark.parametrize("make_layer", [delta_layer, mamba_layer])
def test_a_recurrence_does_not_depend_on_chunks_batch_threads_or_drafts(build, make_layer):
    whole, state = run_recurrence(CpuOps(1, build), make_layer, ())
    ways = [(3, (1, 2, 4, 30), (1, 2)), (2, range(1, 50)), (2, (30, 31, 33, 38), (1,), 3)]
    for threads, *way in ways:
        cut, cut_state = run_recurrence(CpuOps(threads, build), make_layer, *way)
        assert torch.equal(cut, whole)
        assert torch.equal(cut_state, state)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_experts_do_not_depend_on_batch_or_threads(build, form):
    def run(threads, step):
        b = Bench(CpuOps(threads, build), 1, torch.bfloat16)
        layer = experts_layer(b, form, count=4, hidden=2048)  # so wide that rows come in blocks
        x, scores, shared = b.input(300, 2048), b.input(300, 5), b.input(300, 2048)
        out = b.output(300, 2048)
        for rows in torch.arange(300).split(step):
            part, batch = slice(rows[0], rows[-1] + 1), b.batch([(0, 0, len(rows))])
            scratch = b.scratch(layer, len(rows))
            b.ops.mix_experts(out[part], x[part], scores[part], layer, shared[part], batch, scratch)
        return out

    whole = run(1, 300)
    assert torch.equal(run(3, 37), whole)
    assert torch.equal(run(2, 1), whole)


def test_experts_survive_scores_that_are_all_nan(build):
    b = Bench(CpuOps(1, build), 0, torch.bfloat16)
    layer, batch = experts_layer(b, "half", count=12, hidden=32), b.batch([(0, 0, 3)])
    out, scores = b.output(3, 32), b.input(3, 12)
    scores[1] = torch.nan
    b.ops.mix_experts(out, b.input(3, 32), scores, layer, None, batch, b.scratch(layer, 3))
    assert out.isfinite().all(1).tolist() == [True, False, True]
    assert b.margins_are_intact()
