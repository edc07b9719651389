"""Pages hold every kind's blocks with little padding, and hold the context that they promise."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.capacity.memory import TierBytes, plan_capacity
from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.spec import load_spec
from appliance.spec.kv_cache import FullAttention, Recurrent, SlidingWindow
from appliance.system.resources import MIB
from appliance.wire import Launch
from tests.engine.rig import FULL, MIXES, RECURRENT, WINDOW, Rig, words
from tests.spec.published import CONFIGS, write_config


def least(kinds, context=4096):
    return Capacity(PageLayout.of(kinds), 1, 0, 100, context, 256, 64, 256)


def plan(kinds, device_bytes, host_bytes=0, context=4096):
    launch = Launch("", ModelConfig("m", max_context=context), EngineConfig(), CacheConfig())
    return plan_capacity(least(kinds, context), launch, TierBytes(device_bytes, host_bytes))


def longest_context(kinds, device_bytes):
    layout = PageLayout.of(kinds)
    return layout.longest_context(device_bytes // layout.page_bytes, least(kinds).max_step_tokens)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 1 << 20).map(lambda size: 16 * size), min_size=3, max_size=3))
def test_every_block_fits_its_pages_and_each_size_divides_the_next(sizes):
    layout = PageLayout.of(
        [FullAttention(sizes[0]), SlidingWindow(sizes[1], 64), Recurrent(sizes[2])]
    )
    assert all(p * layout.page_bytes >= s for p, s in zip(layout.block_pages, sizes, strict=True))
    smallest, middle, largest = sorted(layout.block_pages)
    assert (smallest, largest % middle, layout.page_bytes % 16) == (1, 0, 0)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_padding_takes_under_3_percent_of_a_published_models_conversation(cache, tmp_path):
    for name in CONFIGS:
        kinds = load_spec(write_config(tmp_path, name)).with_cache(cache).cache_kinds()
        layout = PageLayout.of(kinds)
        exact = sum(kind.block_bytes * (500 - kind.first_needed(500)) for kind in kinds)
        assert exact <= layout.cached_pages(8000) * layout.page_bytes < 1.03 * exact, name


@pytest.mark.slow
@settings(deadline=None, derandomize=True, database=None, max_examples=40)
@given(st.sampled_from(list(MIXES.values())), st.integers(40_000, 150_000), st.booleans())
def test_the_context_that_fits_can_be_served_and_no_longer_one_is_planned(kinds, size, hosted):
    fits = longest_context(kinds, size)
    context = min(fits, 2500)
    capacity = plan(kinds, size, 3 * size * hosted, context)
    assert 0 <= size - capacity.device_pages * capacity.layout.page_bytes < RECURRENT.block_bytes
    rig = Rig(kinds, capacity.device_pages, capacity.host_pages, context=context, step_tokens=64)
    rig.serve(words(context - 10, 1), 10)
    if FULL in kinds:
        with pytest.raises(ConfigError, match=r"model\.max_context"):
            plan(kinds, size, context=fits + 1)


def test_a_window_makes_memory_fall():
    with_window = longest_context((FULL, WINDOW), MIB)
    assert with_window > 2.9 * longest_context((FULL, FullAttention(WINDOW.block_bytes)), MIB)
    assert longest_context((RECURRENT,), 2 * RECURRENT.block_bytes - 1) == 0


def test_a_host_tier_with_no_room_for_a_block_is_refused():
    with pytest.raises(ConfigError, match=r"cache\.host_mib"):
        plan((FULL, RECURRENT), MIB, host_bytes=RECURRENT.block_bytes)
