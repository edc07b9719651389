"""Keeps responses for a day, in memory or in a file, and shows each only to its tenant.

A turn holds its own items and a link to its parent. When its response is deleted, expires or is
evicted, its items stay for as long as a later turn continues it.
"""

import contextlib
import sqlite3
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import structlog

from appliance.config import ResponsesConfig
from appliance.errors import ConfigError
from appliance.fair_share import can_claim, heaviest_first
from appliance.front.api.store.database import PAGE_BYTES, open_database
from appliance.front.api.store.disk_reserve import DiskReserve

KEEP_SECONDS = 24 * 3600
ENTRY_BYTES = 256  # A text's row and its index entries take about this much.
# One transaction removes at most this much, and then other work gets its turn.
BATCH_RESPONSES = 64
BATCH_BYTES = 4 << 20

T = TypeVar("T")
_log = structlog.get_logger()

_HISTORY = """
WITH RECURSIVE chain (id, parent, depth) AS (
    SELECT id, parent, 0 FROM turns WHERE id = ? AND owner = ? AND expires > ?
    UNION ALL
    SELECT turns.id, turns.parent, depth + 1 FROM chain JOIN turns ON turns.id = chain.parent
)
SELECT depth, position, json FROM chain CROSS JOIN texts ON turn = chain.id AND kind != 'response'
"""


class StoreError(Exception):
    """The database failed, most often on a full disk. The operation has changed nothing."""


@dataclass(frozen=True, slots=True)
class StoredTurn:
    id: str
    response: bytes
    inputs: Sequence[bytes]  # These are the items that its request added, as JSON.
    outputs: Mapping[str, bytes]  # These are the output items by their ids.
    parent: str | None = None
    # This returns the earlier items. It is called only if the parent was removed in the meantime.
    history: Callable[[], Sequence[bytes]] = tuple


def check_settings(config: ResponsesConfig) -> None:
    if config.store_path and not config.store_mib:
        raise ConfigError(
            "responses.store_mib = 0 would empty responses.store_path; remove one of the two"
        )


