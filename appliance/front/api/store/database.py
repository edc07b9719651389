"""The format of the response store, and the opening of its file. docs/store.md describes both."""

import contextlib
import fcntl
import os
import sqlite3
import stat
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from appliance.errors import ConfigError

FORMAT_VERSION = 1
APPLICATION_ID = b"aplr"
# SQLite zeroes what is deleted, but leaves stray copies of rows that it moves between pages. It
# never moves the part of a row beyond one page, so each text in a file follows a page of padding.
PAGE_BYTES = 1024
_MAGIC = b"SQLite format 3\0"
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE turns (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    parent TEXT,
    expires REAL,
    response_bytes INTEGER NOT NULL,
    item_bytes INTEGER NOT NULL,
    history_bytes INTEGER NOT NULL
);
CREATE INDEX turns_by_parent ON turns (parent) WHERE parent IS NOT NULL;
CREATE INDEX turns_by_expiry ON turns (expires) WHERE expires IS NOT NULL;
CREATE INDEX turns_by_owner ON turns (owner, expires) WHERE expires IS NOT NULL;
CREATE TABLE texts (
    position INTEGER PRIMARY KEY,
    turn TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT,
    crc32 INTEGER NOT NULL,
    padding BLOB NOT NULL,
    json BLOB NOT NULL
);
CREATE INDEX texts_by_turn ON texts (turn, kind);
CREATE INDEX texts_by_id ON texts (id) WHERE id IS NOT NULL;
"""
_ADVICE = "it is left as it is: restore it from a backup, or move it away to start an empty store"
_STALE_LOG_SUFFIX = "-wal.stale"
_DAMAGE_CODES = (0, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)  # Our own checks give 0.
_WAL_MODE = 2  # Byte 18 of the file's header has this value in WAL mode.


class _DamagedError(ConfigError):
    pass


@contextlib.contextmanager
def open_database(path: Path | None) -> Iterator[sqlite3.Connection]:
    """Opens the store in memory, or in a file that it locks against other servers."""
    if path is None:
        with contextlib.closing(_connect(":memory:")) as database:
            database.executescript(_SCHEMA)
            yield database
        return
    path = Path(os.path.realpath(path))
    _check_place(path)
    # Closing any descriptor of the file drops SQLite's locks, so this one outlasts the connection.
    with open(
        path, "r+b", 0, opener=lambda p, flags: os.open(p, flags | os.O_CREAT, 0o600)
    ) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # This is not a ConfigError, since the file may be free at the next start.
            raise OSError(f"{_named(path)} is in use by another server") from None
        count, has_stale_log = _inspect(path)
        with contextlib.ExitStack() as stack:
            try:
                for own in filter(Path.exists, store_files(path)):
                    own.chmod(0o600)  # SQLite gives new side files the main file's mode.
                if has_stale_log:
                    _set_log_aside(path)
                if count is None:
                    _create(file.fileno(), path)
                database = stack.enter_context(contextlib.closing(_connect(path.as_uri())))
                if database.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                    raise OSError("its file system has no shared memory for a write-ahead log")
                database.execute("PRAGMA synchronous = FULL")
            except (OSError, sqlite3.Error) as error:
                raise OSError(f"cannot write {_named(path)}: {error}") from None
            yield database


def store_files(path: Path) -> list[Path]:
    """Returns the file, its write-ahead log, and the other files that may lie beside it."""
    real = os.path.realpath(path)
    return [Path(real + suffix) for suffix in ("", "-wal", "-shm", "-journal", _STALE_LOG_SUFFIX)]


def check_file(path: Path) -> int | None:
    """Checks the whole store without changing it. Counts its responses, or returns None if new."""
    return _inspect(path)[0]


def check_header(path: Path) -> bytes | None:
    """Makes the quick checks. Returns the file's header, or None if the store is new."""
    path, log, *_ = store_files(path)
    _check_place(path)
    if not _has_content(path):
        if _has_content(log):
            raise ConfigError(f"{_named(path)} is empty or missing, but {log} is not; {_ADVICE}")
        return None
    with path.open("rb") as file:
        header = file.read(72)
    if not header.startswith(_MAGIC) or header[68:] != APPLICATION_ID:
        raise ConfigError(f"{_named(path)} is damaged, or is not a response store; {_ADVICE}")
    return header


