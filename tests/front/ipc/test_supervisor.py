"""Tests the supervisor with real processes and sockets, and a script in place of the model."""

import asyncio
import json
import os
import resource
import shutil
import sys

import msgspec
import pytest
import structlog

from appliance.config import Config
from appliance.errors import ConfigError
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.ipc import launcher, supervisor
from appliance.front.ipc.engine_client import EngineClient
from appliance.front.ipc.supervisor import EngineError, Supervisor
from appliance.front.telemetry.metrics import Metrics
from appliance.hub.fingerprint import PinnedModel
from appliance.wire import Passage, Request

pytestmark = pytest.mark.slow

# This runs the real entry point, sandbox and loop, with an engine that does what the prompt says.
WORKER = """
import logging, os, signal, sys, time, types, warnings
from msgspec.structs import replace
from appliance.capacity.devices import CUDA
from appliance.errors import ConfigError
from appliance.wire import Output, Passage, Phase, Ready, Report, Request, Stats

class Engine:
    request = None
    device = CUDA
    busy = property(lambda self: self.request is not None)

    def receive(self, message):
        self.request = message if isinstance(message, Request) else None

    def step(self):
        request = self.request
        if request is None:
            return Report([], Stats())
        order = bytes(request.prompt)
        if order == b"crash":
            raise RuntimeError("the device is lost")
        if order == b"segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if order == b"hang":
            time.sleep(600)
        if order == b"spin":
            return Report([], Stats(), progressed=False)
        if order == b"babble":
            return Report([], "no stats")
        self.request = None
        if order.startswith(b"read "):
            try:
                open(os.path.join(self.folder, order[5:].decode())).close()
            except OSError:
                return Report([Output(request.id, [1], finish="length")], Stats())
        return Report([Output(request.id, [1], finish="stop")], Stats())

def end_by(way):
    if way == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    while way == "spin":
        pass
    if way == "config":
        raise ConfigError("it cannot be served")
    raise RuntimeError("an illegal memory access")

def start_on_a_gpu(launch, announce, where, way, *how_often):
    # It fails in one phase. In safe mode it does so only if that is to happen "always".
    phases = {name: Phase(name) for name in ("warming", "loading")}
    for kernel in () if launch.safe_mode else ("streamed_matvec", "pipelined_matmul", "fp8_matmul"):
        if kernel not in launch.engine.disabled_kernels or how_often:
            phases[kernel] = Phase("trial" if kernel != "pipelined_matmul" else "other", kernel)
    phases["checking"] = Phase("checking", checks_answers=True)
    for phase in phases.values():
        announce(replace(phase, has_safe_mode=not launch.safe_mode))
        if phase.name == where and (how_often or not launch.safe_mode):
            end_by(way)

def boot(launch, announce, passages):
    logging.getLogger("appliance.boot").info("booting", extra={"step": 1})
    warnings.warn("careful")
    os.write(2, b"native noise \\xff\\n")
    if launch.model.source == "bad":
        raise ConfigError("it does not fit")
    if launch.model.source == "exit":
        os._exit(3)
    if launch.model.source == "hang":
        time.sleep(600)
    if launch.model.source == "slow":
        time.sleep(1)
    if launch.model.source == "steady":
        for _ in range(3):
            announce(Phase("loading"))
            time.sleep(1.1)
    if launch.model.source == "checked":
        announce(Phase("checking", checks_answers=True))
        assert passages() == [Passage([1], [2, 3])]
    if launch.model.source.startswith("gpu"):
        start_on_a_gpu(launch, announce, *launch.model.source.split()[1:])
    Engine.folder = launch.folder
    return Engine(), Ready("cpu", "reference", 64, 64, 0)

sys.modules["appliance.worker.boot"] = types.SimpleNamespace(boot=boot)
from appliance.worker.__main__ import main
sys.exit(main())
"""


