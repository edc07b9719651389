"""Quantized checkpoints give what their own libraries get out of them."""

import itertools
import shutil

import pytest
import torch

from appliance.errors import ConfigError
from appliance.ops.cpu import CpuOps
from appliance.ops.cpu.native import best_build
from appliance.spec import load_spec
from benchmarks.random_weights import random_weights
from tests.model.driver import Driver
from tests.model.loader.expected import PACKED, assert_as_expected
from tests.model.quantized import EXEMPT, quantize_checkpoint
from tests.support.checkpoints import (
    edit_tensors,
    make_model,
    random_tokens,
    reference_logprobs,
    save_checkpoint,
    save_model,
)

pytestmark = pytest.mark.slow

# These bound the error in a logprob on the CPU kernels, which round the inputs of every format but
# FP8 to int8. The largest errors are 0.006 for FP8, 0.056 for FP4 and 0.075 for the integers.
CPU_TOLERANCES = {"fp8": 0.01, "nvfp4": 0.075, "mxfp4": 0.075, "int8": 0.1, "int4": 0.1}
if best_build() == "avx512_bf16":  # It rounds FP8's inputs to bfloat16, and its error is 0.016.
    CPU_TOLERANCES["fp8"] = 0.025


def edited(name, tmp_path, edit):
    folder = shutil.copytree(PACKED / name, tmp_path / name)
    edit_tensors(folder, edit)
    return folder


@pytest.mark.parametrize("name", sorted(folder.name for folder in PACKED.iterdir()))
def test_equals_the_library_that_packed_it(name):
    # llmcompressor dequantizes to bfloat16, and so does our loader for Mamba's step sizes.
    rounds = name.startswith("llmcompressor") or "nemotron" in name
    assert_as_expected(PACKED / name, tolerance=0.015 if rounds else 6e-3)
    kinds = [form.kind for form in load_spec(PACKED / name).formats.declared]
    assert_as_expected(PACKED / name, CpuOps(1), max(CPU_TOLERANCES[kind] for kind in kinds))


@pytest.mark.parametrize("method", ["fp8", "gptq"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma4_moe", "qwen3_5_moe"])
def test_any_family_can_be_quantized(family, method, tmp_path):
    folder, tokens = save_checkpoint(tmp_path / "model", family), random_tokens(50)
    expected = reference_logprobs(quantize_checkpoint(folder, method), tokens)
    torch.testing.assert_close(Driver(folder).logprobs(tokens), expected, atol=0.015, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"method": "mxfp4"}),
        ("qwen3_next", {"method": "fp8", "exempt": EXEMPT + "|.*in_proj_ba"}),
        ("phi3", {"method": "gptq"}),
        ("qwen2", {"method": "gptq", "exempt": EXEMPT + "|.*(k|up)_proj", "act_order": True}),
    ],
    ids=str,
)
def test_fused_and_partly_quantized_matrices(family, options, tmp_path):
    folder, tokens = save_checkpoint(tmp_path / "model", family), random_tokens(50)
    expected = reference_logprobs(quantize_checkpoint(folder, **options), tokens)
    torch.testing.assert_close(Driver(folder).logprobs(tokens), expected, atol=0.015, rtol=0)


def test_experts_stacked_by_input_give_the_same_bits(tmp_path):
    """Qwen3-VL is published with its experts, and their FP8 scales, transposed."""
    folder = save_model(
        tmp_path / "model", make_model("qwen3_vl_moe").bfloat16(), save_original_format=False
    )
    quantize_checkpoint(folder, "fp8")
    expected = Driver(folder).logprobs(random_tokens(20))

    def transpose(tensors):
        assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape[1:] == (128, 64)
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}

    edit_tensors(folder, transpose)
    assert torch.equal(Driver(folder).logprobs(random_tokens(20)), expected)


