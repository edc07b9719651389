"""At start a candidate kernel gets only the work that it does right, and clearly faster."""

import gc
import itertools
import json
import logging
from dataclasses import replace
from functools import partial
from typing import get_args
from unittest import mock

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.model.decoder import Decoder
from appliance.ops.choices import (
    AttentionWork,
    DefaultKernel,
    ExpertsWork,
    Form,
    KernelChoices,
    MatrixWork,
)
from appliance.runner.devices.discovery import open_cuda
from appliance.spec import load_spec
from appliance.wire import Launch
from appliance.worker.boot import boot
from tests.cuda.build import ROOT
from tests.cuda.double import MILLISECONDS
from tests.cuda.serving import Client
from tests.model.driver import Driver
from tests.support.checkpoints import make_model, random_tokens, reference_logprobs, save_model

pytestmark = pytest.mark.slow

DELTA_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 64, "num_hidden_layers": 4}
OTHER_THAN_ROUNDING = ("pipelined_matmul", "chunked_attention")
NVFP4_FROM_24_TOKENS = mock.patch("appliance.ops.choices.NVFP4_FROM_TOKENS", 24)
TRITON_WINS = MILLISECONDS | {"grouped_matmul": 3}
ONE_LAYER = {"num_hidden_layers": 1}
WIDE_EXPERTS = ONE_LAYER | {"moe_intermediate_size": 128}
PACKED = ROOT / "tests/model/loader/packed"
NVFP4_CHECKPOINT = PACKED / "llmcompressor-nvfp4"  # It declares NVFP4 activations.


def launch_of(folder, quantization="none", tokens=96, **engine):
    model = ModelConfig(
        str(folder), max_context=tokens + 32, quantization=quantization, dtype="bfloat16"
    )
    engine = EngineConfig(max_running=2, max_batch_tokens=tokens, threads=1, **engine)
    return Launch(str(folder), model, engine, CacheConfig(device_mib=4, host_mib=0))


def contest(folder, quantization="none", announce=lambda _: None, **engine):
    from appliance.runner.kernel_trials.contest import choose_kernels  # once there is a GPU

    device = open_cuda("cuda", torch.bfloat16)
    launch = launch_of(folder, quantization, **engine)
    return device.choices, choose_kernels(device, load_spec(folder), launch, announce).timings


def held(choices, timings, candidate):
    """Returns the kernels that now do the work on which the candidate was timed."""
    own = [timing for timing in timings if timing.candidate == candidate]
    assert own
    return {choices.kernel(timing.work, timing.tokens) for timing in own}


def endings(caplog):
    return {line.kernel: line for line in caplog.records if line.msg == "kernel_trial_ended"}


def test_a_choice_holds_up_to_its_size_and_only_where_the_kernel_can_work():
    choices, work = KernelChoices(), MatrixWork("int4", 64, 64, gated=False)
    choices.pipelined_forms = {"int4"}
    ladder = {8: "streamed_matvec", 16: "tiled", 64: "pipelined_matmul", 512: "widened"}
    for each in (work, work._replace(inputs=96), work._replace(form="int8")):
        choices.choose(each, ladder)
    sizes = (1, 8, 9, 16, 17, 64, 65, 1025)
    assert [choices.kernel(work, tokens).partition("_")[0] for tokens in sizes] == [
        *("streamed", "streamed", "tiled", "tiled", "pipelined", "pipelined", "tiled", "widened")
    ]
    assert choices.kernel(work._replace(inputs=96), 17) == "tiled"
    assert choices.kernel(work._replace(form="int8"), 17) == "tiled"


def test_no_work_has_more_than_one_candidate_and_none_where_it_rounds():
    for form, tokens in itertools.product(get_args(Form), (1, 8, 9, 64, 129, 257, 513, 4096)):
        for work in (MatrixWork(form, 128, 128, False), ExpertsWork((form, form), 64, 4, 128, 128)):
            default, *candidates = work.kernels(tokens)
            assert default in get_args(DefaultKernel)
            assert len(candidates) <= 1
            assert not {"fp8_matmul", "nvfp4_matmul"} & set(candidates)


@pytest.mark.parametrize(
    ("milliseconds", "winner"), [(9, "pipelined_matmul"), (9.8, "tiled"), (11, "tiled")]
)
def test_a_candidate_takes_over_only_by_a_clear_margin(emulator, tiny_model, milliseconds, winner):
    with emulator(
        milliseconds=MILLISECONDS | {"grouped_matmul": milliseconds, "permute_inputs": 0}
    ):
        choices, timings = contest(tiny_model, "int8", disabled_kernels=("streamed_matvec",))
    assert held(choices, timings, "pipelined_matmul") == {winner}
    assert "streamed_matvec" not in {timing.candidate for timing in timings}


@pytest.mark.parametrize(("milliseconds", "longest"), [(-5, 512), (50, 63)])
def test_graphs_take_only_chunks_that_flash_attention_does_not(
    emulator, tiny_model, milliseconds, longest
):
    with emulator(milliseconds=MILLISECONDS | {"attend_chunks": milliseconds}):
        choices, timings = contest(tiny_model)
    assert any(isinstance(timing.work, AttentionWork) for timing in timings)
    assert choices.longest_replayed_chunk == longest


