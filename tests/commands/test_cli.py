"""The commands, their output and their exit statuses."""

import json
import os
import shutil

import pytest

from appliance.cli import main
from appliance.hub import source
from tests.support.serving import SMALL_MODEL, SMALL_REVISION, Server

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
}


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


def test_check_sizes_a_model_from_its_config_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with Server(tmp_path, engine={"device": "cuda"}, cache={"device_mib": 4096}) as server:
        assert main(["check", "--config", str(server.config_file)]) == 78
    output, error = capsys.readouterr()
    assert all(figure in output for figure in ("15.0 GiB", "128.0 KiB", "32,768 of 131,072"))
    assert error.count("\n") == 1
    assert "safetensors" in error


def test_check_plans_for_the_gpu_that_the_driver_reports(tmp_path, capsys, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\n[ "$1" = --id=5 ] && echo 24576\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with Server(tmp_path, engine={"device": "cuda:1"}, cache={"device_mib": None}) as server:
        main(["check", "--config", str(server.config_file)])
    output = capsys.readouterr().out
    assert "a GPU of 24.0 GiB" in output
    assert "up to 7.0 GiB" in output


def test_a_downloaded_hub_model_is_found_without_the_network(monkeypatch):
    model = source.ModelConfig(SMALL_MODEL, revision=SMALL_REVISION)
    folder = source.find_model(model) or source.download(model)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it connected"))
    assert source.find_model(model) == folder
