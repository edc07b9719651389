"""config.json is read as transformers reads it, and what is not implemented is refused by name."""

import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.errors import ConfigError
from appliance.spec import load_spec
from appliance.spec.blocks import AttentionSpec, MatrixSpec, tensors
from appliance.spec.kv_cache import BLOCK_TOKENS
from tests.spec.published import CONFIGS, write_config

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BUFFERS = ("layer_scalar", "e_score_correction_bias")  # which transformers does not count


def text_config(folder):
    return transformers.AutoConfig.from_pretrained(folder).get_text_config()


def attention_layers(spec):
    """Returns the spec's attention blocks by the index of their layer."""
    bodies = (block.body for block in spec.blocks if isinstance(block.body, AttentionSpec))
    return {int(body.output.sources[0].module.split(".")[1]): body for body in bodies}


def assert_same_rope(rope, config, layer_type):
    model = transformers.MODEL_MAPPING[type(config)]
    module = sys.modules[model.__module__]
    (rotary,) = (
        kind(config)
        for name, kind in vars(module).items()
        if name.endswith("RotaryEmbedding") and "Vision" not in name
    )
    prefix = f"{layer_type}_" if hasattr(rotary, f"{layer_type}_inv_freq") else ""
    frequencies = getattr(rotary, f"{prefix}inv_freq")
    assert rope.frequencies == pytest.approx(frequencies[frequencies > 0].tolist(), rel=1e-5)
    assert rope.magnitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_spec_equals_auto_config(name, tmp_path):
    spec, config = load_spec(write_config(tmp_path, name)), text_config(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    whole = transformers.AutoConfig.from_pretrained(tmp_path)
    tied = getattr(whole, "tie_word_embeddings", False)
    head = 0 if tied else config.vocab_size * config.hidden_size

    stored = {}
    for tensor in tensors(spec):
        if isinstance(tensor, MatrixSpec):
            stored |= {s.module: s.outputs * (tensor.inputs + tensor.bias) for s in tensor.sources}
        else:
            stored[tensor.name] = math.prod(tensor.shape)
    values = sum(size for name, size in stored.items() if not name.endswith(BUFFERS))
    assert values == model.num_parameters() + head
    assert spec.weight_bytes("none") == pytest.approx(2 * values, rel=0.01)
    eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
    assert (spec.vocab_size, spec.norm.eps) == (config.vocab_size, eps)
    assert spec.max_context == (131_072 if "YaRN" in name else config.max_position_embeddings)

    layers = {
        index: module
        for index, layer in enumerate(model.layers)
        for module in layer.children()
        if hasattr(module, "o_proj")
    }
    assert attention_layers(spec).keys() == layers.keys()
    for index, ours in attention_layers(spec).items():
        theirs = layers[index]
        window = getattr(theirs, "sliding_window", getattr(config, "sliding_window", None))
        assert (ours.head_size, ours.window) == (theirs.head_dim, window or 0)
        assert ours.heads // ours.kv_heads == theirs.num_key_value_groups
        assert ours.scale == pytest.approx(theirs.scaling * getattr(theirs, "qk_scale_factor", 1))
        assert (ours.borrows is not None) == getattr(theirs, "is_kv_shared_layer", False)
        rotates = getattr(model, "rotary_emb", None) and getattr(theirs, "use_rope", True)
        if thetas := getattr(config, "layer_rope_theta", None):
            rotates = thetas[index]
        assert (ours.rope is not None) == bool(rotates)
        if ours.rope is not None and index < 6:
            assert_same_rope(ours.rope, config, getattr(theirs, "layer_type", None))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_as_transformers_saves_it_gives_the_same_spec(name, tmp_path):
    spec = load_spec(write_config(tmp_path, name))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert load_spec(tmp_path) == spec


@pytest.mark.parametrize(
    "extra",
    [
        {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"attention_factor": 1.5},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
        {"factor": None},
    ],
)
def test_yarn_options_equal_transformers(extra, tmp_path):
    name = "Qwen3-8B with YaRN"
    write_config(tmp_path, name, rope_scaling=CONFIGS[name]["rope_scaling"] | extra)
    assert_same_rope(attention_layers(load_spec(tmp_path))[0].rope, text_config(tmp_path), None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Llama-3.1-8B", [("full", 128 * KIB, 0)]),
        ("Mistral-7B-v0.1", [("window", 128 * KIB, 4096)]),
        ("gemma-4-31B", [("full", 80 * KIB, 0), ("window", 800 * KIB, 1024)]),
        ("gemma-4-E2B", [("full", 6 * KIB, 0), ("window", 12 * KIB, 512)]),
        ("Qwen3.5-27B", [("full", 64 * KIB, 0), ("recurrent", 48 * (3 * MIB + 120 * KIB), 0)]),
    ],
)
def test_cache_kinds(name, expected, tmp_path):
    """The sizes are bytes for each token, or for each sequence in the case of recurrent state."""
    kinds = load_spec(write_config(tmp_path, name)).cache_kinds()
    assert [
        (
            kind.state,
            kind.block_bytes // (1 if kind.state == "recurrent" else BLOCK_TOKENS),
            kind.window,
        )
        for kind in kinds
    ] == expected


