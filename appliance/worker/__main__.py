"""The engine process: it arranges to die with the front, confines itself, boots and serves."""

import atexit
import contextlib
import faulthandler
import gc
import json
import logging
import signal
import sys
import traceback
from pathlib import Path

from appliance.errors import ConfigError
from appliance.system.process import die_with_parent, forbid_core_dumps, set_title
from appliance.system.sandbox import confine
from appliance.wire import Failed, Spawn
from appliance.worker.channel import Channel
from appliance.worker.startup import FrontSocket

_MAX_MESSAGE_CHARACTERS = 1000

_log = logging.getLogger("appliance.worker")


class _JsonFormatter(logging.Formatter):
    """Writes a record and its `extra` fields as one line, which the front copies to its log."""

    _STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in self._STANDARD}
        if record.name.startswith("appliance"):
            fields["event"] = record.getMessage()
        else:
            fields |= {"event": "library_message", "logger": record.name}
            fields["text"] = record.getMessage().strip()[:_MAX_MESSAGE_CHARACTERS]
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])
            fields["error_type"] = record.exc_info[0].__qualname__
            fields["stack"] = [f"{f.filename}:{f.lineno} {f.name}" for f in frames][-30:]
        return json.dumps({**fields, "level": record.levelname.lower()}, default=str)


def main() -> int:
    front = FrontSocket()
    spawn = front.spawn
    die_with_parent(spawn.parent_pid)
    _prepare_process()
    atexit.register(_clean_up, spawn)
    launch = spawn.launch
    channel = None
    try:
        if launch.engine.sandbox:
            models = [Path(folder) for folder in (launch.folder, launch.draft_folder) if folder]
            required = launch.engine.sandbox is True
            confine(models, Path(spawn.runtime_folder), spawn.secret_files, required)
        channel = Channel(spawn)
        from appliance.worker.boot import boot  # Importing torch may start threads.

        passages = front.passages if launch.model.sanity_check else None
        engine, ready = boot(launch, front.announce, passages)
        gc.freeze()  # Otherwise a full collection would stall a step on all of torch's objects.
        channel.send(ready)
        heartbeat_seconds = min(1, launch.engine.stall_seconds / 4)
        channel.serve(engine, heartbeat_seconds, engine.device.report_seconds)
    except Exception as error:
        bad_config = isinstance(error, ConfigError)
        message = str(error) if bad_config else f"{type(error).__name__}: {error}"
        if not bad_config:
            _log.exception("engine_crashed")
        channel = channel or Channel(spawn)
        line = " ".join(message.encode(errors="replace").decode().split())
        channel.send(Failed(line[:_MAX_MESSAGE_CHARACTERS], bad_config))
        channel.close()
    return 1


def _prepare_process() -> None:
    set_title("appliance-engine")
    forbid_core_dumps()
    faulthandler.enable()
    # Under memory pressure the kernel should pick the process that can be restarted.
    with contextlib.suppress(OSError):
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 500)))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Only the front reloads.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The front's signal mask is inherited.
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("appliance").setLevel(logging.INFO)
    logging.captureWarnings(True)


def _clean_up(spawn: Spawn) -> None:
    """Ends this process's descendants and removes its sockets. The front does so after a kill."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    for name in (spawn.inbox, spawn.outbox):
        Path(spawn.runtime_folder, name).unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(main())
