"""Each family gives transformers' logprobs, and the decoder keeps its promises to the runner."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from appliance.config import ModelConfig
from appliance.hub.source import download
from appliance.ops.cpu import CpuOps
from appliance.spec import load_spec
from benchmarks.random_weights import random_weights
from tests.model.driver import Driver
from tests.support.checkpoints import (
    FAMILIES,
    QWEN_TOWER,
    WINDOW,
    make_config,
    make_model,
    random_tokens,
    randomize,
    reference_logprobs,
    save_checkpoint,
    save_model,
)
from tests.support.serving import SMALL_MODEL, SMALL_REVISION

# The cache holds 16-bit KV, and transformers float32.
TOLERANCE = {"atol": 1.5e-2, "rtol": 0}
TOKENS = random_tokens(100)
CUTS = (33, 34, 97, 98, 99)


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    """The weights are float16, because no CPU build rounds its activations for those."""
    return save_checkpoint(tmp_path_factory.mktemp("model"), request.param, dtype=torch.float16)


@pytest.mark.slow
def test_family_equals_transformers(folder):
    expected = reference_logprobs(folder, TOKENS)
    torch.testing.assert_close(Driver(folder).logprobs(TOKENS, CUTS), expected, **TOLERANCE)
    native = Driver(folder, CpuOps(2), dtype=torch.float16)
    torch.testing.assert_close(native.logprobs(TOKENS, CUTS), expected, **TOLERANCE)


@pytest.mark.slow
def test_chunks_batches_padding_and_threads_change_no_bit(folder):
    whole = Driver(folder, CpuOps(1)).step({0: (0, TOKENS)})[0]
    driver, other = Driver(folder, CpuOps(3)), random_tokens(70, seed=1)
    driver.step({2: (0, other[:30])})  # leaves its state in the row
    driver.step({2: (0, TOKENS[:45]), 0: (0, other[:50])}, draw=False)
    middle = driver.step({2: (45, TOKENS[45:99]), 1: (0, other[:3])})[2]
    last = driver.step({2: (99, TOKENS[99:]), 0: (50, other[50:51])}, padding=2)[2]
    assert torch.equal(torch.cat([middle, last]), whole[45:])


@pytest.mark.slow
def test_a_published_model_equals_transformers():
    folder = download(ModelConfig(SMALL_MODEL, revision=SMALL_REVISION))
    text = "A compiler turns source code into machine code, and a linker joins the results. " * 2
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected = reference_logprobs(folder, tokens)
    got = Driver(folder, CpuOps(1), rows=1).logprobs(tokens, cuts=(20, 21))
    divergence = (expected.exp() * (expected - got)).sum(1)
    assert divergence.max() < 2e-3


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "glm4_moe"])
def test_routing_by_the_whole_residual_equals_transformers(family, tmp_path):
    model = make_model(family, num_hidden_layers=1, first_k_dense_replace=0)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if ".mlp.gate." in name or ".router." in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator).bfloat16() / 8)
    expected = reference_logprobs(model.float(), TOKENS)
    got = Driver(save_model(tmp_path, model.bfloat16())).logprobs(TOKENS, CUTS)
    assert ((got - expected).abs().amax(1) < TOLERANCE["atol"]).sum() >= 98  # but for near ties


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 128}),
    "yarn, partial": (
        "qwen3_5",
        {"rope_parameters": YARN | {"rope_theta": 1e4}, "max_position_embeddings": 128},
    ),
    "alternating windows": (
        "mistral",
        {"layer_types": ["sliding_attention", "full_attention"]},  # transformers' "ministral"
    ),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "some windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "windows with no RoPE": ("smollm3", {"use_sliding_window": True, "sliding_window": WINDOW}),
    "some dense layers": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": False, "attention_bias": True},
    ),
    "tied hybrid": ("qwen3_5", {"tie_word_embeddings": True, "linear_num_key_heads": 2}),
    "Qwen2-VL": ("qwen2_5_vl", {"model_type": "qwen2_vl"}),
    "rows stored by key head": (
        "qwen3_next",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "Granite 4 with no experts": (
        "granite_hybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "tie_word_embeddings": True},
    ),
    "Mamba's biases": (
        "granite_hybrid",
        {"num_local_experts": 0, "mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "GLM's head norms": ("glm4_moe", {"use_qk_norm": True, "norm_topk_prob": False}),
    "LongRoPE's short factors, and a window": (
        "phi3",
        {"original_max_position_embeddings": 128, "sliding_window": WINDOW},
    ),
    "odd heads": (
        "llama",
        {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_transformers(name, tmp_path):
    family, overrides = VARIANTS[name]
    expected = reference_logprobs(save_checkpoint(tmp_path, family, **overrides), TOKENS)
    got = Driver(tmp_path, context=128).logprobs(TOKENS, CUTS)
    torch.testing.assert_close(got, expected, **TOLERANCE)


_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_GEMMA_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model_type", "towers"),
    [
        ("mistral", "mistral3", {"vision_config": _TOWER | {"model_type": "pixtral"}}),
        ("ministral3", "mistral3", {"vision_config": _TOWER | {"model_type": "pixtral"}}),
        ("gemma3", "gemma3", {"vision_config": _TOWER}),
        ("gemma4_edge", "gemma4", {"vision_config": _GEMMA_TOWER, "audio_config": _TOWER}),
        ("gemma4_moe", "gemma4", {"vision_config": _GEMMA_TOWER}),
        (
            "gemma4_unified",
            "gemma4_unified",
            {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32}},
        ),
        ("qwen3_5", "qwen3_5", {"vision_config": QWEN_TOWER}),
        ("qwen3_5_moe", "qwen3_5_moe", {"vision_config": QWEN_TOWER}),
    ],
)
def test_multimodal_checkpoint_serves_text(family, model_type, towers, tmp_path):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=make_config(family), **towers
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    expected = reference_logprobs(model, TOKENS)
    got = Driver(save_model(tmp_path, model.bfloat16())).logprobs(TOKENS, CUTS)
    torch.testing.assert_close(got, expected, **TOLERANCE)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("qwen2", "none"), ("gemma4_edge", "int8"), ("qwen3_5_moe", "int4")],
)
def test_random_weights_give_finite_and_varied_logits(family, quantization, tmp_path):
    make_config(family).save_pretrained(tmp_path)
    ops = CpuOps(1)
    weights = random_weights(load_spec(tmp_path), ops, torch.bfloat16, quantization)
    logprobs = Driver(tmp_path, ops, weights=weights).logprobs(TOKENS[:20])
    assert logprobs.isfinite().all()
    assert logprobs.std(0).min() > 0
