"""Tests the command line, and the output and exit statuses of `start` and `check`."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from urllib.parse import urlsplit

import pytest

from appliance.cli import main
from appliance.commands.config_file import load_config
from appliance.hub import source
from tests.support.serving import COMMAND, SMALL_MODEL, SMALL_REVISION, Client, Server


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def cut(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


def only_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "tables", "cause"),
    [
        (shutil.rmtree, {}, "model.source"),
        (cut, {}, "model.safetensors"),
        (only_pickle, {}, "pickle"),
        (None, {"server": {"prot": 1}}, "server.port"),
        (None, {"responses": {"store_path": "keys"}}, "not a response store"),
        (None, {"auth": {"keys_file": "/absent/keys"}}, "/absent/keys"),
    ],
)
def test_a_bad_start_is_status_78_and_one_line(model, damage, tables, cause):
    if damage:
        damage(model)
    with Server(model, **tables) as server:
        assert server.launch().process.wait(120) == 78
        (line,) = server.log.splitlines()
        assert cause in json.loads(line)["error"]
        assert not any(server.runtime.iterdir())


@pytest.mark.parametrize("name", ["absent", os.fsdecode(b"caf\xe9")], ids=["absent", "latin-1"])
def test_an_unusable_runtime_folder_is_status_1_and_named(tiny_model, tmp_path, name):
    if name != "absent":
        (tmp_path / name).mkdir()
    with Server(tiny_model) as server:
        server.launch(env={"RUNTIME_DIRECTORY": str(tmp_path / name)})
        assert server.process.wait(120) == 1
        assert "RUNTIME_DIRECTORY" in server.logged("fatal")[0]["error"]
    assert not any(tmp_path.glob("*/*"))


@pytest.mark.parametrize("arguments", [[], ["serve"], ["start"], ["start", "--config=c", "-x"]])
def test_a_mistake_on_the_command_line_is_status_1(arguments, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        main(arguments)
    assert "usage: appliance" in capsys.readouterr().err


def test_a_path_that_the_locale_cannot_spell_is_status_78():
    with Server("/srv/mod\u00e8le") as server:
        assert server.launch(env={"LC_ALL": "C", "PYTHONUTF8": "0"}).process.wait(120) == 78
        assert "UTF-8" in server.logged("fatal")[0]["error"]


def test_a_start_verifies_checksums_before_it_loads(model):
    (model / "SHA256SUMS").write_text("".join(f"{'0' * 64}  {p.name}\n" for p in model.iterdir()))
    with Server(model, model={"verify": True}) as server:
        assert server.launch().process.wait(120) == 78
        assert "checksum" in server.logged("fatal")[0]["error"]
        assert '"engine"' not in server.log


def test_check_passes_a_good_setup(tiny_model, capsys):
    with Server(tiny_model) as server:
        assert main(["check", "--config", str(server.config_file)]) == 0
    output = capsys.readouterr().out
    assert all(line in output for line in ("4,096 of 4,096 tokens", "tool format", "memory only"))


def test_check_reads_the_store_and_the_policy_and_changes_nothing(tiny_model, capsys):
    tables = {"responses": {"store_path": "store.db"}, "policy.keys.frist": {"lenient": True}}
    with Server(tiny_model, **tables) as server:
        command = ["check", "--config", str(server.config_file)]
        assert main(command) == 0
        assert "[policy.keys.frist] names no key" in capsys.readouterr().out
        assert not (server.folder / "store.db").exists()
        (server.folder / "store.db").write_text("Dear diary")
        assert main(command) == 78
        assert "responses.store_path" in capsys.readouterr().err


def test_a_pipe_in_place_of_the_key_file_does_not_hang_a_start(tiny_model):
    with Server(tiny_model) as server:
        server.keys_file.unlink()
        os.mkfifo(server.keys_file)
        assert server.launch().process.wait(120) == 78
        assert "is a pipe" in server.logged("fatal")[0]["error"]


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ("serve a/b --port 80 --max-model-len 9", "start MODEL` serves a model\n  --max-model-len"),
        ("start a/b --gpu-memory-utilization=0.9", "our setting is cache.device_mib"),
        ("start -tp 2 a/b", "runs on one device"),
        ("start a/b --no-enable-prefix-caching", "always on"),
        ("start a/b --config c", "either a MODEL or --config"),
        ("start --config c --port 1", "every setting from that file"),
        ("check a/b --set fp8", "not KEY=VALUE"),
        ("check a/b --gpu A100", "one of A100-40GB, A100-80GB\n"),
    ],
)
def test_a_habit_from_elsewhere_gets_an_answer(arguments, answer, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        main(arguments.split())
    assert answer in capsys.readouterr().err


def test_the_sample_config_of_the_help_loads(tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--help"])
    sample = re.search(r"  \[model\].*?keys_file.*?\n", capsys.readouterr().out, re.DOTALL)[0]
    (tmp_path / "config.toml").write_text(sample)
    assert load_config(tmp_path / "config.toml").server.port == 8000


@pytest.mark.slow
def test_a_model_alone_is_served_with_a_key_that_only_its_curl_line_shows(tiny_model, tmp_path):
    settings = ("model.sanity_check=false", "engine.threads=1", "cache.device_mib=64")
    command = [*COMMAND, "start", tiny_model, "--port=0", *(f"--set={each}" for each in settings)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as server:
        try:
            curl = next(line for line in server.stdout if line.startswith("curl"))
            _, _, url, _, authorization, *_, body = shlex.split(curl)
            address, secret = urlsplit(url), authorization.split()[-1]
            client = Client(address.port, address.hostname)
            assert address.hostname == "127.0.0.1"
            assert client.call("POST", address.path, body.encode()).status == 401
            server.send_signal(signal.SIGHUP)
            assert client.call("POST", address.path, body.encode(), key=secret).status == 200
        finally:
            server.terminate()
            log = server.communicate(timeout=60)[1]
    assert server.returncode == 0
    assert secret not in log
    assert all(map(json.loads, log.splitlines()))
    assert not any(tmp_path.iterdir())


def test_a_downloaded_hub_model_is_found_without_the_network(monkeypatch):
    model = source.ModelConfig(SMALL_MODEL, revision=SMALL_REVISION)
    folder = source.find_model(model) or source.download(model)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it connected"))
    assert source.find_model(model) == folder
