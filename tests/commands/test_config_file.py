"""Tests how settings are read from a config file and from the command line."""

import os
import re
from pathlib import Path

import pytest

from appliance.commands.config_file import config_for_model, load_config
from appliance.commands.config_tables import settings
from appliance.errors import ConfigError

ROOT = Path(__file__).parents[2]
LEAST = '[model]\nsource = "/srv/my-model"\n[auth]\nkeys_file = "keys"\n'


def load(tmp_path, data):
    path = tmp_path / "config.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(path)


def test_paths_start_at_the_files_folder_and_the_name_comes_from_the_source(tmp_path):
    config = load(tmp_path, LEAST + '[server]\ntls_cert = "c.pem"\ntls_key = "/k.pem"\n')
    assert config.model.names == ("my-model",)
    assert config.auth.keys_file == str(tmp_path / "keys")
    assert (config.server.tls_cert, config.server.tls_key) == (str(tmp_path / "c.pem"), "/k.pem")


def test_two_parts_are_a_hub_id_unless_the_first_is_a_folder(tmp_path):
    text = LEAST.replace("/srv/my-model", "models/tiny")
    assert load(tmp_path, text).model.source == "models/tiny"
    (tmp_path / "models").mkdir()
    assert load(tmp_path, text).model.source == str(tmp_path / "models/tiny")


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + LEAST.replace("\n", "\r\n\r\n"),
        LEAST.replace("\n", "\r"),
        LEAST.replace("\n", " \t\n  "),
    ],
)
def test_however_it_was_saved_it_reads_the_same(tmp_path, data):
    assert load(tmp_path, data) == load(tmp_path, LEAST)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "[server]\nprot = 1", "'server.prot'; did you mean server.port?"),
        (LEAST + "[server]\nmax_running = 1", "did you mean engine.max_running?"),
        (LEAST + "[cache]\nHost-MiB = 1", "did you mean cache.host_mib?"),
        (LEAST + "[limit]\nmax_waiting = 1", "did you mean [limits]?"),
        (LEAST + "[engine]\ntensor_parallel_size = 2", "vLLM's, and there is no such setting"),
        (LEAST + "[engine]\ngpu-memory-utilization = 0.9", "our setting is cache.device_mib"),
        (LEAST + "[speculative_config]\nmethod = 1", "our setting is engine.speculation"),
        (LEAST + "[engine]\nquantization = 1", "did you mean model.quantization?"),
        (LEAST + "[engine]\nwarp_factor = 9", "docs/configuration.md lists every setting"),
        ("port = 1\n" + LEAST, "outside any table; did you mean server.port?"),
        ("server = 1\n" + LEAST, "write [server]"),
        (LEAST + '[server]\nport = "80"', "server.port: expected int, got str"),
        (LEAST + "[server]\nport = 70000", "server.port: expected int <= 65535"),
        (LEAST + "[server]\ndrain_seconds = nan", "server.drain_seconds"),
        (LEAST + '[server]\nhost = "0.0.0.0:80"', "server.host"),
        (LEAST + '[server]\nhost = "[::1"', "server.host"),
        (LEAST + '[server]\nroot_path = "llm"', "server.root_path"),
        (LEAST + '[server]\nroot_path = "/v1/"', "part of the routes"),
        (LEAST + '[server]\ntls_cert = "c"', "server.tls_key"),
        (LEAST + '[server]\ntls_key = "k"', "server.tls_cert"),
        (LEAST + '[server]\ntls_client_ca = "ca"', "needs server.tls_cert"),
        (LEAST + '[engine]\nspeculation = "draft"', "needs model.draft_source"),
        (LEAST.replace("source", 'draft_source = "a/b"\nsource'), 'needs engine.speculation = "d'),
        (LEAST.replace("source", 'draft_revision = "v1"\nsource'), "needs model.draft_source"),
        (LEAST.replace("source", "max_image_tokens = 64\nsource"), "needs model.images = true"),
        (LEAST + '[engine]\ndevice = "gpu"', '"cuda:N"'),
        (LEAST + '[engine]\ndevice = "cpu\\n"', '"cuda:N"'),
        (LEAST + '[engine]\nspeculation = "on"', 'not one of "off", "ngram"'),
        (
            LEAST + "[model.sampling_defaults]\ntemp = 1",
            "mean model.sampling_defaults.temperature?",
        ),
        (LEAST + "[model.sampling_defaults]\ntop_p = 2", "sampling_defaults.top_p: expected float"),
        (LEAST + "[model.config_overrides]\nrope_theta = inf", "config_overrides holds a date"),
        (LEAST + "[policy]\nshare = 0", "policy.share: expected float >= 0.001"),
        (LEAST + '[policy]\nscopes = ["generate", "admin"]', "'admin' is not one of \"generate\""),
        (LEAST + "[policy.web]\nshare = 2", "did you mean [policy.keys.web]?"),
        (LEAST + "[policy.key.web]\nshare = 2", "did you mean [policy.keys.web]?"),
        (LEAST + "[keys.web]\nshare = 2", "did you mean [policy.keys.web]?"),
        (LEAST + "[policy.keys.a.b.c]\nshare = 2", 'did you mean [policy.keys."a.b.c"]?'),
        (LEAST + "[policy.keys]\nshare = 2", "write [policy.keys.NAME]"),
        (LEAST + "[policy.keys]\nweb = 2", "write [policy.keys.web]"),
        (LEAST + "[[policy.keys]]\nshare = 2", "write [policy.keys.NAME]"),
        (LEAST + '[policy.keys."a\\nb"]\nshare = 2', "a key's name is 1 to 64"),
        (LEAST + "[policy.keys.web]\nLeniant = true", "did you mean policy.keys.web.lenient?"),
        (LEAST + '[policy.keys."a.b"]\nshare = "2"', 'policy.keys."a.b".share: expected float'),
        (LEAST + '[policy.keys.web]\nscopes = "metrics"', "web.scopes: expected array, got str"),
        (LEAST + "[policy.keys.web]\nrequests_per_minute = 0", "minute: expected int >= 1"),
        (LEAST.replace("[auth]", 'revision = "v2"\n[auth]'), "needs a hub id"),
        (LEAST.replace('"/srv/my-model"', '"a/b"\nverify = true'), "needs a folder"),
        (LEAST.replace('"keys"', '"new\\tkeys"'), "control character"),
        (LEAST.partition("[auth]")[0], "auth.keys_file is required"),
        ("", "model.source is required"),
        (LEAST + "port 80", "line 5"),
        (LEAST.replace('"keys"', "\u201ckeys\u201d"), "that is a left double quotation mark"),
        (LEAST.replace(" = ", "\u00a0= "), "(at line 2, column 7); that is a no-break space"),
        (LEAST.encode("utf-16"), "not UTF-8; save it as UTF-8"),
        (LEAST.encode("utf-16-le"), "not UTF-8; save it as UTF-8"),
        (LEAST.encode("utf-32"), "not UTF-8; save it as UTF-8"),
        (LEAST.encode() + b"# caf\xe9", "line 5: not UTF-8"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as error:
        load(tmp_path, text)
    assert "config.toml" in str(error.value)
    assert "\n" not in str(error.value)


def test_a_folder_whose_name_is_not_utf8_is_refused(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    with pytest.raises(ConfigError, match="not UTF-8"):
        load(folder, LEAST)


def test_strings_are_left_as_they_are(tmp_path):
    setting = 'template_defaults = { intro = """a\u00a0b \n  c""" }\n[auth]'
    config = load(tmp_path, LEAST.replace("[auth]", setting))
    assert config.model.template_defaults == {"intro": "a\u00a0b \n  c"}


def test_an_override_counts_as_if_it_stood_in_the_file(tmp_path):
    expected = load(tmp_path, LEAST + '[cache]\ndtype = "fp8"\nhost_mib = 0')
    load(tmp_path, LEAST + "[cache]\nhost_mib = 9")
    overrides = ["cache.dtype=fp8", "cache.host_mib=0"]
    assert load_config(tmp_path / "config.toml", overrides) == expected


def test_a_model_with_no_config_file_is_served_on_loopback_under_both_its_names():
    config = config_for_model("Qwen/Qwen3-8B", ["model.template_defaults.enable_thinking=false"])
    assert (config.server.host, config.auth.keys_file) == ("127.0.0.1", "")
    assert config.model.names == ("Qwen3-8B", "Qwen/Qwen3-8B")
    assert config.model.template_defaults == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("prod.toml", [], "needs --config prod.toml"),
        ("llama3:8b", [], "neither a folder nor a hub id"),
        ("", [], "neither a folder nor a hub id"),
        ("a/b", ["server.port=http"], "server.port: expected int, got str"),
        ("a/b", ["max_model_len=8192"], "our setting is model.max_context"),
        ("a/b", ["model.source.x=1"], "source is not a table"),
        ("a/b", ["auth=1"], "auth must be a table"),
        ("a/b", ["auth.keys_file=keys"], "belongs in a config file"),
    ],
)
def test_a_mistake_beside_a_model_is_named(model, overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        config_for_model(model, overrides)


@pytest.mark.parametrize("name", ["dev.toml", "prod.toml"])
def test_the_shipped_configs_load(name):
    assert load_config(ROOT / "config" / name).engine.sandbox


def test_the_reference_has_every_setting_with_its_default():
    page = (ROOT / "docs/configuration.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+\.\w+)` \| (.*?) \|", page, re.MULTILINE))
    assert documented.keys() == settings().keys()
    for name, setting in settings().items():
        default = setting.default
        if setting.required:
            assert documented[name] == "required"
        elif isinstance(default, bool | int | float):
            assert documented[name] == f"`{str(default).lower()}`", name
        elif isinstance(default, str):
            assert documented[name] == f'`"{default}"`', name
        else:
            assert not re.fullmatch("`[^`]*`", documented[name]), name