def spoil_products(spoil, by="pipelined_matmul"):
    """Calls `spoil(product, out, x)` in place of each product by one kernel."""
    from appliance.ops.cuda.products import Products

    linear = Products.linear

    def spoiled(self, out, x, weight, *activation):
        product = partial(linear, self, out, x, weight, *activation)
        is_chosen = self._choices.kernel(weight.work, len(x)) == by
        return spoil(product, out, x) if is_chosen else product()

    return mock.patch.object(Products, "linear", spoiled)


def _off_by_a_tenth(product, out, x):
    product()
    out.mul_(1.1)


def _wrong_only_at_the_models_size(product, out, x):
    product()
    if len(x) == 24:
        out[-1].zero_()


def _writes_nothing_at_the_models_size(product, out, x):
    if len(x) != 24:
        product()


def _refuses(product, out, x):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_off_by_a_tenth, "differs from the reference"),
        (_wrong_only_at_the_models_size, "at 24 tokens it is off"),
        (_writes_nothing_at_the_models_size, "at 24 tokens it is off"),
        (_refuses, "NOT_SUPPORTED"),
    ],
)
def test_a_fast_kernel_that_is_wrong_is_left_out_with_a_warning(
    emulator, tiny_model, caplog, spoil, cause
):
    with emulator(milliseconds=TRITON_WINS), spoil_products(spoil), caplog.at_level(logging.INFO):
        choices, timings = contest(tiny_model, "int8")
    ended = endings(caplog)
    assert ended["pipelined_matmul"].levelname == "WARNING"
    assert cause in ended["pipelined_matmul"].error
    matrices = [timing.work for timing in timings if isinstance(timing.work, MatrixWork)]
    assert {choices.kernel(work, 24) for work in matrices} == {"tiled"}
    assert ended["chunked_attention"].used_for, "the later trials go on"


def test_a_default_kernel_that_is_wrong_at_the_models_size_stops_the_start(emulator, tiny_model):
    """The candidate disagrees with it, and the reference shows that the candidate is right."""
    with (
        emulator(),
        spoil_products(_wrong_only_at_the_models_size, by="tiled"),
        pytest.raises(ConfigError, match=r"the kernel tiled, .* at 24 tokens it is off"),
    ):
        contest(tiny_model, "int8")


@pytest.mark.parametrize("milliseconds", [0, 1000])
def test_no_timing_decides_whether_activations_are_rounded(emulator, tiny_model, milliseconds):
    with emulator(milliseconds=MILLISECONDS | {"_scaled_mm": milliseconds}):
        choices, timings = contest(tiny_model, "fp8", disabled_kernels=OTHER_THAN_ROUNDING)
    own = [timing for timing in timings if timing.candidate == "fp8_matmul" and timing.tokens > 8]
    assert {timing.gain > 1 for timing in own} == {milliseconds == 0}
    assert all(choices.may_round(timing.work) for timing in own)


def test_a_rounding_kernel_that_is_wrong_leaves_the_activations_at_16_bits(emulator, tiny_model):
    with emulator(), spoil_products(_wrong_only_at_the_models_size, by="fp8_matmul"):
        choices, timings = contest(tiny_model, "fp8", disabled_kernels=OTHER_THAN_ROUNDING)
    assert timings
    assert not any(choices.may_round(timing.work) for timing in timings)


def test_disabling_fp8_arithmetic_keeps_nvfp4_activations_at_16_bits_too(emulator):
    disabled = ("streamed_matvec", "fp8_matmul", *OTHER_THAN_ROUNDING)
    with emulator(capability=(12, 0)), NVFP4_FROM_24_TOKENS:
        _, timings = contest(NVFP4_CHECKPOINT, disabled_kernels=disabled)
    assert timings == []


@pytest.mark.parametrize("gpu", [{"capability": (12, 0)}], indirect=True)
def test_an_nvfp4_checkpoint_is_served_with_nvfp4_arithmetic_on_blackwell(gpu):
    launch = launch_of(NVFP4_CHECKPOINT, tokens=24, disabled_kernels=OTHER_THAN_ROUNDING)
    with NVFP4_FROM_24_TOKENS:
        client = Client.of(boot(launch)[0].runner)
        if gpu:
            gpu.ran.clear()
        client.generate([[token % 13 for token in range(24)]], 2)
    assert client.errors(Driver(NVFP4_CHECKPOINT).logprobs).max() < 0.4
    assert not gpu or gpu.ran["round_to_nvfp4"] == gpu.ran["_scaled_mm"] > 0


