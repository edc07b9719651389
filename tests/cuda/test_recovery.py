"""A fault on the GPU stops the start, unless the engine can do without its cause in safe mode."""

import contextlib
import logging

import pytest

from appliance.errors import ConfigError
from appliance.front.text.passages import SENTENCE
from appliance.runner.kernel_checks.checks import checks_for
from appliance.runner.kernel_checks.compare import SelftestError
from appliance.runner.kernel_checks.usage import usage_of
from appliance.spec.drafts.models import load_models
from tests.cuda import faults
from tests.cuda.served import engine_environment
from tests.spec.published import write_config
from tests.support.copier import save_copier
from tests.support.serving import NAME, Server
from tests.worker.checked import boot_checked, passed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    return save_copier(tmp_path_factory.mktemp("copier"))


@pytest.mark.parametrize(("quantization", "cache"), [("none", "auto"), ("fp8", "fp8")])
def test_a_sound_gpu_passes_the_sanity_check(gpu, copier, caplog, quantization, cache):
    settings = {"model": {"quantization": quantization}, "cache": {"dtype": cache}}
    with caplog.at_level(logging.INFO):
        boot_checked(copier, device="cuda", engine={"speculation": "ngram"}, **settings)
    assert passed(caplog).differences.keys() == {"decode", "batch", "host_tier"}
    assert max(passed(caplog).differences.values()) < 0.3


@pytest.mark.parametrize(
    ("fault", "error", "message", "safe_mode_helps"),
    [
        (faults.missing_barrier, SelftestError, "attend .* differs from the reference", False),
        (faults.candidate_fails_after_its_trial, ConfigError, "sanity_check failed", True),
        (faults.loads_stop_arriving, ConfigError, "trip through the host tier", False),
    ],
)
def test_a_planted_fault_fails_the_start(emulator, copier, fault, error, message, safe_mode_helps):
    for safe_mode in (False, True):
        fails = not (safe_mode and safe_mode_helps)
        with (
            emulator() as gpu,
            fault(gpu),
            pytest.raises(error, match=message) if fails else contextlib.nullcontext(),
        ):
            boot_checked(copier, device="cuda", safe_mode=safe_mode)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK on /v1/completions
def test_a_server_whose_gpu_fails_the_sanity_check_serves_in_safe_mode(emulator, copier):
    model = {"sanity_check": None, "max_context": 128}
    engine = {"device": "cuda", "max_running": 4, "max_batch_tokens": 96, "stall_seconds": 600}
    environment = engine_environment(emulated=True) | {"CUDA_FAULT": "kernel_starts_too_early"}
    with Server(copier, model=model, engine=engine, cache={"device_mib": 16}) as server:
        server.start(env=environment)
        assert "sanity_check failed" in server.logged("safe_mode")[0]["error"]
        assert server.metric("appliance_safe_mode") == 1
        prompt = f"{SENTENCE} Violet otters"
        reply = server.sdk.completions.create(
            model=NAME, prompt=prompt, max_tokens=3, temperature=0
        )
        assert reply.choices[0].text == " sold nine brass"


@pytest.mark.parametrize(
    ("name", "quantization", "used", "unused"),
    [
        ("Llama-3.1-8B", "none", ["linear (16-bit)"], ["int", "fp", "experts", "cap", "gate"]),
        ("Llama-3.1-8B", "int4", ["linear (int4)", "embed (int8)"], ["16-bit", "fp"]),
        ("Qwen3-30B-A3B", "fp8", ["silu, fp8)", "linear (16-bit)"], ["silu, 16", "int4"]),
        ("gemma-4-E2B", "none", ["soft_cap", "gate (gelu_tanh)", "of 512"], ["delta", "of 64"]),
        ("Qwen3.5-27B", "none", ["delta_net", "gate (sigmoid)"], ["mamba", "experts"]),
    ],
)
def test_only_the_kernels_that_a_model_uses_are_checked(tmp_path, name, quantization, used, unused):
    models = load_models(write_config(tmp_path, name), None, "off")
    names = " | ".join(checks_for(usage_of(models, quantization)))
    assert [part for part in used + unused if part in names] == used
