"""`model.config_overrides` and `rope_scaling` change what they name, and nothing else."""

import json

import pytest

from appliance.config import SamplingDefaults
from appliance.errors import ConfigError
from appliance.front.text.generation_config import read_generation
from appliance.spec import load_spec
from tests.spec.published import CONFIGS, write_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262_144}
OLDER_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262_144}


@pytest.mark.parametrize("yarn", [YARN, OLDER_YARN])
@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_yarn_keeps_theta_wherever_it_is_asked_for(tmp_path, key, yarn):
    own = CONFIGS["Qwen3.5-27B"]["text_config"]["rope_parameters"]
    expected = load_spec(write_config(tmp_path, "Qwen3.5-27B", rope_parameters=own | YARN))
    assert expected.max_context == 4 * 262_144
    assert load_spec(write_config(tmp_path, "Qwen3.5-27B"), {key: yarn}) == expected
    assert load_spec(write_config(tmp_path, "Qwen3.5-27B", outer={key: yarn})) == expected
    assert load_spec(write_config(tmp_path, "Qwen3.5-27B", rope_scaling=yarn)) == expected


@pytest.mark.parametrize(
    ("name", "overrides", "edit"),
    [
        ("Qwen2.5-7B", {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ("Qwen2.5-7B", {"rope_theta": 5e6}, {"rope_theta": 5e6}),
        ("Qwen2.5-7B", {"rope_theta": 1e6}, {}),  # it repeats the checkpoint's value
        ("Llama-2-7B", {"max_position_embeddings": 8192}, {"max_position_embeddings": 8192}),
        ("Mistral-7B-v0.1", {"sliding_window": 1 << 20}, {"sliding_window": None}),
        (
            "Qwen3-8B with YaRN",
            {"rope_parameters": {"factor": 2.0}},
            {"rope_scaling": CONFIGS["Qwen3-8B with YaRN"]["rope_scaling"] | {"factor": 2.0}},
        ),
        (
            "gemma-3-4b",
            {"rope_parameters": {"full_attention": {"factor": 4.0}}},
            {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        ),
    ],
)
def test_an_override_equals_the_edit_that_it_replaces(tmp_path, name, overrides, edit):
    overridden = load_spec(write_config(tmp_path, name), overrides)
    assert overridden == load_spec(write_config(tmp_path, name, **edit))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_position_embedings": 5}, r"overrides\.max_position_embedings would have no effect"),
        ({"rope_theta": 5e6}, r"overrides\.rope_theta would"),  # `rope_parameters` has its own
        ({"rope_parameters": {"factor": 4.0}}, r"overrides\.rope_parameters\.factor would"),
        ({"rope_parameters": YARN | {"beta": 3}}, r"overrides\.rope_parameters\.beta would"),
        ({"text_config": {"head_dim": 128}}, r"overrides\.text_config\.head_dim would"),
        ({"eos_token_id": [1, 2]}, r"overrides\.eos_token_id would"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, 'config_overrides applied, .*"dynamic"'),
        ({"rope_parameters": "yarn"}, "config_overrides applied, .*rope_parameters is invalid"),
    ],
)
def test_an_override_that_is_idle_or_wrong_is_refused_by_name(tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_spec(write_config(tmp_path, "Qwen3.5-27B"), overrides)


def test_yarn_takes_the_correction_that_deepseeks_qwen3_has(tmp_path):
    scaling = YARN | {"attn_factor": 0.8782488562869419}
    spec = load_spec(write_config(tmp_path, "Qwen3-8B with YaRN", rope_scaling=scaling))
    assert spec.blocks[0].body.rope.magnitude == pytest.approx(1)


def test_sampling_defaults_replace_only_what_they_name(tmp_path):
    stated = {"do_sample": False, "top_p": 0.8, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    configured = SamplingDefaults(temperature=0.6, top_k=-1, presence_penalty=1.5)
    found = read_generation(tmp_path, 100, configured).sampling
    assert (found.temperature, found.top_p, found.top_k) == (0.6, 0.8, 0)
    assert found.presence_penalty == 1.5
