"""The response store, in memory and in its file."""

import asyncio
import contextlib
import json
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from itertools import pairwise
from pathlib import Path

import pytest

from appliance.config import ResponsesConfig
from appliance.errors import ConfigError
from appliance.front.api.routes.stored import StoredResponses
from appliance.front.api.store.database import check_file, store_files
from appliance.front.api.store.response_store import (
    BATCH_RESPONSES,
    KEEP_SECONDS,
    ResponseStore,
    StoredTurn,
    StoreError,
)
from appliance.front.tenancy.tenant import Tenant
from tests.front.api.scripted import Api

# Format version 1 wrote this file at time 0. Every later release must read it.
VERSION_1 = Path(__file__).with_name("store-version-1.db")


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def path(tmp_path):
    return tmp_path / "responses.db"


def opened(path=None, mib=1, clock=None):
    return ResponseStore(ResponsesConfig(mib, path and str(path)), clock or Clock())


@pytest.fixture(params=["memory", "file"])
def store(request, path):
    with opened(path if request.param == "file" else None) as store:
        yield store


def turn(name, size=1, parent=None):
    said = json.dumps(name.ljust(size)).encode()
    return StoredTurn(name, b"{}", [said], {f"{name}-item": b"0"}, parent)


def history(store, name, owner="key"):
    return [item.strip() for item in json.loads(store.history(owner, name))[::2]]


def on_disk(path):
    return {file.name: file.read_bytes() for file in store_files(path) if file.exists()}


def test_a_chain_takes_room_in_proportion_to_its_text(store):
    names = [f"t{i}" for i in range(100)]
    for parent, name in zip([None, *names], names, strict=False):
        assert store.put("key", turn(name, 4000, parent))
    assert history(store, "t99") == names
    assert store.held_bytes["key"] < 2 * 100 * 4000
    assert not store.evictions


def test_earlier_turns_stay_for_just_as_long_as_a_later_one_needs_them(store):
    for name, parent in (("root", None), ("left", "root"), ("right", "root"), ("tip", "left")):
        store.put("key", turn(name, parent=parent))
    assert [store.delete("key", name) for name in ("root", "left", "left")] == [True, True, False]
    gone = [store.get("key", "root"), store.item("key", "root-item"), store.history("key", "root")]
    assert gone == [None] * 3
    assert history(store, "tip") == ["root", "left", "tip"]
    store.delete("key", "tip")
    assert history(store, "right") == ["root", "right"]
    store.delete("key", "right")
    assert store.held_bytes["key"] == 0


def test_a_full_store_takes_from_the_key_that_holds_most_for_its_share(store):
    store.share_of = {"small": 1, "large": 3}.get

    def kept(owner):
        return [i for i in range(30) if store.get(owner, f"{owner}{i}")]

    for i in range(30):
        assert store.put("small", turn(f"small{i}", 60_000))
    # One key may fill an idle store.
    assert kept("small") in (list(range(13, 30)), list(range(14, 30)))
    for i in range(30):
        assert store.put("large", turn(f"large{i}", 60_000))
    assert kept("small") == [26, 27, 28, 29]
    assert store.evictions["small"] == 26
    assert store.held_bytes.total() <= store.capacity_bytes


def test_what_a_key_cannot_hold_evicts_nothing(store):
    store.put("other", turn("theirs", 400_000))
    store.put("key", turn("mine", 400_000))
    assert not store.put("key", turn("next", 300_000, "mine"))
    assert not store.evictions
    assert store.put("key", turn("new", 300_000))
    assert (store.get("key", "mine"), store.get("other", "theirs")) == (None, b"{}")


def test_a_long_eviction_is_many_short_jobs(monkeypatch):
    with opened() as store:
        for i in range(1000):
            store.put("key", turn(f"t{i}"))
        evicted, run = [0], store._run

        def counting(*job):
            result = run(*job)
            evicted.append(store.evictions["key"])
            return result

        monkeypatch.setattr(store, "_run", counting)
        assert store.put("key", turn("large", 1_000_000))
        assert evicted[-1] > 900
        assert max(b - a for a, b in pairwise(evicted)) == BATCH_RESPONSES