@pytest.mark.parametrize(
    ("name", "part", "byte", "message"),
    [
        ("llmcompressor-nvfp4", "weight_scale", 0x7F, "NaN or negative"),
        ("llmcompressor-nvfp4", "weight_scale", 0xB8, "NaN or negative"),
        ("llmcompressor-mxfp4", "weight_scale", 0xFF, "NaN or negative"),
        ("llmcompressor-nvfp4", "weight_global_scale", 0, "not finite"),
    ],
)
def test_scales_that_are_no_scales_are_refused(name, part, byte, message, tmp_path):
    def damage(tensors):
        tensors[f"{MODULE}.{part}"].view(torch.uint8).fill_(byte)

    with pytest.raises(ConfigError, match=rf"k_proj\.{part} .*{message}"):
        Driver(edited(name, tmp_path, damage))


@pytest.mark.parametrize("name", ["llmcompressor-mixture", "modelopt-nvfp4-nemotron", "gptq"])
def test_random_weights_have_the_checkpoints_formats(name):
    def packed(weights):
        matrices = [projection.packed for projection in weights.matrices.values()]
        stacks = itertools.chain(*weights.stacks.values())
        return [m.weight for m in matrices + [m for stack in stacks for m in stack.matrices]]

    def layout(weight):
        tensors = [weight] if torch.is_tensor(weight) else [weight.codes, weight.scales]
        return getattr(weight, "format", None), [(t.dtype, t.shape) for t in tensors]

    loaded = Driver(PACKED / name, dtype=torch.bfloat16)
    made_up = random_weights(loaded.spec, loaded.ops, torch.bfloat16, "none")
    assert list(map(layout, packed(made_up))) == list(map(layout, packed(loaded.weights)))
    assert Driver(PACKED / name, weights=made_up).logprobs([1, 2, 3]).isfinite().all()


def test_act_order_and_quantized_gates_in_a_hybrid(tmp_path):
    folder, tokens = (
        save_checkpoint(tmp_path / "model", "qwen3_5", dtype=torch.float16),
        random_tokens(50),
    )
    twin = quantize_checkpoint(folder, "gptq", exempt=".*(embed_tokens|conv1d)", act_order=True)
    expected = reference_logprobs(twin, tokens)
    torch.testing.assert_close(Driver(folder).logprobs(tokens), expected, atol=0.015, rtol=0)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3_moe", {"act_order": True}, r"experts\.0\.gate_proj has an activation order"),
        ("qwen3_moe", {"exempt": EXEMPT + r"|.*experts\.3\."}, r"\.3\.up_proj are stored in"),
    ],
)
def test_layouts_that_the_kernels_lack_are_refused(family, options, message, tmp_path):
    folder = save_checkpoint(tmp_path / "model", family)
    quantize_checkpoint(folder, "gptq", **options)
    with pytest.raises(ConfigError, match=message):
        Driver(folder)


def test_quantizing_twice_is_refused():
    with pytest.raises(ConfigError, match=r"already quantized \(awq\)"):
        Driver(PACKED / "awq", quantization="int8")


MODULE = "model.layers.0.self_attn.k_proj"


def test_a_bias_of_zeros_is_harmless_and_any_other_is_refused(tmp_path):
    def with_bias(value):
        return lambda tensors: tensors.update({f"{MODULE}.bias": torch.full((64,), value)})

    assert_as_expected(edited("gptq", tmp_path / "zeros", with_bias(0.0)))
    with pytest.raises(ConfigError, match=r"k_proj\.bias is not zero"):
        Driver(edited("gptq", tmp_path / "ones", with_bias(1.0)))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (torch.arange(64) % 3, "does not make groups of 32"),
        (torch.arange(64) % 2, "different activation orders"),
    ],
)
def test_bad_activation_orders_are_refused(groups, message, tmp_path):
    change = {f"{MODULE}.g_idx": groups.int()}
    with pytest.raises(ConfigError, match=message):
        Driver(edited("gptq-v2", tmp_path, lambda tensors: tensors.update(change)))


@pytest.mark.parametrize("stored", [0x8888_8888 - (1 << 32), 0, None])
def test_symmetric_gptq_has_a_zero_of_8_whatever_it_stores(stored, tmp_path):
    def change(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors.pop(name) if stored is None else tensors[name].fill_(stored)

    assert_as_expected(edited("gptq", tmp_path, change))
