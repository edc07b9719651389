"""Tests where the weights and the cache go, on GPUs with their own memory or with the host's."""

import pytest

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.system.resources import MIB
from appliance.wire import Launch
from appliance.worker.boot import boot
from tests.cuda.serving import Client
from tests.support.checkpoints import random_tokens, save_checkpoint

pytestmark = pytest.mark.slow


def launch_of(folder, cache, **model):
    engine = EngineConfig(max_running=2, max_batch_tokens=16, threads=1)
    return Launch(str(folder), ModelConfig(str(folder), max_context=64, **model), engine, cache)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_embeddings_in_host_memory_give_the_same_answers(emulator, tmp_path, quantization):
    folder = save_checkpoint(tmp_path, "llama", tie_word_embeddings=False)
    launch = launch_of(folder, CacheConfig(1, 0), quantization=quantization)
    answers, used_bytes = [], []
    for memory_bytes in (80 << 30, 1 << 30):
        with emulator(memory_bytes=memory_bytes) as gpu:
            client = Client(boot(launch)[0])
            client.generate([random_tokens(20)], 3)
            answers.append((client.tokens, client.scores))
            gpu.memory.free_unused()
            used_bytes.append(memory_bytes - gpu.memory.free_and_total()[0])
    assert answers[0] == answers[1]
    assert used_bytes[1] < used_bytes[0]


def test_a_gpu_that_shares_the_hosts_memory_is_sized_by_the_free_ram(
    emulator, tiny_model, monkeypatch
):
    """CUDA's own figure is far larger here, as it is far smaller with a full page cache."""
    with emulator(is_integrated=True, memory_bytes=64 << 30):
        monkeypatch.setattr("appliance.runner.devices.cuda.free_ram_bytes", lambda: 700 * MIB)
        engine, ready = boot(launch_of(tiny_model, CacheConfig()))
        capacity = engine.runner.capacity
    assert 16 * MIB < capacity.device_pages * capacity.layout.page_bytes < 64 * MIB
    assert ready.host_tokens == 0
