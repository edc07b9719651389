"""Compares the least work of a step with counts that are made another way."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from appliance.bench.limits import Limits
from appliance.bench.roofline import Roofline, Work
from appliance.spec import load_spec
from tests.spec.published import write_config
from tests.support.checkpoints import load_model


def test_the_operations_of_a_step_are_those_that_torch_counts(tiny_model):
    model = load_model(tiny_model)
    model.set_attn_implementation("eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 40, dtype=torch.long), logits_to_keep=1)
    # Eager attention also multiplies the pairs that the causal mask hides, and so does as much as
    # 40 tokens that each see 40 keys. Tokens 20 to 59 see 40.5 on average.
    work = Roofline(load_spec(tiny_model)).step(streams=3, context=20, tokens=40)
    assert work.operations == pytest.approx(counter.get_total_flops(), rel=0.005)


def test_a_dense_step_reads_every_weight_but_the_embeddings(tmp_path):
    roofline = Roofline(load_spec(write_config(tmp_path, "Llama-3.1-8B")))
    parameters, embeddings, kv_bytes = 8_030_261_248, 128_256 * 4096, 128 * 1024
    expected = 2 * (parameters - embeddings) + 4 * 1600 * kv_bytes
    assert roofline.step(4, 1600).read_bytes == pytest.approx(expected, rel=0.001)


def test_one_token_reads_its_own_experts_and_a_long_prompt_reads_all(tmp_path):
    roofline = Roofline(load_spec(write_config(tmp_path, "Qwen3-30B-A3B")))
    embeddings = 151_936 * 2048
    for tokens, published in ((1, 3.3e9), (4096, 30.5e9)):
        expected = 2 * (published - embeddings)
        assert roofline.step(1, 0, tokens).read_bytes == pytest.approx(expected, rel=0.02)


def test_a_window_bounds_the_work_of_attention(tmp_path):
    roofline = Roofline(load_spec(write_config(tmp_path, "Mistral-7B-v0.1", sliding_window=4096)))
    assert roofline.step(1, 8192, 16) == roofline.step(1, 16_384, 16) != roofline.step(1, 1024, 16)


def test_fp8_weights_count_at_the_narrow_rate_on_a_gpu_but_not_on_a_cpu(tmp_path):
    spec = load_spec(write_config(tmp_path, "Llama-3.1-8B"))
    gpu, cpu = (Roofline(spec, "fp8", dtype).step(1, 0, 512) for dtype in (None, "bfloat16"))
    assert gpu.narrow_operations > 10 * gpu.operations
    assert cpu.operations > 10 * cpu.narrow_operations


def test_the_busiest_resource_sets_the_limit():
    limits = Limits(memory_bandwidth=10, host_bandwidth=1, matmul_rate=100, narrow_matmul_rate=200)
    work = Work(read_bytes=20, operations=200, narrow_operations=200, loaded_bytes=1)
    assert (work.least_seconds(limits), work.busiest_resource(limits)) == (3, "matmul")