@pytest.fixture
def supervise(tmp_path, tmp_path_factory, monkeypatch):
    """Runs `scenario(ask)` beside a supervisor. `supervise.log` is what was logged."""
    monkeypatch.setattr(launcher, "_COMMAND", [sys.executable, "-c", WORKER])
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "MAX_FAILED_STARTS", 3)
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path))

    async def together(scenario, config, owner):
        metrics = Metrics("0", "toy")
        run.metrics = metrics.engine
        engine_client = EngineClient(config, metrics)

        async def ask(order, **fields):
            while True:
                try:
                    request = Request(0, list(order), 1, **fields)
                    generation = engine_client.submit([request], HttpCall())
                    break
                except ApiError:
                    await asyncio.sleep(0.01)
            try:
                return (await generation.read())[0].finish
            except ApiError as error:
                return error.code

        run.keeper = keeper = Supervisor(
            config.engine, owner, engine_client, run.metrics, lambda: None
        )
        tasks = [
            asyncio.create_task(work) for work in (keeper.run(PinnedModel(run.link)), scenario(ask))
        ]
        done, _ = await asyncio.wait(tasks, timeout=120, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return done.pop().result()

    def run(scenario=lambda _: asyncio.sleep(600), source="good", **engine):
        tables = {"model": {"source": source}, "auth": {"keys_file": "/absent"}} | run.tables
        config = msgspec.convert({**tables, "engine": {"sandbox": "auto", **engine}}, Config)
        with launcher.Launcher(config) as owner, structlog.testing.capture_logs() as run.log:
            return asyncio.run(together(scenario, config, owner))

    run.model = tmp_path_factory.mktemp("model")
    (run.model / "model.safetensors").write_text("first")
    run.link = tmp_path_factory.mktemp("links") / "current"
    run.link.symlink_to(run.model)
    run.tables = {}
    yield run
    assert not any(tmp_path.iterdir())


def failures(log):
    return [line["error"] for line in log if line["event"] == "engine_failed"]


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (b"crash", "RuntimeError: the device is lost"),
        (b"segfault", "signal 11"),
        (b"hang", "engine.stall_seconds"),
        (b"spin", "engine.stall_seconds"),
        (b"babble", "does not decode"),
    ],
)
def test_a_failed_engine_is_replaced_and_the_request_is_not_replayed(supervise, order, cause):
    async def scenario(ask):
        return [await ask(order), await ask(b"fine")]

    stall_seconds = 1 if "stall" in cause else 60
    assert supervise(scenario, stall_seconds=stall_seconds) == ["engine_error", "stop"]
    assert cause in failures(supervise.log)[0]


def test_an_idle_engine_is_not_taken_for_a_hung_one(supervise):
    async def scenario(ask):
        await ask(b"fine")
        await asyncio.sleep(2)

    supervise(scenario, stall_seconds=1.5)
    assert not failures(supervise.log)


def test_a_request_that_the_engine_would_refuse_never_reaches_it(supervise):
    async def scenario(ask):
        with pytest.raises(msgspec.ValidationError):
            await ask(b"fine", priority=1 << 40)
        return await ask(b"fine")

    assert supervise(scenario) == "stop"
    assert not failures(supervise.log)


def test_a_crash_loop_backs_off_and_gives_up_but_work_in_between_is_no_loop(supervise):
    async def scenario(ask):
        for order in (b"crash", b"crash", b"fine", *[b"crash"] * 9):
            await ask(order)

    with pytest.raises(EngineError, match="3 times in a row: RuntimeError"):
        supervise(scenario)
    waits = [line["restart_seconds"] for line in supervise.log if line["event"] == "engine_failed"]
    assert waits == [0.01, 0.02, 0.04, 0.08, 0.16]


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("bad", ConfigError, "^it does not fit$"),
        ("exit", EngineError, "status 3.*engine.sandbox"),
        ("hang", EngineError, "no progress"),
    ],
)
def test_a_failed_start_is_not_tried_again(supervise, monkeypatch, source, kind, cause):
    monkeypatch.setattr(supervisor, "MIN_START_STALL_SECONDS", 0)
    with pytest.raises(kind, match=cause):
        supervise(source=source, stall_seconds=1.5 if source == "hang" else 60)
    said = [line for line in supervise.log if line["event"] != "sandbox_incomplete"]
    assert [line["event"] for line in said] == ["booting", "library_message", "output"]
    assert {line["process"] for line in said} == {"engine"}
    assert (said[0]["step"], "careful" in json.dumps(said[1])) == (1, True)