def _inspect(path: Path) -> tuple[int | None, bool]:
    """Returns the count of responses, and whether the write-ahead log belongs to another file.

    A killed server leaves its log behind. If a backup then replaces the file, SQLite would still
    apply that log to it, since a log does not say which file it was written for.
    """
    path, log, *_ = store_files(path)
    if (header := check_header(path)) is None:
        return None, False
    # `VACUUM INTO` writes a copy that is not in WAL mode, and so cannot have a log of its own.
    if log.exists() and header[18] == _WAL_MODE:
        # A damaged log is only cut short, since its frames have checksums. So if a log corrupts a
        # sound file, it belongs to another file.
        with contextlib.suppress(_DamagedError):
            return _check_database(path, "mode=ro"), False
    return _check_database(path, "immutable=1"), _has_content(log)  # This mode ignores the log.


def _check_database(path: Path, options: str) -> int:
    try:
        with contextlib.closing(_connect(f"{path.as_uri()}?{options}")) as database:
            database.execute("PRAGMA busy_timeout = 5000")  # A server may be writing to it.
            return _check_contents(database, path)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise OSError(f"cannot read {_named(path)}: {error}; is its disk full?") from None
        kind = _DamagedError if code in _DAMAGE_CODES else ConfigError
        raise kind(f"{_named(path)} is damaged ({error}); {_ADVICE}") from None


def _set_log_aside(path: Path) -> None:
    """Renames a stale log. It is kept, since it holds the replaced file's last responses."""
    import structlog  # This is imported late, so that the launcher starts the engine sooner.

    _, log, index, *_ = store_files(path)
    index.unlink(missing_ok=True)
    kept = log.replace(f"{path}{_STALE_LOG_SUFFIX}")
    advice = "it belongs to the file that this store has replaced; delete it unless you need that"
    structlog.get_logger().warning("store_log_set_aside", path=str(kept), advice=advice)


def _check_contents(database: sqlite3.Connection, path: Path) -> int:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{_named(path)} has format version {version}, and this release reads "
            f"{FORMAT_VERSION}; run the newer release that wrote it, or move it away"
        )
    (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    for checksum, text in database.execute("SELECT crc32, CAST(json AS BLOB) FROM texts"):
        if checksum != zlib.crc32(text):
            raise sqlite3.DatabaseError("a text does not match its checksum")
    count: int = database.execute("SELECT count(expires) FROM turns").fetchone()[0]
    return count


def _check_place(path: Path) -> None:
    may = partial(os.access, effective_ids=True)
    if not may(path.parent, os.W_OK | os.X_OK) or not path.parent.is_dir():
        raise ConfigError(f"{_named(path)} needs the folder {path.parent} to exist and be writable")
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode) or not may(path, os.R_OK | os.W_OK):
            raise ConfigError(f"{_named(path)} is not a file that this user can read and write")


def _create(descriptor: int, path: Path) -> None:
    """Creates the store in one write, so that a kill leaves an empty file or a whole store."""
    with contextlib.closing(_connect(":memory:")) as database:
        database.executescript(f"PRAGMA page_size = {PAGE_BYTES};{_SCHEMA}")
        image = database.serialize()
    if os.write(descriptor, image) < len(image):
        os.ftruncate(descriptor, 0)
        raise OSError("its disk is full")
    os.fsync(descriptor)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _connect(address: str) -> sqlite3.Connection:
    database = sqlite3.connect(address, timeout=0, uri=True, check_same_thread=False)
    database.execute("PRAGMA secure_delete = ON")
    database.execute("PRAGMA temp_store = MEMORY")
    return database


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _named(path: Path) -> str:
    return f"{path} (responses.store_path)"