def test_keys_take_turns_at_the_store():
    order, go = [], threading.Event()

    def work(name):
        go.wait(60)
        order.append(name)

    async def scenario(stored):
        flood = [stored.executor.run(Tenant("flood"), lambda: work("flood")) for _ in range(50)]
        tasks = [asyncio.create_task(job) for job in flood]
        await asyncio.sleep(0)
        await stored.executor.run(Tenant("other"), lambda: order.append("other"))
        go.set()
        await asyncio.gather(*tasks)

    with opened() as store:
        asyncio.run(scenario(StoredResponses(store)))
    assert order == ["other"] + ["flood"] * 50


def test_responses_expire_also_across_a_restart(path):
    clock = Clock()
    with opened(path, clock=clock) as store:
        store.put("key", turn("old"))
        clock.now = KEEP_SECONDS - 1
        store.put("key", turn("new", parent="old"))
        held = store.held_bytes
    with opened(path, clock=clock) as store:
        assert (store.get("key", "old"), store.held_bytes) == (b"{}", held)
        clock.now += 1
        assert (store.get("key", "old"), store.item("key", "old-item")) == (None, None)
        store.sweep()
        assert history(store, "new") == ["old", "new"]
        assert not store.evictions


def test_deleted_expired_and_evicted_text_leaves_every_file(path):
    clock, draw = Clock(), random.Random(0)

    def found():
        return set(re.findall(rb"<(\d+)>", b"".join(on_disk(path).values())))

    with opened(path, clock=clock) as store:
        store._run(store._database.execute, "PRAGMA synchronous = OFF")
        live = []
        for i in range(900):
            clock.now += 1
            text = f"<{i}>".encode() * draw.choice([3, 3, 10, 30, 100, 700])
            store.put("key", StoredTurn(f"r{i}", text, [text], {f"i{i}": text}))
            live.append(i)
            if draw.random() < 0.6:
                store.delete("key", f"r{live.pop(draw.randrange(len(live)))}")
        assert store.evictions
        for clock.now in (900, KEEP_SECONDS + 800, KEEP_SECONDS + 900):
            store.sweep()
            assert found() == {b"%d" % i for i in live if store.get("key", f"r{i}")}
        assert not found()
        assert path.stat().st_size < 32 << 10


def test_the_files_are_private_and_for_one_server(path):
    path.touch(0o644)
    with opened(path) as store:
        store.put("key", turn("one"))
        assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
        assert len(on_disk(path)) == 3
        with pytest.raises(OSError, match="in use by another server"):
            opened(path)
        assert check_file(path) == 1
        path.unlink()
        with pytest.raises(StoreError, match="removed or replaced"):
            store.put("key", turn("two"))