def test_a_restart_keeps_to_the_folder_that_a_link_led_to(supervise, tmp_path_factory):
    async def scenario(ask):
        await ask(b"fine")
        supervise.link.unlink()
        supervise.link.symlink_to(tmp_path_factory.mktemp("next"))
        (supervise.model / "notes.txt").touch()
        await ask(b"crash")
        return await ask(b"read model.safetensors")

    assert supervise(scenario) == "stop"


def rewrite_in_place(weights):
    before = weights.stat()
    weights.write_text("other")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap(weights):
    shutil.copy2(weights, weights.with_name("new")).replace(weights)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (rewrite_in_place, "model.safetensors was changed"),
        (swap, "model.safetensors was changed"),
        (lambda weights: shutil.rmtree(weights.parent), "model.safetensors was removed"),
        (lambda weights: weights.with_name("config.json").touch(), "config.json was added"),
    ],
)
def test_no_engine_is_restarted_on_changed_files(supervise, change, cause):
    async def scenario(ask):
        await ask(b"fine")
        change(supervise.model / "model.safetensors")
        await ask(b"crash")
        await ask(b"fine")

    with pytest.raises(OSError, match=cause):
        supervise(scenario)


def test_an_engine_never_serves_files_that_changed_while_it_loaded(supervise):
    async def scenario(ask):
        await asyncio.sleep(0.1)
        rewrite_in_place(supervise.model / "model.safetensors")
        await ask(b"fine")

    with pytest.raises(OSError, match="was changed after the server started"):
        supervise(scenario, source="slow")
    assert not [line for line in supervise.log if line["event"] == "engine_ready"]


def test_the_engine_cannot_read_a_store_even_in_the_models_folder(supervise):
    names = ["responses.db", "responses.db-wal", "model.safetensors"]
    for name in names:
        (supervise.model / name).touch()
    supervise.tables = {"responses": {"store_path": str(supervise.link / names[0])}}

    async def scenario(ask):
        return [await ask(b"read " + name.encode()) for name in names]

    finishes = supervise(scenario)
    if any(line.get("missing") == "Landlock" for line in supervise.log):
        pytest.skip("this kernel has no Landlock")
    assert finishes == ["length", "length", "stop"]


def test_a_removed_runtime_folder_is_made_again(supervise, tmp_path):
    async def scenario(ask):
        await ask(b"fine")
        shutil.rmtree(tmp_path)
        return [await ask(b"crash"), await ask(b"fine")]

    assert supervise(scenario) == ["engine_error", "stop"]


def test_a_full_runtime_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path))
    config = msgspec.convert({"model": {"source": "m"}, "auth": {"keys_file": "k"}}, Config)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with launcher.Launcher(config) as owner:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            with pytest.raises(OSError, match=f"runtime folder {owner.folder}: File too large"):
                owner.start(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("end", "cause"),
    [("error", "illegal memory access"), ("segfault", "signal 11"), ("spin", "no progress")],
)
def test_a_kernel_that_fails_its_trial_is_left_out_of_every_later_engine(
    supervise, monkeypatch, end, cause
):
    monkeypatch.setattr(supervisor, "MIN_START_STALL_SECONDS", 2)

    async def scenario(ask):
        return [await ask(b"hello"), await ask(b"crash"), await ask(b"hello")]

    assert supervise(scenario, f"gpu trial {end}", stall_seconds=2) == [
        "stop",
        "engine_error",
        "stop",
    ]
    warnings = [line for line in supervise.log if line["event"] == "kernel_disabled"]
    assert [line["kernel"] for line in warnings] == ["streamed_matvec", "fp8_matmul"]
    assert all(line["log_level"] == "warning" and cause in line["error"] for line in warnings)


