"""Tenants take turns at the threads. The tests end each piece of work, and move the clock."""

import asyncio
import threading
from collections import Counter

import pytest

from appliance.config import Policy
from appliance.front.errors import ApiError
from appliance.front.tenancy import executor
from appliance.front.tenancy.executor import FairExecutor
from appliance.front.tenancy.tenant import Tenant
from tests.front.api.scripted import Api
from tests.front.loop import in_a_loop


class Workload:
    def __init__(self):
        self.seconds = 0
        self.executor = FairExecutor(2, "test")
        self.running = []  # (tenant, what ends its work), oldest first
        self.started = []
        self.tasks = []

    async def add(self, name, count=1, share=1):
        for _ in range(count):
            done = threading.Event()

            def at_turn(done=done):
                self.running.append((name, done))
                self.started.append(name)

            tenant = Tenant(name, Policy(share=share))
            self.tasks.append(asyncio.create_task(self.executor.run(tenant, done.wait, at_turn)))
        await settle()

    async def finish(self, name=None, seconds=1):
        """Ends the oldest running work, of any tenant or of the named one."""
        entry = next(entry for entry in self.running if name in (None, entry[0]))
        self.running.remove(entry)
        self.seconds += seconds
        finished = self.executor.finished
        entry[1].set()
        while self.executor.finished == finished:
            await asyncio.sleep(0.001)
        await settle()

    @property
    def names(self):
        return sorted(name for name, _ in self.running)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.fixture
def load(monkeypatch):
    load = Workload()
    monkeypatch.setattr(executor, "monotonic", lambda: load.seconds)
    yield load
    for _, done in load.running:
        done.set()


@in_a_loop
async def test_another_keys_short_work_passes_a_floods_long_work(load):
    await load.add("flood", 40)
    await load.add("other", 5)
    for _ in range(5):
        assert load.names == ["flood", "flood", "other"]
        await load.finish("other", seconds=0.01)
    assert load.names == ["flood", "flood"]


@in_a_loop
async def test_a_flood_that_began_on_the_spare_thread_does_not_keep_it(load):
    await load.add("early", 2)
    await load.add("flood", 40)
    await load.finish("early")
    await load.finish("early")
    assert load.names == ["flood", "flood"]


@in_a_loop
async def test_among_many_floods_a_new_key_waits_behind_two_bodies_at_most(load):
    for name in "abcd":
        await load.add(name, 20)
    for _ in range(12):
        await load.finish()
    await load.add("new")
    await load.finish()
    await load.finish()
    assert "new" in load.started


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 4])
@in_a_loop
async def test_busy_keys_get_time_by_their_shares_whatever_they_used_before(load, share):
    await load.add("first", 150)
    for _ in range(30):
        await load.finish()
    await load.add("second", 150, share)
    used = Counter()
    for _ in range(100):
        used.update(load.names)
        await load.finish()
    assert used["second"] / used["first"] == pytest.approx(share, rel=0.2)


@in_a_loop
async def test_light_keys_do_not_starve_a_heavy_one(load):
    await load.add("heavy", 30)
    for turn in range(60):
        for name in {"a", "b", "c"} - {*load.names}:
            if turn == 0 or name in load.started:
                await load.add(name)
        await load.finish(seconds=0.1)
    assert load.started.count("heavy") > 8


@in_a_loop
async def test_cancelled_work_is_dropped_if_queued_and_keeps_its_thread_if_running(load):
    await load.add("left", 10)
    for task in load.tasks:
        task.cancel()
    await load.add("left")
    assert len(load.started) == 2
    await load.finish()
    await load.finish()
    assert (len(load.started), load.names) == (3, ["left"])


@in_a_loop
async def test_a_refusal_at_its_turn_frees_the_thread(load):
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            await load.executor.run(Tenant(), pytest.fail, lambda: 1 / 0)
    assert await load.executor.run(Tenant(), lambda: "done") == "done"


def test_a_full_queue_refuses_before_the_body_is_decoded_and_tokenize_needs_no_room():
    def refuse(_):
        raise ApiError(429, "Full.")

    api = Api()
    api.backend.check_room = refuse
    assert api.send("POST", "/v1/chat/completions", b"not JSON").status == 429
    assert api.post("/tokenize", prompt="Hi").status == 200
