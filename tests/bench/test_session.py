"""Runs the whole of `appliance bench`, on the CPU and on the emulated GPU."""

import gc
import json
import shutil
import socket
import subprocess

import pytest
import torch

from appliance.bench import suite
from appliance.bench.report import TITLES, render
from appliance.bench.session import run_bench
from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.wire import Launch
from tests.cuda.double import EmulatedGpu
from tests.support.serving import COMMAND, KEY, Server

pytestmark = pytest.mark.slow


def test_the_report_has_five_results_and_nothing_private(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "project-nightjar")
    with Server(folder, model={"names": ["nightjar-v2"], "max_context": 256}) as server:
        command = [*COMMAND, "bench", "--config", server.config_file, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert {result["name"] for result in results} == TITLES.keys()
    assert all(result["measured"] > 0 and result["limit"] > 0 for result in results)
    private = ("nightjar", KEY, str(tmp_path), f'"{socket.gethostname()}"')
    assert [text for text in private if text in done.stdout + done.stderr] == []


def test_a_dry_run_on_the_emulated_gpu(tiny_model, monkeypatch):
    monkeypatch.setattr(suite, "RUN_SECONDS", 0.001)
    monkeypatch.setattr(suite, "MAX_RUNS", 1)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    model = ModelConfig("tiny", max_context=128, sanity_check=False)
    engine = EngineConfig("cuda", max_running=2, max_batch_tokens=96)
    launch = Launch(str(tiny_model), model, engine, CacheConfig(16), safe_mode=True)
    threads = torch.get_num_threads()
    with EmulatedGpu():
        report = run_bench(launch, [], announce=print)
    torch.set_num_threads(threads)
    assert all(isinstance(result, suite.BenchResult) for result in report.results)
    assert all(text in render(report) for text in ("Emulated GPU", "in 8 bits", *TITLES.values()))