def execute(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute(statement)

    return damage


def rewrite(edit):
    return lambda path: path.write_bytes(edit(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (execute("PRAGMA user_version = 2"), "format version 2"),
        (execute("PRAGMA application_id = 0"), "not a response store"),
        (rewrite(lambda _: b"Dear diary"), "not a response store"),
        (rewrite(lambda data: data[: len(data) // 2]), "damaged"),
        (rewrite(lambda data: data[:3000] + b"\xff" * 6000 + data[9000:]), "damaged"),
        (rewrite(lambda data: data.replace(b"Locker 41", b"Locker 42")), "checksum"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused_and_left_alone(path, damage, cause):
    shutil.copy(VERSION_1, path)
    damage(path)
    before = on_disk(path)
    for attempt in (check_file, opened):
        with pytest.raises(ConfigError, match=cause):
            attempt(path)
    assert on_disk(path) == before


def documented_backup(path, copy):
    page = (Path(__file__).parents[4] / "docs/store.md").read_text()
    (command,) = re.findall(r"^\(umask .*", page, re.MULTILINE)
    command = command.replace("/var/lib/appliance/store/responses.db", str(path))
    subprocess.run(["sh", "-c", command.replace("backup.db", str(copy))], check=True, umask=0o022)


def copy_page_by_page(path, copy):
    subprocess.run(["sqlite3", path, f".backup {copy}"], check=True)
    copy.chmod(0o600)


@pytest.mark.parametrize("back_up", [documented_backup, copy_page_by_page])
def test_a_backup_can_be_put_in_place_after_a_kill(path, tmp_path, back_up):
    if not shutil.which("sqlite3"):
        pytest.skip("sqlite3 is not installed")
    backup = tmp_path / "backup.db"
    with opened(path, mib=8) as store:
        for i in range(20):
            store.put("key", turn(f"old{i}", 3000))
        back_up(path, backup)
        for i in range(200):
            store.put("key", turn(f"new{i}", 9000))
        left_by_a_kill = on_disk(path)
    assert backup.stat().st_mode & 0o777 == 0o600

    for name, data in left_by_a_kill.items():
        (tmp_path / name).write_bytes(data)
    assert check_file(path) == 220  # The log is applied while it belongs to this file.
    shutil.copy(backup, path)
    assert check_file(path) == 20
    with opened(path, mib=8) as store:
        assert (history(store, "old19"), store.get("key", "new0")) == (["old19"], None)
        assert store.put("key", turn("later"))
    assert check_file(path) == 21
    assert on_disk(path)["responses.db-wal.stale"] == left_by_a_kill["responses.db-wal"]


def use_a_full_disk(folder):
    """Fills the disk with the store, and then again and again with another file."""

    def fill():
        with contextlib.suppress(OSError), (folder / "other").open("ab", buffering=0) as other:
            while True:
                other.write(b"x" * 4096)

    clock, path, names = Clock(), folder / "responses.db", []
    with opened(path, mib=64, clock=clock) as store:
        for i in range(30):
            store.put("key", turn(f"chain{i}", 20_000, f"chain{i - 1}" if i else None))
        with contextlib.suppress(StoreError):
            while store.put("key", turn(f"<{len(names)}>", 30_000)):
                names.append(f"<{len(names)}>")
        assert store.failures == 1
        assert len(names) > 64
        deleted = [*(f"chain{i}" for i in range(30)), *names[:3]]
        for name in deleted:
            fill()
            assert store.delete("key", name)
        assert not any(name.encode() in data for data in on_disk(path).values() for name in deleted)
        assert store.put("key", turn("again"))
        fill()
        clock.now += KEEP_SECONDS
        store.sweep()
        assert (store.held_bytes["key"], store.failures) == (0, 1)
    assert check_file(path) == 0


@pytest.mark.slow
def test_responses_are_deleted_and_expire_on_a_full_disk(tmp_path):
    script = f"from {__name__} import *; use_a_full_disk(Path({str(tmp_path)!r}))"
    mount = 'mount -t tmpfs -o size=8m none "$0" && exec "$@"'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    root = Path(__file__).parents[4]
    subprocess.run([*command, sys.executable, "-c", script], cwd=root, check=True)


def test_a_bad_place_is_named(path):
    with pytest.raises(ConfigError, match="needs the folder"):
        opened(path / "below")
    with pytest.raises(ConfigError, match="not a file"):
        opened(path.parent)
    with pytest.raises(ConfigError, match="store_mib = 0"):
        opened(path, mib=0)


def test_a_file_of_version_1_continues_its_conversation(path):
    shutil.copy(VERSION_1, path)
    with opened(path) as store:
        api = Api(store=store)
        with contextlib.closing(
            sqlite3.connect(f"{VERSION_1.as_uri()}?immutable=1", uri=True)
        ) as db:
            deleted, last = [row[0] for row in db.execute("SELECT id FROM turns ORDER BY rowid")]
        assert api.send("GET", f"/v1/responses/{deleted}").status == 404
        response = api.send("GET", f"/v1/responses/{last}").json
        assert api.respond(input=[{"id": response["output"][0]["id"]}]).status == 200
        assert api.respond(previous_response_id=last).status == 200
        assert re.search("Locker 41.*I look.*sky.*blue.*It is blue", api.prompt, re.DOTALL)