def events(log, *names):
    return [line["event"] for line in log if line["event"] in names]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("warming error", "illegal memory access"),
        ("loading segfault", "signal 11"),
        ("warming spin", "no progress"),
        ("checking config", "cannot be served"),
    ],
)
def test_a_gpu_that_fails_outside_a_trial_starts_in_safe_mode(
    supervise, monkeypatch, failure, cause
):
    if "spin" in failure:  # it is busy, so only the phase's deadline can end it
        monkeypatch.setattr(supervisor, "MIN_PHASE_SECONDS", 4)
        monkeypatch.setattr(supervisor, "PHASE_STALLS", 0)
    assert supervise(lambda ask: ask(b"hello"), f"gpu {failure}") == "stop"
    (warning,) = (line for line in supervise.log if line["event"] == "safe_mode")
    assert cause in warning["error"]
    assert supervise.metrics.safe_mode
    assert not events(supervise.log, "kernel_disabled", "engine_failed")


@pytest.mark.parametrize(("source", "is_safe"), [("gpu nowhere error", True), ("good", False)])
def test_a_death_in_service_puts_a_gpu_into_safe_mode(supervise, source, is_safe):
    async def scenario(ask):
        await ask(b"fine")
        assert not supervise.metrics.safe_mode
        for order in (b"crash", b"fine", b"crash", b"fine"):
            await ask(order)

    supervise(scenario, source)
    assert supervise.metrics.safe_mode == is_safe
    assert events(supervise.log, "safe_mode") == ["safe_mode"] * is_safe


@pytest.mark.parametrize(
    ("failure", "kind", "message", "expected"),
    [
        ("checking config always", ConfigError, "cannot be served", ["safe_mode"]),
        ("warming error always", EngineError, "while warming: .*access$", ["safe_mode"]),
        ("loading config", ConfigError, "cannot be served", []),
    ],
)
def test_what_safe_mode_cannot_mend_stops_the_start(supervise, failure, kind, message, expected):
    with pytest.raises(kind, match=message):
        supervise(source=f"gpu {failure}")
    assert events(supervise.log, "safe_mode", "kernel_disabled") == expected


def test_an_engine_that_keeps_trying_a_disabled_kernel_is_not_started_for_ever(supervise):
    assert supervise(lambda ask: ask(b"hello"), "gpu trial error always") == "stop"
    assert events(supervise.log, "safe_mode", "kernel_disabled") == ["kernel_disabled", "safe_mode"]


def test_progress_within_a_phase_renews_its_deadline(supervise, monkeypatch):
    async def scenario(ask):
        while not events(supervise.log, "booting"):
            await asyncio.sleep(0.01)
        monkeypatch.setattr(supervisor, "MIN_PHASE_SECONDS", 3)
        return await ask(b"hello")

    monkeypatch.setattr(supervisor, "PHASE_STALLS", 0)
    assert supervise(scenario, "steady") == "stop"


def test_every_engine_gets_the_passages_however_late_they_come(supervise, monkeypatch):
    async def scenario(ask):
        while not events(supervise.log, "booting"):
            await asyncio.sleep(0.01)
        monkeypatch.setattr(supervisor, "MIN_START_STALL_SECONDS", 0)
        await asyncio.sleep(2.5)
        monkeypatch.setattr(supervisor, "MIN_START_STALL_SECONDS", 10)
        supervise.keeper.check_with([Passage([1], [2, 3])])
        await ask(b"crash")
        return await ask(b"hello")

    assert supervise(scenario, "checked", stall_seconds=1.5) == "stop"
    assert len(failures(supervise.log)) == 1
