"""Tests `fetch`, the checksums and the hub's cache, with the real client and a mock hub."""

import re
import shutil
import subprocess

import huggingface_hub
import pytest

from appliance.cli import main
from appliance.commands.config_file import config_for_model
from appliance.config import ModelConfig
from appliance.errors import ConfigError
from appliance.hub import checksums, source
from appliance.hub.fingerprint import pin_model
from appliance.hub.source import TOOL_TEMPLATE
from appliance.system import progress
from tests.hub.hub import MockHub

MODEL = ModelConfig("some/model")
EXTRAS = {"README.md": b"Hi", "onnx/model.safetensors": b"no", "consolidated.safetensors": b"no"}
SHARDED = {"config.json": b"{}", "model-1.safetensors": b"one", "model-2.safetensors": b"two"}


@pytest.fixture
def files(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model.iterdir()} | {TOOL_TEMPLATE: b"T"}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    constants = huggingface_hub.constants
    with MockHub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.publish(MODEL.source, files | EXTRAS)
        hub.publish("other/model", SHARDED)
        yield hub
        hub.shutdown()


@pytest.fixture
def folder(hub, tmp_path):
    assert fetch(tmp_path / "model") == 0
    hub.downloads.clear()
    return tmp_path / "model"


def fetch(folder, hub_id=MODEL.source, *options):
    return main(["fetch", hub_id, str(folder), *options])


def held(folder):
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if name[0] != "."}


def signed(folder):
    checksums.verify(folder)
    return {name: (folder / name).read_bytes() for name in checksums.read_sums(folder)}


def test_fetch_writes_sums_that_sha256sum_and_verify_accept(folder, files):
    assert signed(folder) == files
    assert held(folder).keys() == {*files, "SHA256SUMS"}
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=folder, check=True)
    subprocess.run("sha256sum -b ./*.* ./*/* > SHA256SUMS", shell=True, cwd=folder, check=True)
    assert signed(folder) == files


def test_a_folder_with_no_tool_template_verifies_and_a_fetch_adds_only_that(folder, files, hub):
    shutil.rmtree(folder / ".cache")
    shutil.rmtree((folder / TOOL_TEMPLATE).parent)
    subprocess.run("sha256sum *.* > SHA256SUMS", shell=True, cwd=folder, check=True)
    assert checksums.verify(folder) == len(files) - 1
    assert (fetch(folder), hub.downloads) == (0, [TOOL_TEMPLATE])
    assert signed(folder) == files


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("model.safetensors", "x", "model.safetensors does not match"),
        (TOOL_TEMPLATE, "x", "tool_use.jinja does not match"),
        ("chat_template.json", "x", "is not in SHA256SUMS"),
        ("tokenizer.json", None, "cannot read .*tokenizer.json"),
        ("SHA256SUMS", "nonsense", "line 1"),
        ("SHA256SUMS", None, "model.verify"),
    ],
)
def test_verify_names_a_changed_added_or_missing_file(folder, name, text, cause):
    (folder / name).write_text(text) if text else (folder / name).unlink()
    with pytest.raises(ConfigError, match=cause):
        checksums.verify(folder)


def test_a_fetch_that_fails_changes_and_signs_nothing(folder, hub):
    (folder / "model.safetensors").write_text("damaged")
    before = held(folder)
    assert fetch(folder, "some/modle") == 78
    assert fetch(folder, MODEL.source, "--revision", "v9") == 78
    hub.garbled = {"model.safetensors"}
    assert fetch(folder) == 1
    hub.is_down = True
    assert fetch(folder) == 1
    assert held(folder) == before


def test_a_second_run_keeps_the_files_that_the_first_finished(hub, files, tmp_path):
    hub.garbled = {"model.safetensors"}
    assert fetch(tmp_path / "model") == 1
    hub.garbled, hub.downloads = set(), []
    assert (fetch(tmp_path / "model"), hub.downloads) == (0, ["model.safetensors"])
    assert signed(tmp_path / "model") == files


