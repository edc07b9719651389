"""Threads and cache sizes follow the limits that the process runs under."""

import os

import pytest

from appliance.system.resources import MIB, free_ram_bytes, usable_cores


def machine(root, cgroup, **files):
    """`files` are by their path under /sys/fs/cgroup."""
    paths = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for path, text in paths.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("1:cpu:/a", {"cpu/a/cpu.cfs_quota_us": 200, "cpu/a/cpu.cfs_period_us": 100}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cores_follow_the_tightest_quota(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cores(machine(tmp_path, cgroup, **files)) == cores


def test_cores_follow_the_affinity_mask_and_count_siblings_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4})
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert usable_cores(tmp_path) == 2


@pytest.mark.parametrize(
    ("limits", "free_mib"),
    [
        ({"memory.max": 64 * MIB}, 53),
        ({"memory.max": 64 * MIB, "memory.high": "max"}, 53),
        ({"memory.max": 64 * MIB, "memory.high": 32 * MIB}, 21),
        ({"memory.max": "max", "memory.high": 32 * MIB}, 21),
    ],
)
def test_free_memory_follows_the_cgroup_and_ignores_its_page_cache(tmp_path, limits, free_mib):
    stat = f"anon {10 * MIB}\nfile {40 * MIB}\nshmem {MIB}"
    files = {f"a/{name}": value for name, value in limits.items()}
    files |= {"a/memory.stat": stat, "a/b/memory.max": "max"}
    assert free_ram_bytes(machine(tmp_path, "0::/a/b", **files)) == free_mib * MIB
