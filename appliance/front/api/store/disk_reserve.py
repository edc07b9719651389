"""Disk space that the response store holds back, so that it can delete when the disk is full."""

import os
import tempfile
from pathlib import Path
from typing import IO

from appliance.front.api.store.database import store_files

# A write puts a conversation's bytes into the log, and its checkpoint puts them into the file.
# Removing the conversation then logs each freed page, and each page that moves to fill a gap.
COPIES = 4
SLACK_BYTES = 64 << 10  # This is for the pages of the indexes.


class DiskReserve:
    """A nameless file beside the store, with room to remove the store's largest conversation.

    SQLite needs free space to delete, since it writes each change to its log first.
    """

    def __init__(self, store_path: Path, largest_bytes: int) -> None:
        path, self._log, *_ = store_files(store_path)
        self._folder = path.parent
        self._largest_bytes = largest_bytes
        self._held_bytes = 0
        self._file: IO[bytes] | None = None

    def hold(self, conversation_bytes: int = 0) -> None:
        """Grows the reserve for a conversation of this size. Raises OSError if the disk is full."""
        largest_bytes = max(self._largest_bytes, conversation_bytes)
        # A checkpoint may add as much to the file as the log holds.
        log_bytes = self._log.stat().st_size if self._log.exists() else 0
        wanted_bytes = COPIES * largest_bytes + log_bytes + SLACK_BYTES
        if wanted_bytes > self._held_bytes:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            descriptor = self._file.fileno()
            try:
                os.posix_fallocate(descriptor, self._held_bytes, wanted_bytes - self._held_bytes)
            except OSError:
                # The call may have allocated a part.
                os.ftruncate(descriptor, self._held_bytes)
                raise
            self._held_bytes = wanted_bytes
        self._largest_bytes = largest_bytes

    def release(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._held_bytes = None, 0