def test_a_piped_fetch_reports_its_downloads_and_checksums(hub, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    for label in ("Downloading", "Computing checksums"):
        assert fetch(tmp_path) == 0
        lines = capsys.readouterr().err.splitlines()
        shares = [int(re.match(rf"{label} +(\d+)%", line)[1]) for line in lines]
        assert shares == sorted(shares)
        assert shares[0] < shares[-1] == 100


def test_processor_files_are_needed_only_with_images(folder, hub, files):
    name = "preprocessor_config.json"
    (folder / name).write_text("{}")  # version 0.2.0 neither fetched nor listed such a file
    checksums.verify(folder)
    with pytest.raises(ConfigError, match=f"{name} is not in SHA256SUMS"):
        checksums.verify(folder, images=True)
    hub.publish(MODEL.source, files | {name: b"{}"})
    assert fetch(folder) == 0
    checksums.verify(folder, images=True)

    cached, with_images = source.download(MODEL), ModelConfig(MODEL.source, images=True)
    (cached / name).unlink()
    assert (source.find_model(MODEL), source.find_model(with_images)) == (cached, None)
    assert (source.download(with_images) / name).exists()


def test_a_fetch_mends_damaged_files(folder, files, hub):
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes(files[name][::-1])
    assert (fetch(folder), sorted(hub.downloads)) == (0, ["config.json", "model.safetensors"])
    assert signed(folder) == files


def test_a_fetch_replaces_a_fetched_model_and_leaves_other_files(folder):
    (folder / "notes.txt").write_text("Mine")
    assert fetch(folder, "other/model") == 0
    assert signed(folder) == SHARDED
    assert held(folder).keys() == {*SHARDED, "notes.txt", "SHA256SUMS"}


@pytest.mark.parametrize("name", ["lora.safetensors", "model.safetensors", "model-1.safetensors"])
def test_a_fetch_neither_signs_nor_destroys_a_users_own_weights(folder, name, capsys):
    (folder / name).write_text("Mine")
    before = held(folder)
    assert fetch(folder, "other/model") == 78
    assert name in capsys.readouterr().err
    assert held(folder) == before


def test_a_model_with_only_mistrals_tokenizer_is_refused_before_a_download(hub, tmp_path, capsys):
    hub.publish("mistral/model", SHARDED | {"tekken.json": b"{}"})
    assert fetch(tmp_path / "model", "mistral/model") == 78
    assert "unsloth/Devstral" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"tekken\.json.*unsloth/Devstral"):
        source.download(ModelConfig("mistral/model"))
    assert hub.downloads == []
    (tmp_path / "tekken.json").touch()
    with pytest.raises(ConfigError, match=r"tekken\.json.*unsloth/Devstral"):
        source.find_model(ModelConfig(str(tmp_path)))


def test_a_mirror_that_is_out_of_step_is_not_taken_for_a_wrong_name(hub, files):
    listed = hub.heads[MODEL.source]
    hub.unlisted.add(hub.publish(MODEL.source, files))
    with pytest.raises(source.DownloadError, match="lists no files for it"):
        source.download(MODEL)
    assert held(source.download(ModelConfig(MODEL.source, revision=listed))) == files


def test_a_mirrors_stale_page_of_the_model_does_no_harm(hub, files, tmp_path):
    hub.stale_commit = "f" * 40
    assert fetch(tmp_path / "model") == 0
    assert signed(tmp_path / "model") == files
    folder = source.download(MODEL)
    assert (held(folder), source.find_model(MODEL)) == (files, folder)


@pytest.mark.parametrize(
    ("name", "said"), [("a.gguf", "no config.json"), ("tekken.json", "unsloth")]
)
def test_a_repository_in_another_layout_is_refused(name, said, hub, tmp_path, capsys):
    hub.publish("other/layout", {name: b"{}"})
    assert fetch(tmp_path / "model", "other/layout") == 78
    assert said in capsys.readouterr().err


def cache(*names):
    """Fills the hub's cache as transformers does, file by file and with no list of the files."""
    for name in names:
        huggingface_hub.hf_hub_download(MODEL.source, name)


def test_a_start_refuses_an_unsupported_model_before_it_downloads_the_weights(hub):
    hub.publish("other/model", SHARDED | {"config.json": b'{"model_type": "deepseek_v3"}'})
    with pytest.raises(ConfigError, match="deepseek_v3"):
        pin_model(config_for_model("other/model"), downloads=True)
    assert hub.downloads == ["config.json"]


def test_a_half_filled_cache_is_completed_at_its_own_commit(hub, files):
    cache("config.json", "model.safetensors")
    hub.publish(MODEL.source, files | {"tokenizer.json": b"of a later commit"})
    assert source.find_model(MODEL) is None
    hub.is_down = True
    with pytest.raises(source.DownloadError):
        source.download(MODEL)
    hub.is_down, hub.downloads = False, []
    folder = source.download(MODEL)
    assert held(folder) == files
    assert "model.safetensors" not in hub.downloads
    hub.requests = 0
    assert (source.find_model(MODEL), hub.requests) == (folder, 0)


@pytest.mark.parametrize("fate", ["dropped", "unlisted"])
@pytest.mark.parametrize("absent", ["tokenizer.json", "generation_config.json"])
def test_a_commit_that_the_hub_has_lost_is_left_only_if_it_cannot_serve(fate, absent, hub, files):
    files = files | {"generation_config.json": b"{}"}
    old = hub.publish(MODEL.source, files)
    cache(*files.keys() - {absent})
    new = hub.publish(MODEL.source, files)
    if fate == "dropped":
        del hub.commits[old]
    else:
        hub.unlisted.add(old)
    folder = source.download(MODEL)
    if absent == "tokenizer.json":
        assert (folder.name, held(folder), source.find_model(MODEL)) == (new, files, folder)
    else:
        assert folder.name == old


def test_a_whole_cache_with_no_listing_needs_no_network(hub, files):
    cache(*files)
    hub.requests = 0
    assert (held(source.find_model(MODEL)), hub.requests) == (files, 0)


def test_a_cache_that_lacks_only_the_tool_template_starts_while_the_hub_is_down(hub, files):
    folder = source.download(MODEL)
    (folder / TOOL_TEMPLATE).unlink()
    hub.is_down = True
    assert (source.find_model(MODEL), source.download(MODEL)) == (None, folder)
    hub.is_down = False
    assert held(source.download(MODEL)) == files