@pytest.mark.parametrize("gpu", [{"capability": (8, 9)}, {"capability": (9, 0)}], indirect=True)
def test_a_block_fp8_checkpoint_is_served_with_fp8_arithmetic(gpu, tmp_path):
    model = make_model("llama", hidden_size=256, intermediate_size=256, **ONE_LAYER)
    save_model(tmp_path, model)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            # Neighbouring blocks get unlike scales, so that a wrong block's scale shows.
            blocks = [-(-size // 128) for size in weight.shape]
            scales = (
                weight.detach().abs().max()
                / 448
                * (1 + 7 * torch.rand(blocks, generator=generator))
            )
            wide = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight.detach() / wide).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            weight.data = tensors[name].float() * wide
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    launch = launch_of(tmp_path, tokens=24, disabled_kernels=OTHER_THAN_ROUNDING)
    client = Client.of(boot(launch)[0].runner)
    if gpu:
        gpu.ran.clear()
    client.generate([random_tokens(24)], 2)
    assert client.errors(partial(reference_logprobs, model)).max() < 0.4
    assert not gpu or gpu.ran["grouped_matmul"]


def test_only_the_output_head_is_cut_for_its_trial(emulator, tiny_model):
    with emulator(), mock.patch("appliance.runner.kernel_trials.workloads.MOST_HEAD_OUTPUTS", 32):
        from appliance.ops.cuda import CudaOps

        with mock.patch.object(CudaOps, "pack", autospec=True, side_effect=CudaOps.pack) as pack:
            contest(tiny_model)
    heights, spec = {len(call.args[1]) for call in pack.call_args_list}, load_spec(tiny_model)
    assert spec.blocks[1].body.gate_up.outputs in heights
    assert spec.vocab_size not in heights


def test_a_fault_ends_the_engine_inside_the_trial(emulator, tiny_model):
    """The front knows the last phase, and so which kernel to leave out."""

    def fault(product, out, x):
        gpu.cuda.synchronize = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
        gpu.cuda.synchronize()

    phases = []
    with (
        emulator() as gpu,
        spoil_products(fault),
        pytest.raises(RuntimeError, match="illegal memory access"),
    ):
        contest(tiny_model, "int8", phases.append)
    assert phases[-1].kernel == "pipelined_matmul"


def test_safe_mode_has_no_trial_and_no_dependent_launch(emulator, tiny_model, caplog):
    with emulator() as gpu, caplog.at_level(logging.INFO):
        phases = []
        engine, _ = boot(
            structs.replace(launch_of(tiny_model, "fp8"), safe_mode=True), phases.append
        )
        Client(engine).generate([random_tokens(90)], 3)
    assert not gpu.dependent_launch
    assert not {"grouped_matmul", "attend_chunks", "_scaled_mm"} & gpu.ran.keys()
    assert not endings(caplog)
    assert not any(phase.has_safe_mode for phase in phases)


@pytest.mark.parametrize("gpu", [{"milliseconds": TRITON_WINS}], indirect=True, ids=[""])
@pytest.mark.parametrize(
    ("family", "overrides", "quantization", "launches", "allowed"),
    [
        ("llama", ONE_LAYER, "int4", {"matvec", "grouped_matmul", "attend_chunks"}, 0.06),
        ("qwen3_5", DELTA_HEADS, "none", {"delta_net_walk", "attend_chunks"}, 0.06),
        ("gpt_oss", {}, "none", {"grouped_matmul"}, 0.06),
        ("qwen3_moe", WIDE_EXPERTS, "fp8", {"_scaled_mm", "grouped_matmul", "matvec"}, 0.4),
    ],
)
def test_serves_with_the_winners_from_graphs(
    gpu, tmp_path, family, overrides, quantization, launches, allowed
):
    save_model(tmp_path, make_model(family, **overrides).bfloat16())
    reference = partial(reference_logprobs, make_model(family, **overrides))
    if quantization != "none":
        reference = Driver(tmp_path, quantization=quantization).logprobs
    client = Client(boot(launch_of(tmp_path, quantization, tokens=32))[0])
    if gpu:
        gc.collect()  # a graph that was dropped at start must not be destroyed only now
        gpu.ran.clear()
        gpu.counts.clear()
    run_blocks = Decoder.run_blocks
    with mock.patch.object(Decoder, "run_blocks", autospec=True, side_effect=run_blocks) as eager:
        client.generate([random_tokens(44), random_tokens(20, seed=1)], 3)
    assert client.errors(reference).max() < allowed
    if gpu:
        assert launches <= gpu.ran.keys()
        assert not eager.called
        assert gpu.dependent_launch
        assert gpu.counts["replays"]
        assert not gpu.counts["stale replays"]


def test_the_trial_of_attention_sees_keys_that_are_left_out(emulator, tiny_model, caplog):
    """The fault shows only with a cached context, which the small checks never have."""
    with emulator(), caplog.at_level(logging.INFO):
        from appliance.ops.cuda import CudaOps

        attend = CudaOps.attend

        def forgetful(ops, out, qkv, layer, cache, batch):
            if ops.choices._forced == "chunked_attention" and len(batch.rows) == 1:
                layer = replace(layer, window=72)
            attend(ops, out, qkv, layer, cache, batch)

        with mock.patch.object(CudaOps, "attend", forgetful):
            contest(tiny_model)
    assert "at 64 tokens it is off" in endings(caplog)["chunked_attention"].error