def test_dtype(tmp_path):
    def dtype(name, **changes):
        return load_spec(write_config(tmp_path, name, **changes)).dtype

    assert dtype("Llama-2-7B") == "float16"
    assert dtype("Llama-2-7B", torch_dtype="float32") == "bfloat16"
    assert dtype("Qwen3.5-27B", dtype="float16") == "float16"
    assert dtype("gemma-3-4b", dtype="float16") == "bfloat16"  # its activations would overflow


def test_modules_left_unquantized_count_in_the_weights(tmp_path):
    def gib(**settings):
        write_config(tmp_path, "Qwen3.5-27B", outer={"quantization_config": settings})
        return load_spec(tmp_path).weight_bytes("none") / GIB

    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    scheme = {"group_0": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128}}}
    assert gib(**gptq) == pytest.approx(16.8, abs=0.1)
    for exempting in (
        gptq | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
        gptq | {"quant_method": "awq", "modules_to_not_convert": ["linear_attn", "self_attn"]},
        {
            "quant_method": "compressed-tensors",
            "config_groups": scheme,
            "ignore": ["re:.*attn", "lm_head"],
        },
    ):
        assert gib(**exempting) == pytest.approx(26.7, abs=0.1)


def scheme(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("Llama-2-7B", {"model_type": "deepseek_v3"}, 'model_type = "deepseek_v3"'),
        ("Qwen3.5-27B", {"model_type": "qwen4_text"}, 'text_config.model_type = "qwen4_text"'),
        ("Llama-2-7B", {"architectures": ["LlamaForSequenceClassification"]}, "ForSequence"),
        ("Llama-2-7B", {"hidden_act": "relu2"}, 'hidden_act = "relu2"'),
        ("Llama-2-7B", {"head_dim": 80}, "head_dim = 80"),
        ("Llama-2-7B", {"num_key_value_heads": 5}, "num_key_value_heads = 5"),
        ("Llama-2-7B", {"hidden_size": "big"}, "hidden_size is invalid"),
        ("Llama-2-7B", {"vocab_size": None}, "vocab_size is missing"),
        ("Llama-2-7B", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("Llama-2-7B", {"rope_interleaved": True}, "rope_interleaved"),
        ("Llama-2-7B", {"rope_scaling": {"type": "dynamic", "factor": 2}}, '"dynamic"'),
        ("Llama-2-7B", {"rope_scaling": {"rope_type": "longrope"}}, "short_factor is missing"),
        ("Llama-2-7B", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        ("Qwen2.5-7B", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("Qwen3-30B-A3B", {"num_experts": 1024}, "num_experts = 1024"),
        ("Qwen3-30B-A3B", {"num_experts_per_tok": 33}, "num_experts_per_tok = 33"),
        ("gemma-3-4b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0"),
        ("gemma-3-4b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma-4-31B", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma-4-31B", {"rope_parameters": None}, "rope_theta is missing"),
        ("Qwen3.5-27B", {"num_attention_heads": 2**24}, "must be at most 256"),
        ("Llama-2-7B", {"final_logit_softcapping": 30}, "final_logit_softcapping = 30"),
        ("gemma-4-31B", {"num_kv_shared_layers": 60}, "num_kv_shared_layers = 60"),
        ("gemma-4-31B", {"per_layer_config": {"5": {"sliding_window": 9}}}, "per_layer_config.5"),
        ("Qwen3.5-27B", {"layer_types": ["indexed_attention"] * 64}, '"indexed_attention"'),
        ("Qwen3.5-27B", {"layer_types": ["full_attention"]}, "must name 64 layers"),
        ("Qwen3.5-27B", {"output_gate_type": "sigmoid"}, 'output_gate_type = "sigmoid"'),
        ("Qwen3.5-27B", {"linear_conv_kernel_dim": 8}, "linear_conv_kernel_dim = 8"),
        ("gpt-oss-20b", {"swiglu_limit": 10.0}, "swiglu_limit = 10.0"),
        ("GLM-4.5-Air", {"n_group": 8, "topk_group": 4}, "n_group = 8"),
        ("Nemotron-3-Super", {"hybrid_override_pattern": "MW"}, '"MW"'),
        ("Nemotron-3-Super", {"time_step_limit": [0.001, 100]}, "time_step_limit"),
        ("Nemotron-3-Super", {"time_step_limit": [0.0, 100.0]}, "time_step_limit"),
        ("Nemotron-3-Super", {"time_step_limit": [0.001, math.inf]}, "time_step_limit"),
        ("Nemotron-3-Super", {"mlp_hidden_act": "gelu"}, '"gelu"'),
        ("granite-4.0-h-small", {"position_embedding_type": "alibi"}, '"alibi"'),
        ("granite-4.0-h-small", {"mamba_d_state": 16}, "mamba_d_state = 16"),
        ("Qwen3-Next-80B", {"decoder_sparse_step": 2}, "decoder_sparse_step = 2"),
        *(
            ("Llama-2-7B", {"quantization_config": config}, named)
            for config, named in [
                ({"quant_method": "bitsandbytes"}, '"bitsandbytes"'),
                ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, '"NVFP4_AWQ"'),
                ({"quant_algo": "NVFP4", "group_size": 32}, "group_size = 32"),
                ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
                ({"quant_method": "fp8", "fmt": "e5m2"}, '"e5m2"'),
                ({"quant_method": "fp8", "weight_block_size": [1, 16]}, "weight_block_size"),
                (GPTQ | {"bits": 8}, "bits = 8"),
                (GPTQ | {"quant_method": "auto-round", "bits": 2}, "bits = 2"),
                (GPTQ | {"quant_method": "auto-round", "packing_format": "mlx"}, '"mlx"'),
                (GPTQ | {"quant_method": "auto-round", "rotation_config": {"a": 1}}, "rotation"),
                (GPTQ | {"group_size": 16}, "group_size = 16"),
                (GPTQ | {"checkpoint_format": "marlin"}, '"marlin"'),
                (GPTQ | {"rotation": "hadamard"}, '"hadamard"'),
                (GPTQ | {"dynamic": {"+:.*lm_head": {"bits": 8}}}, "lm_head.bits = 8"),
                (GPTQ | {"dynamic": {"-:(": {}}}, "bad regular expression"),
                (GPTQ | {"quant_method": "awq", "version": "gemv"}, '"gemv"'),
                (scheme(num_bits=2, type="int"), "int2"),
                (scheme(num_bits=8, type="int", symmetric=False), "symmetric = false"),
                (scheme(num_bits=4, type="float", group_size=64), "group_size = 64"),
                (scheme(num_bits=4) | {"format": "int-quantized"}, "int-quantized"),
                (scheme(num_bits=8, type="float") | {"format": "mxfp8-quantized"}, "mxfp8"),
                (scheme(num_bits=4) | {"transform_config": {"R1": {}}}, "transform_config"),
                (
                    scheme(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
                    "sparse-24",
                ),
            ]
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, named, tmp_path):
    with pytest.raises(ConfigError) as caught:
        load_spec(write_config(tmp_path, name, **changes))
    assert named in str(caught.value)
    assert str(tmp_path / "config.json") in str(caught.value)


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}, 1e308])
def test_each_way_to_write_no_step_limit(infinity, tmp_path):
    unlimited = load_spec(write_config(tmp_path, "Nemotron-3-Super"))
    written = load_spec(write_config(tmp_path, "Nemotron-3-Super", time_step_limit=[0.0, infinity]))
    assert written == unlimited


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "is missing"),
        (b'{"a": ', "not valid JSON"),
        (b"\xff", "not valid JSON"),
        (b"[]", "JSON object"),
    ],
)
def test_an_unreadable_config(content, problem, tmp_path):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        load_spec(tmp_path)


ODD_VALUES = [
    None,
    0,
    -1,
    1,
    3,
    2**24,
    2**70,
    0.5,
    1e-300,
    math.nan,
    math.inf,
    True,
    "",
    "a\nb",
    [],
    [1],
    {},
    {"a\n": 1},
]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_a_damaged_config_is_a_spec_or_one_line(tmp_path_factory, data):
    config = json.loads(json.dumps(CONFIGS[data.draw(st.sampled_from(list(CONFIGS)))]))
    part = config
    while isinstance(part[key := data.draw(st.sampled_from(sorted(part)))], dict) and data.draw(
        st.integers(0, 9)
    ):
        part = part[key]
    part[key] = data.draw(st.sampled_from(ODD_VALUES))
    folder = tmp_path_factory.getbasetemp()
    (folder / "config.json").write_text(json.dumps(config))
    try:
        lines = 1 if load_spec(folder).cache_kinds() else 0
    except ConfigError as error:
        lines = len(str(error).splitlines())
    assert lines == 1


def test_reading_a_spec_does_not_import_torch():
    code = "import sys, appliance.spec; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
