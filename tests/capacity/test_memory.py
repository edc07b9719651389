"""Tests how the free memory is divided between the two tiers."""

import pytest
from msgspec.structs import replace

from appliance.capacity.devices import CPU, CUDA
from appliance.capacity.memory import (
    RESERVE_BYTES,
    TierBytes,
    divide_memory,
    host_table_bytes,
    planned_weight_bytes,
)
from appliance.capacity.pools import Capacity
from appliance.config import CacheConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.spec import load_spec
from appliance.system.resources import MIB
from tests.spec.published import write_config

LEAST = Capacity(None, 1, 0, 512, 512, 256, 1024, 256)  # its logits and tokens take 1 MiB
RAM = 1000 * MIB + RESERVE_BYTES


def test_a_gpu_gives_all_but_its_page_tables_and_a_cpu_a_share():
    on_gpu = divide_memory(LEAST, CacheConfig(), CUDA, ram_bytes=RAM, gpu_bytes=77 * MIB)
    assert on_gpu == TierBytes(77 * MIB - 400 * MIB // 512, 400 * MIB)
    on_cpu = divide_memory(LEAST, CacheConfig(host_mib=0), CPU, ram_bytes=RAM + MIB)
    assert on_cpu == TierBytes(250 * MIB, 0)


@pytest.mark.parametrize(
    ("cache", "named"), [(CacheConfig(1001, 0), "device_mib"), (CacheConfig(600, 600), "host_mib")]
)
def test_a_size_that_does_not_fit_is_refused_by_name(cache, named):
    with pytest.raises(ConfigError, match=f"cache.{named}"):
        divide_memory(LEAST, cache, CPU, ram_bytes=RAM)


def test_the_host_tier_of_a_cpu_is_small_unless_it_is_set():
    def host(cache):
        return divide_memory(LEAST, cache, CPU, ram_bytes=1 << 40).host

    assert (host(CacheConfig()), host(CacheConfig(host_mib=999))) == (256 * MIB, 999 * MIB)


@pytest.mark.parametrize(("dtype", "share"), [("auto", 12 / 16), ("float16", 1)])
def test_a_cpu_keeps_bfloat16_in_12_bits(dtype, share, tmp_path):
    spec, model = load_spec(write_config(tmp_path, "Llama-3.1-8B")), ModelConfig("m", dtype=dtype)
    on_cpu, on_gpu = (planned_weight_bytes(spec, model, device) for device in (CPU, CUDA))
    assert on_cpu / on_gpu == pytest.approx(share, rel=1e-3)


def test_a_gpu_that_shares_the_hosts_memory_gets_one_budget_and_no_host_tier():
    def divide(cache):
        shared = replace(CUDA, shares_host_memory=True)
        return divide_memory(LEAST, cache, shared, ram_bytes=RAM, gpu_bytes=RAM)

    assert divide(CacheConfig()) == TierBytes(800 * MIB, 0)
    assert divide(CacheConfig(950, 0)) == TierBytes(950 * MIB, 0)
    with pytest.raises(ConfigError, match=r"cache\.host_mib .* shares the host's memory"):
        divide(CacheConfig(host_mib=100))


@pytest.mark.parametrize(
    ("name", "gib", "is_shared", "table_bytes"),
    [
        ("Llama-3.1-8B", 24, False, 128_256 * 4096 * 2),
        ("Llama-3.1-8B", 80, False, 0),
        ("Llama-3.1-8B", 24, True, 0),
        ("gemma-4-31B", 64, False, 0),  # its embeddings are its output head
        ("gemma-4-E2B", 12, False, 262_144 * 35 * 256 * 2),  # its per-layer embeddings are not
    ],
)
def test_embeddings_stay_on_the_host_where_room_is_short(
    name, gib, is_shared, table_bytes, tmp_path
):
    device = replace(CUDA, memory_bytes=gib << 30, shares_host_memory=is_shared)
    spec = load_spec(write_config(tmp_path, name))
    assert host_table_bytes(spec, ModelConfig("m"), device) == table_bytes
