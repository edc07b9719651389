"""Starts engine processes, and removes their processes and files when they end."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from appliance.config import CandidateKernel, Config
from appliance.front.api.store.database import store_files
from appliance.hub.fingerprint import PinnedModel
from appliance.system.process import is_utf8
from appliance.wire import Launch, Passage, Phase, Spawn

_COMMAND = [sys.executable, "-P", "-u", "-m", "appliance.worker"]
MAX_LINE_BYTES = 64 << 10
_FOLDER_PREFIX = "appliance-ipc-"
_FILES_NEEDED = 3  # two sockets, and the file with which Python tests its temp folder
# The engine gets no other variable, so a hub token or a cloud credential cannot reach it.
_PASSED_NAMES = {"HOME", "LANG", "PATH", "TZ", "GLIBC_TUNABLES", "LD_LIBRARY_PATH", "LD_PRELOAD"}
_PASSED_PREFIXES = ("CUBLAS", "CUDA_", "LC_", "MALLOC_", "NVIDIA_", "PYTHON", "PYTORCH_", "TORCH_")
# Our own kernels do the work, so no library may compile code or keep its threads spinning long.
ENGINE_SETTINGS = {
    "TORCH_DISABLE_NATIVE_JIT": "1",
    "OPENBLAS_NUM_THREADS": "1",  # numpy would start its threads on import
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "5000",  # about 0.2 ms, the gap between the vision encoder's operators
    "KMP_BLOCKTIME": "0",
    "TOKENIZERS_PARALLELISM": "false",
}


def launch_of(config: Config, folder: Path, draft_folder: Path | None) -> Launch:
    draft = str(draft_folder) if draft_folder else None
    return Launch(str(folder), config.model, config.engine, config.cache, draft)


def unusable_folder(folder: object, reason: str | None) -> OSError:
    """This is not a ConfigError, because a full disk may have room at the next start."""
    return OSError(
        f"cannot write to the runtime folder {folder}: {reason}; "
        "make room there, or set RUNTIME_DIRECTORY to a writable folder"
    )


class EngineProcess:
    """One engine process. Its standard output and standard error are read from `output`.

    Its standard input is a socket that carries lines of JSON in both directions during its start.
    """

    def __init__(self, spawn: Spawn) -> None:
        self.spawn = spawn
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES)
        }
        environment |= ENGINE_SETTINGS | {"TMPDIR": spawn.runtime_folder}
        environment.setdefault("CUDA_CACHE_PATH", f"{spawn.runtime_folder}/cuda")
        self.output, output_end = os.pipe()
        os.set_blocking(self.output, False)
        self.phase = Phase("loading its libraries")
        self.startup, standard_input = socket.socketpair()
        self._partial_line = b""
        self._intake = os.memfd_create("intake")
        with standard_input:
            self.process = subprocess.Popen(
                _COMMAND,
                stdin=standard_input.fileno(),
                stdout=output_end,
                stderr=output_end,
                pass_fds=[self._intake],
                env=environment,
                cwd=None if _has_working_folder() else spawn.runtime_folder,
                process_group=0,  # a terminal's Ctrl-C is for the front, which drains first
            )
        os.close(output_end)
        self.send(replace(spawn, intake_descriptor=self._intake))

    def send(self, message: Spawn | Sequence[Passage]) -> None:
        with contextlib.suppress(OSError):  # the engine's exit is noticed elsewhere
            self.startup.sendall(msgspec.json.encode(message) + b"\n")

    def read_phase(self) -> bool:
        """Updates `phase`, and returns whether the engine has announced one since the last call."""
        data = self._partial_line
        with contextlib.suppress(BlockingIOError, ConnectionError):
            data += self.startup.recv(1 << 20, socket.MSG_DONTWAIT)
        *lines, rest = data.split(b"\n")
        self._partial_line = rest[-MAX_LINE_BYTES:]
        # After a line that does not decode, the phase before it runs into its deadline.
        with contextlib.suppress(IndexError, msgspec.DecodeError, UnicodeDecodeError):
            self.phase = msgspec.json.decode(lines[-1], type=Phase)
            return True
        return False

    def first_unread_id(self) -> int:
        """Returns the lowest request id that the engine has not begun to read."""
        return int.from_bytes(os.pread(self._intake, 8, 0))

    def close(self) -> None:
        """Frees the descriptors of a process that has ended, and notes its last phase."""
        self.read_phase()
        self.startup.close()
        os.close(self._intake)
        os.close(self.output)

    def kill(self) -> None:
        """Ends the process and its descendants, which share its process group."""
        if self.process.returncode is None:  # once it is reaped, its id may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


class Launcher:
    """Owns the runtime folder and the newest child. Use it from the main thread only.

    The kernel kills a child when the thread that started it ends.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._count = 0
        self.child: EngineProcess | None = None
        self.safe_mode = False  # once it is set, every later child starts in safe mode
        base = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]
        base = base or os.environ.get("XDG_RUNTIME_DIR", "")
        try:
            self._parent = os.path.realpath(base or tempfile.gettempdir())
            if not is_utf8(self._parent):
                raise OSError(errno.EILSEQ, "its path or the locale is not UTF-8")
            self._make_folder()
        except OSError as error:
            raise unusable_folder(base or "in the temp folder", error.strerror) from None
        for other in self.folder.parent.glob(f"{_FOLDER_PREFIX}*"):
            _remove_if_abandoned(other)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.child:
            self.child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
                self.child.process.wait(10)
            self.child.startup.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self.folder_descriptor)

    def start(self, model: PinnedModel) -> EngineProcess:
        """Each child gets sockets of its own, so nothing meant for a dead one can reach it."""
        self._count += 1
        try:
            self._prepare_folder()
        except OSError as error:
            raise unusable_folder(self.folder, error.strerror) from None
        secret_files = [self._config.auth.keys_file, self._config.server.tls_key]
        if store_path := self._config.responses.store_path:
            secret_files += map(str, store_files(Path(store_path)))
        launch = launch_of(self._config, model.folder, model.draft_folder)
        self.child = EngineProcess(
            Spawn(
                replace(launch, safe_mode=self.safe_mode),
                parent_pid=os.getpid(),
                runtime_folder=str(self.folder),
                inbox=f"requests-{self._count}",
                outbox=f"reports-{self._count}",
                secret_files=tuple(path for path in secret_files if path),
            )
        )
        return self.child

    def disable_kernel(self, name: CandidateKernel | None) -> bool:
        """Keeps all later children from using a kernel. Returns False if that changes nothing."""
        engine = self._config.engine
        if name is None or name in engine.disabled_kernels:
            return False
        engine = replace(engine, disabled_kernels=(*engine.disabled_kernels, name))
        self._config = replace(self._config, engine=engine)
        return True

    def _make_folder(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=self._parent))
        self.folder_descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self.folder_descriptor, fcntl.LOCK_EX)
        (self.folder / "locked").touch()

    def _prepare_folder(self) -> None:
        """Replaces a folder that a cleaner of temp files has removed, and checks for room."""
        try:
            is_ours = os.path.samestat(self.folder.lstat(), os.fstat(self.folder_descriptor))
        except FileNotFoundError:
            is_ours = False
        if not is_ours:
            stale = self.folder_descriptor
            Path(self._parent).mkdir(0o700, exist_ok=True)
            self._make_folder()
            os.close(stale)
        with contextlib.ExitStack() as probes:
            for _ in range(_FILES_NEEDED):
                probe = probes.enter_context(tempfile.TemporaryFile(dir=self.folder, buffering=0))
                probe.write(b"\0")


def _has_working_folder() -> bool:
    """An upgrade may delete the working folder, and torch's MKL cannot load without one."""
    try:
        Path.cwd()
    except FileNotFoundError:
        return False
    return True


def _remove_if_abandoned(folder: Path) -> None:
    """Removes the folder of a server that was killed. A running server holds its folder's lock."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            # Without the marker, its server may be just about to take the lock.
            if os.fstat(descriptor).st_uid == os.geteuid() and (folder / "locked").exists():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)