class ResponseStore:
    """When the store is full, the tenant with the highest load loses its oldest response.

    Its methods block, and any thread but the event loop's may call them. One thread runs all
    database work in order of arrival, and long work is split into many short jobs.
    """

    def __init__(self, config: ResponsesConfig, clock: Callable[[], float] = time.time) -> None:
        check_settings(config)
        self.capacity_bytes = config.store_mib << 20
        self.path = Path(config.store_path) if config.store_path else None
        self.share_of: Callable[[str], float] = lambda _: 1
        self.evictions: Counter[str] = Counter()
        self.failures = 0
        self._clock = clock
        self._padding = PAGE_BYTES if self.path else 0
        resources = contextlib.ExitStack()
        self._database = resources.enter_context(open_database(self.path))
        self._close = weakref.finalize(self, resources.close)
        self._opened = self.path.stat() if self.path else None
        self._thread = ThreadPoolExecutor(1, "store")
        totals = "SELECT owner, sum(response_bytes + item_bytes) FROM turns GROUP BY owner"
        self.held_bytes: Counter[str] = Counter(dict(self._database.execute(totals)))
        self._reserve: DiskReserve | None = None
        if self.path:
            largest = "SELECT coalesce(max(history_bytes + response_bytes), 0) FROM turns"
            self._reserve = DiskReserve(self.path, self._database.execute(largest).fetchone()[0])
            resources.callback(self._reserve.release)
            with contextlib.suppress(OSError):  # Each write will try again.
                self._reserve.hold()
        self._log_has_deleted_text = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._run(self._close)

    def put(self, tenant: str, turn: StoredTurn) -> bool:
        """Stores a turn durably. Returns False if its conversation exceeds the tenant's share."""
        if not self._run(self._insert, tenant, turn):
            return False
        # Eviction comes after the write, so a failed write evicts nothing. `sweep` retries it.
        with contextlib.suppress(StoreError):
            more = True
            while more and self.held_bytes.copy().total() > self.capacity_bytes:
                more = self._remove_some(turn.id)
        return True

    def get(self, tenant: str, response_id: str) -> bytes | None:
        return self._run(self._text, tenant, "response", response_id)

    def item(self, tenant: str, item_id: str) -> bytes | None:
        return self._run(self._text, tenant, "output", item_id)

    def history(self, tenant: str, response_id: str) -> bytes | None:
        """Returns every item of the conversation up to this response, as a JSON array."""
        rows = self._run(
            lambda: self._database.execute(
                _HISTORY, (response_id, tenant, self._clock())
            ).fetchall()
        )
        rows.sort(key=lambda row: (-row[0], row[1]))
        return b"[%b]" % b",".join(text for *_, text in rows if text) if rows else None

    def delete(self, tenant: str, response_id: str) -> bool:
        found = self._run_freeing(partial(self._delete, tenant, response_id))
        if found:
            with contextlib.suppress(StoreError):
                self._run_freeing(self._truncate_log)
        return found

    def sweep(self) -> None:
        """Removes what has expired or is over the capacity, and erases all that was removed."""
        with contextlib.suppress(StoreError):
            while self._remove_some(None):
                pass
        with contextlib.suppress(StoreError):
            self._run_freeing(self._truncate_log)

    def _remove_some(self, spared: str | None) -> bool:
        """Removes a batch, or one response on a full disk, since the reserve covers only one."""
        batch, one = (partial(self._remove_batch, spared, count) for count in (BATCH_RESPONSES, 1))
        return self._run_freeing(batch, one)

    def _run(self, job: Callable[..., T], *arguments: object) -> T:
        try:
            return self._thread.submit(job, *arguments).result()
        except sqlite3.DatabaseError as error:
            self.failures += 1
            self._log_has_deleted_text = True
            _log.error("store_failed", error=str(error), path=self.path and str(self.path))
            raise StoreError(str(error)) from None

    def _run_freeing(self, job: Callable[[], T], smaller_job: Callable[[], T] | None = None) -> T:
        """Runs a job that frees space. If the disk is full, it is tried again in the reserve."""
        return self._run(lambda: self._using_reserve(job, smaller_job or job))

    # The methods below run on the database's thread.

    def _using_reserve(self, job: Callable[[], T], second_try: Callable[[], T]) -> T:
        try:
            return job()
        except sqlite3.OperationalError:
            if self._reserve is None:
                raise
        self._reserve.release()
        try:
            result = second_try()
            with contextlib.suppress(sqlite3.OperationalError):  # The job itself has succeeded.
                self._truncate_log()  # Only this returns the space to the file system.
            return result
        finally:
            with contextlib.suppress(OSError):
                self._reserve.hold()

    def _text(self, tenant: str, kind: str, text_id: str) -> bytes | None:
        row = self._database.execute(
            "SELECT json FROM texts CROSS JOIN turns ON turns.id = turn "
            "WHERE texts.id = ? AND kind = ? AND owner = ? AND expires > ?",
            (text_id, kind, tenant, self._clock()),
        ).fetchone()
        return row[0] if row else None

    def _insert(self, tenant: str, turn: StoredTurn) -> bool:
        self._check_file_is_in_place()
        database = self._database
        parent, earlier_bytes = database.execute(
            "SELECT id, history_bytes FROM turns WHERE id = ? AND owner = ?", (turn.parent, tenant)
        ).fetchone() or (None, 0)
        inputs = turn.inputs if parent == turn.parent else [*turn.history(), *turn.inputs]
        texts = [
            ("response", turn.id, turn.response),
            ("input", None, b",".join(inputs)),
            *(("output", item_id, text) for item_id, text in turn.outputs.items()),
        ]
        response_bytes, *sizes = (len(text) + ENTRY_BYTES + self._padding for *_, text in texts)
        history_bytes = earlier_bytes + sum(sizes)
        total_bytes = history_bytes + response_bytes
        if not can_claim(tenant, total_bytes, self.capacity_bytes, self.held_bytes, self.share_of):
            return False
        if self._reserve is not None:
            try:
                self._reserve.hold(total_bytes)
            except OSError as error:
                raise sqlite3.OperationalError(error.strerror) from None
        expires = self._clock() + KEEP_SECONDS
        with database:
            database.execute(
                "INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?)",
                (turn.id, tenant, parent, expires, response_bytes, sum(sizes), history_bytes),
            )
            database.executemany(
                "INSERT INTO texts VALUES (NULL, ?, ?, ?, ?, zeroblob(?), ?)",
                [
                    (turn.id, kind, text_id, zlib.crc32(text), self._padding, text)
                    for kind, text_id, text in texts
                ],
            )
        self.held_bytes[tenant] += response_bytes + sum(sizes)
        return True

    def _check_file_is_in_place(self) -> None:
        """Raises if the file is gone, since SQLite would keep writing what no restart can read."""
        if self.path and self._opened:
            with contextlib.suppress(OSError):
                now = self.path.stat()
                if (now.st_dev, now.st_ino) == (self._opened.st_dev, self._opened.st_ino):
                    return
            raise sqlite3.OperationalError("the store's file was removed or replaced")

    def _delete(self, tenant: str, response_id: str) -> bool:
        live = "SELECT 1 FROM turns WHERE id = ? AND owner = ? AND expires > ?"
        if not self._database.execute(live, (response_id, tenant, self._clock())).fetchone():
            return False
        with self._database:
            freed_bytes = self._remove(response_id)
        self.held_bytes[tenant] -= freed_bytes
        return True

    def _remove_batch(self, spared: str | None, count: int) -> bool:
        """Removes expired responses, and then evicts. Returns whether there may be more to do."""
        held, evicted = self.held_bytes.copy(), Counter[str]()
        floor_bytes = held.total() - BATCH_BYTES
        expired = "SELECT owner, id FROM turns WHERE expires <= ? LIMIT 1"
        with self._database:
            for _ in range(count):
                victim = self._database.execute(expired, (self._clock(),)).fetchone()
                if victim is None and (victim := self._next_to_evict(held, spared)):
                    evicted[victim[0]] += 1
                if victim is None:
                    break
                held[victim[0]] -= self._remove(victim[1])
                if held.total() < floor_bytes:
                    break
        self.held_bytes = held
        self.evictions.update(evicted)
        return victim is not None

    def _next_to_evict(self, held: Counter[str], spared: str | None) -> tuple[str, str] | None:
        if held.total() <= self.capacity_bytes:
            return None
        oldest = (
            "SELECT id FROM turns WHERE owner = ? AND expires IS NOT NULL AND id IS NOT ? "
            "ORDER BY expires LIMIT 1"
        )
        for tenant in heaviest_first(held, self.share_of):
            if row := self._database.execute(oldest, (tenant, spared)).fetchone():
                return tenant, row[0]
        return None

    def _remove(self, response_id: str) -> int:
        """Removes a response, and the turns that only it still needed. Returns the bytes freed."""
        execute = self._database.execute
        self._log_has_deleted_text = True
        turn = response_id
        sized = execute("SELECT response_bytes FROM turns WHERE id = ?", [turn])
        freed_bytes: int = sized.fetchone()[0]
        execute("DELETE FROM texts WHERE turn = ? AND kind = 'response'", [turn])
        execute("UPDATE turns SET expires = NULL, response_bytes = 0 WHERE id = ?", [turn])
        while unneeded := execute(
            "SELECT parent, item_bytes FROM turns WHERE id = :id AND expires IS NULL "
            "AND NOT EXISTS (SELECT 1 FROM turns WHERE parent = :id)",
            {"id": turn},
        ).fetchone():
            execute("DELETE FROM texts WHERE turn = ?", [turn])
            execute("DELETE FROM turns WHERE id = ?", [turn])
            turn = unneeded[0]
            freed_bytes += int(unneeded[1])
        return freed_bytes

    def _truncate_log(self) -> None:
        if self.path and self._log_has_deleted_text:
            is_busy, *_ = self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            self._log_has_deleted_text = bool(
                is_busy
            )  # A backup is reading, so the next sweep tries again.
