"""Each processor gets the fastest build of the CPU kernels that it can run."""

import errno
from unittest import mock

import pytest

from appliance.errors import ConfigError
from appliance.ops.cpu import CpuOps, native, operators

AVX2 = "sse2 avx avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"
AMX = f"{AVX512} avx512_vnni avx512_bf16 avx512vbmi amx_tile amx_bf16"


def x86(vendor, flags):
    return f"processor\t: 0\nvendor_id\t: {vendor}\nflags\t\t: {flags}\n"


@pytest.fixture
def cpu_info(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "CPU_INFO", tmp_path / "cpuinfo")
    return native.CPU_INFO


@pytest.mark.parametrize(
    ("text", "build"),
    [
        (x86("AuthenticAMD", f"{AVX512} avx512_vnni avx512_bf16 avx512vbmi"), "avx512_bf16"),
        (x86("GenuineIntel", f"{AVX512} avx512_vnni avx512_bf16 avx512vbmi"), "avx512"),
        (x86("GenuineIntel", AVX512), "avx2"),
        ("processor\t: 0\nFeatures\t: fp asimd asimddp\n", "neon"),
    ],
)
def test_a_processor_gets_its_fastest_build(cpu_info, text, build):
    cpu_info.write_text(text)
    assert native.best_build() == build


def test_a_processor_that_can_run_none_is_refused(cpu_info):
    cpu_info.write_text(x86("GenuineIntel", "sse2 avx"))
    with pytest.raises(ConfigError, match="need AVX2"):
        native.best_build()


@pytest.mark.parametrize(
    ("refusal", "build"), [(None, "avx512_amx"), (OSError(errno.EPERM, "no"), "avx512")]
)
def test_amx_is_used_only_if_the_system_allows_it(cpu_info, monkeypatch, caplog, refusal, build):
    cpu_info.write_text(x86("GenuineIntel", AMX))
    monkeypatch.setattr(native, "_request_amx", native._request_amx.__wrapped__)
    monkeypatch.setattr(native.libc, "call", mock.Mock(side_effect=refusal))
    assert native.best_build() == build
    native.libc.call.assert_called_with("arch_prctl", 0x1023, 18)
    assert ("amx_unused" in caplog.messages) == bool(refusal)


def off_by_much(out):
    out += 0.01


def off_by_a_bit_in_one_row(out):
    out *= 1 + 2**-22 * (len(out) == 1)


@pytest.mark.parametrize("fault", [None, off_by_much, off_by_a_bit_in_one_row])
def test_amx_kernels_that_fail_their_check_are_not_used(monkeypatch, caplog, fault):
    """This processor's own kernels stand in for those of AMX."""
    ops = CpuOps(1)
    linear = ops.linear
    if fault:
        ops.linear = lambda out, *arguments: linear(out, *arguments) or fault(out)
    monkeypatch.setattr(operators, "CpuOps", lambda *_: ops)
    assert operators._checked("avx512_amx") == ("avx512" if fault else "avx512_amx")
    assert ("amx_unused" in caplog.messages) == bool(fault)
