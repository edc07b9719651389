"""Small models that are served on CUDA give the logprobs of transformers in float32."""

from functools import partial
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.model.decoder import Decoder
from appliance.wire import Launch, Sampling
from appliance.worker.boot import boot
from tests.cuda.double import Event
from tests.cuda.serving import Client, make_runner
from tests.model.driver import Driver
from tests.support.checkpoints import make_model, random_tokens, reference_logprobs, save_model

pytestmark = pytest.mark.slow

PACES = {
    "slow compute": {"paces": ("slow", "fast", "fast")},
    "slow copies": {"paces": ("fast", "slow", "slow")},
    "random": {"paces": ("random",) * 3, "seed": 5},
}


def checkpoint(folder, family, **overrides):
    """Saves a model, and returns its logprobs as a function of tokens."""
    model = make_model(family, **overrides)
    save_model(folder, model.bfloat16())
    return partial(reference_logprobs, make_model(family, **overrides))


def assert_close(errors, allowed=0.02, *, experts=False):
    """Rounding may tip a mixture to another expert, so there a rare token is further off."""
    assert errors.quantile(0.9) < allowed
    assert errors.max() < allowed * (20 if experts else 2)


def crowd(client):
    """Serves a long turn, then three that evict it and overfill the cache, then its next turn."""
    client.generate([[1, 2, 3]], 1)  # the scheduler keeps its first step short
    (first,) = client.generate([random_tokens(140, seed=9)], 2)
    client.generate([random_tokens(46, seed) for seed in range(3)], 9)
    client.generate([client.prompts[first] + client.tokens[first] + [7, 8]], 3)
    assert client.stats.preemptions_total > 0
    assert client.stats.host.hit_tokens_total > 0
    client.generate([[1], [2], [3]], 14)
    assert 3 in client.decode_sizes, "no graph of four rows was padded"


@pytest.mark.parametrize("gpu", PACES.values(), indirect=True, ids=PACES)
def test_offload_preemption_and_padded_replay_equal_the_reference(gpu, tmp_path):
    reference = checkpoint(tmp_path, "llama")
    client = Client.of(make_runner(tmp_path))
    stalls = gpu and gpu.counts["stalls"]
    crowd(client)
    assert client.errors(reference).max() < 0.01
    if gpu:
        assert gpu.counts["stalls"] == stalls, "a step made the host wait for the device"
        assert gpu.counts["replays"] > 8
        assert gpu.counts["_flash_attention_forward"] > 0


@pytest.mark.parametrize("gpu", [PACES["random"]], indirect=True, ids=["random"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3", "qwen3_5"])
def test_so_do_experts_windows_and_recurrent_state(gpu, tmp_path, family):
    reference = checkpoint(tmp_path, family)
    client = Client.of(make_runner(tmp_path))
    crowd(client)
    assert_close(client.errors(reference), experts=family == "qwen3_moe")


@pytest.mark.parametrize("gpu", [PACES["random"]], indirect=True, ids=["random"])
def test_so_does_an_fp8_cache(gpu, tmp_path):
    exact = checkpoint(tmp_path, "llama")
    client = Client.of(make_runner(tmp_path, cache="fp8"))
    crowd(client)
    errors = client.errors(Driver(tmp_path, cache="fp8").logprobs)
    assert_close(errors, 0.04)
    assert errors.mean() < client.errors(exact).mean()


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_low_bit_weights_equal_the_reference(gpu, tmp_path, quantization):
    checkpoint(tmp_path, "smollm2")
    client = Client.of(make_runner(tmp_path, torch.bfloat16, quantization))
    client.generate([random_tokens(70), random_tokens(9)], 4, Sampling(seed=1, top_p=0.9))
    assert_close(client.errors(Driver(tmp_path, quantization=quantization).logprobs), 0.06)


def test_drafts_and_short_chunks_are_replayed_from_graphs(gpu, tmp_path):
    reference = checkpoint(tmp_path, "llama")
    client = Client.of(make_runner(tmp_path), speculate=True)
    with mock.patch.object(Decoder, "run_blocks", side_effect=AssertionError("it was no replay")):
        client.generate([[5] * 20], 24, Sampling(seed=3, logit_bias={5: 8.5}))
    assert client.errors(reference).max() < 0.01
    assert 0 < client.stats.accepted_tokens_total < client.stats.drafted_tokens_total


def launch_of(folder, cache=None, **model):
    engine = EngineConfig(max_running=2, max_batch_tokens=64, threads=1)
    model = ModelConfig(str(folder), max_context=128, **model)
    return Launch(str(folder), model, engine, cache or CacheConfig(host_mib=2))


@pytest.mark.parametrize("gpu", [{"memory_bytes": 420 << 20}], indirect=True, ids=["420MiB"])
def test_boots_on_the_gpu_and_takes_the_memory_that_is_left(gpu, tmp_path):
    reference = checkpoint(tmp_path, "llama")
    engine, ready = boot(launch_of(tmp_path))
    assert (ready.device, ready.kernels, ready.max_context) == ("cuda:0", "cuda", 128)
    assert ready.device_tokens > 16_000
    assert ready.host_tokens == 2048
    client = Client(engine)
    client.generate([random_tokens(100)], 3)
    assert_close(client.errors(reference), 0.06)


def test_the_memory_plan_holds_without_its_margin(emulator, tiny_model, monkeypatch):
    monkeypatch.setattr("appliance.worker.profiling.GPU_MARGIN_BYTES", 0)
    engine = EngineConfig(max_running=512, max_batch_tokens=16, threads=1)
    launch = Launch(str(tiny_model), ModelConfig(str(tiny_model)), engine, CacheConfig(host_mib=0))
    with emulator(memory_bytes=40 << 20) as gpu:
        booted, _ = boot(launch)
        Client(booted).generate([random_tokens(20)], 2)
        gpu.memory.free_unused()
        assert gpu.memory.free_and_total()[0] < 1 << 20


def test_running_out_of_memory_at_start_says_what_to_lower(emulator, tiny_model):
    launch = replace(launch_of(tiny_model), engine=EngineConfig(max_batch_tokens=65_536, threads=1))
    with emulator(memory_bytes=32 << 20), pytest.raises(ConfigError, match="max_batch_tokens"):
        boot(launch)


@pytest.mark.parametrize(
    ("family", "overrides", "options", "cause"),
    [
        ("llama", {"head_dim": 160}, {}, "heads have size 160"),
        ("gemma3", {}, {"dtype": "float16"}, "overflow float16"),
        ("llama", {}, {"cache": CacheConfig(device_mib=1 << 20)}, "cache.device_mib"),
    ],
)
def test_refuses_at_start_what_cannot_run(gpu, tmp_path, family, overrides, options, cause):
    checkpoint(tmp_path, family, **overrides)
    with pytest.raises(ConfigError, match=cause):
        boot(launch_of(tmp_path, **options))


@pytest.mark.parametrize("call", ["synchronize", "query"])
def test_a_cuda_error_ends_the_engine_and_not_just_a_request(emulator, tiny_model, call):
    """A kernel's fault shows at the next wait for a step, or poll of a transfer."""
    with emulator():
        client = Client.of(make_runner(tiny_model))
        fault = RuntimeError("CUDA error: an illegal memory access was encountered")
        with mock.patch.object(Event, call, side_effect=fault), pytest.raises(RuntimeError) as end:
            client.generate([random_tokens(150, seed) for seed in range(2)], 4)
        assert end.value is fault
