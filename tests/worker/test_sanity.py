"""The sanity check passes sound models, and stops those with a planted fault."""

import logging
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import snapshot_download
from msgspec import structs

from appliance.errors import ConfigError
from appliance.model.loader import weights
from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.wire import Passage, Request, Stats
from appliance.worker import sanity
from tests.support.checkpoints import random_tokens, save_checkpoint
from tests.support.copier import save_copier
from tests.support.serving import SMALL_MODEL, SMALL_REVISION, Server
from tests.worker.checked import boot_checked, passages_of, passed

pytestmark = pytest.mark.slow

CANNOT_COPY = "sanity_check failed in prefill: the model cannot copy .* checkpoint may be damaged"
IN_DECODE = "sanity_check failed in decode: the logprobs differ .* a kernel"
IN_A_BATCH = "sanity_check failed in a batch: the logprobs differ"
FROM_THE_HOST = "sanity_check failed after a trip through the host tier: .* cache.host_mib"


@pytest.fixture(autouse=True)
def _log_info(caplog):
    caplog.set_level(logging.INFO, "appliance")


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    return save_copier(tmp_path_factory.mktemp("copier"))


@pytest.fixture(scope="module")
def trained():
    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download(SMALL_MODEL, revision=SMALL_REVISION, allow_patterns=patterns))


@pytest.mark.parametrize("context", [16, 17, 40, 128])
def test_a_sound_model_passes_in_any_context_and_leaves_no_trace(copier, caplog, context):
    engine, _ = boot_checked(copier, model={"max_context": context})
    assert passed(caplog).copy_loss < 1
    assert ("host_tier" in passed(caplog).differences) == (context > 17)
    assert structs.replace(engine.step().stats, host_tokens=None) == Stats()
    passage = passages_of(copier)[0]
    engine.receive(Request(0, (passage.sentence * 3)[: context - 1], max_tokens=1))
    outputs = [output for _ in range(9) for output in engine.step().outputs]
    assert outputs[0].start.cached_tokens == 0


def test_a_trained_model_passes_at_its_weakest(trained, caplog):
    boot_checked(trained, model={"quantization": "int4", "max_context": 16}, cache={"dtype": "fp8"})
    assert passed(caplog).copy_loss < sanity.MAX_COPY_LOSS


@pytest.mark.parametrize("settings", [{"engine": {"max_running": 1}}, {"cache": {"host_mib": 0}}])
def test_it_needs_neither_a_batch_nor_a_host_tier(copier, caplog, settings):
    boot_checked(copier, **settings)
    assert max(passed(caplog).differences.values()) == 0


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "nemotron_h"])
def test_every_kind_of_state_makes_the_trip_through_the_host(tmp_path, caplog, family):
    with mock.patch.object(sanity, "MAX_COPY_LOSS", 100):
        boot_checked(save_checkpoint(tmp_path, family), passages=[Passage([], random_tokens(28))])
    assert passed(caplog).host_hit_tokens >= 48
    assert passed(caplog).differences == {"decode": 0, "batch": 0, "host_tier": 0}


def test_one_passage_that_is_copied_is_enough(copier, caplog):
    """The copier looks at one token only, so it cannot copy a sentence that repeats a token."""
    ambiguous = Passage([], [token for word in range(14) for token in (99, word)])
    with mock.patch.object(sanity, "MAX_COPY_LOSS", 0.5):
        with pytest.raises(ConfigError, match=CANNOT_COPY):
            boot_checked(copier, passages=[ambiguous])
        boot_checked(copier, passages=[ambiguous, passages_of(copier)[1]])
    assert passed(caplog).copy_loss < 0.5


def test_the_passages_are_raw_text_a_chat_and_text_after_a_bos(trained, copier):
    raw, chat, after_bos = passages_of(trained)
    assert (raw.introduction, after_bos.introduction) == ([], [1])
    assert len(chat.introduction) > len(chat.sentence)
    assert len(passages_of(copier)) == 2  # it has no BOS


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_draft_takes_part_and_a_useless_one_is_named(copier, tmp_path, caplog, is_its_own):
    draft = copier
    if not is_its_own:
        draft = save_checkpoint(tmp_path, vocab_size=416)
        (draft / "tokenizer.json").write_bytes((copier / "tokenizer.json").read_bytes())
    boot_checked(copier, engine={"speculation": "draft"}, draft_folder=str(draft))
    assert passed(caplog).drafted_tokens
    assert ("drafts_rejected" in caplog.messages) != is_its_own


def in_matrices(ending, change):
    """Misreads every matrix whose last source has a name with this ending."""
    read_matrix = weights.read_matrix

    def misread(spec, modules, dtype):
        host = read_matrix(spec, modules, dtype)
        matches = spec.sources[-1].module.endswith(ending)
        return host._replace(weight=change(host.weight)) if matches else host

    return mock.patch.object(weights, "read_matrix", misread)


def zeros_off_by_one(weight):
    """Gives what symmetric GPTQ in groups of 32 would, if it were read with a zero of 9."""
    groups = weight.unflatten(1, (-1, 32))
    return (groups - groups.abs().amax(2, keepdim=True) / 7.5).flatten(1)


def key_heads_swapped(qkv):
    qkv[576:768] = qkv[576:768].roll(64, 0)
    return qkv


def in_attention(is_affected, change):
    """Changes the layer that `attend` sees, in steps for which `is_affected(batch)` holds."""
    attend = CpuOps.attend

    def wrong(ops, out, qkv, layer, cache, batch):
        attend(ops, out, qkv, change(layer) if is_affected(batch) else layer, cache, batch)

    return mock.patch.object(CpuOps, "attend", wrong)


def decodes(batch):
    return len(batch.positions) == len(batch.rows)


def in_copies(stream, change):
    """Has `change(target, source)` do the work of each copy on one of the device's streams."""
    initialize = CpuDevice.__init__

    def with_fault(device, ops):
        initialize(device, ops)
        setattr(device, stream, mock.Mock(wraps=getattr(device, stream), copy=change))

    return mock.patch.object(CpuDevice, "__init__", with_fault)


PLANTED_FAULTS = {
    "loader: zeros off by one": (in_matrices("_proj", zeros_off_by_one), CANNOT_COPY),
    "loader: inputs rotated": (in_matrices("o_proj", lambda w: w.roll(1, 1)), CANNOT_COPY),
    "loader: gate and up swapped": (in_matrices("up_proj", lambda w: w.roll(1536, 0)), CANNOT_COPY),
    "loader: key heads swapped": (in_matrices("v_proj", key_heads_swapped), CANNOT_COPY),
    "kernel: attention is not scaled": (
        in_attention(lambda _: True, lambda layer: replace(layer, scale=1.0)),
        CANNOT_COPY,
    ),
    "kernel: decode misses the first block": (
        in_attention(decodes, lambda layer: replace(layer, window=40)),
        IN_DECODE,
    ),
    "kernel: decode has a scale that is a fifth off": (
        in_attention(decodes, lambda layer: replace(layer, scale=layer.scale * 1.2)),
        IN_DECODE,
    ),
    "kernel: a batch sees too little": (
        in_attention(lambda batch: len(batch.rows) > 1, lambda layer: replace(layer, window=16)),
        IN_A_BATCH,
    ),
    "tiers: a store does nothing": (in_copies("to_host", lambda *_: None), FROM_THE_HOST),
    "tiers: a load does nothing": (in_copies("from_host", lambda *_: None), FROM_THE_HOST),
    "tiers: a load is half done": (
        in_copies("from_host", lambda to, data: to.view(2, -1)[0].copy_(data.view(2, -1)[0])),
        FROM_THE_HOST,
    ),
}


@pytest.mark.parametrize("name", PLANTED_FAULTS)
def test_a_planted_fault_stops_the_start(trained, name):
    fault, message = PLANTED_FAULTS[name]
    with fault, pytest.raises(ConfigError, match=message):
        boot_checked(trained, passages=passages_of(trained)[:1])


def test_a_server_checks_by_default_and_exits_with_78_on_nonsense(copier, tiny_model):
    with Server(copier, model={"sanity_check": None}) as server:
        server.start()
        assert server.logged("sanity_check_passed")
        moved = [
            s for s in server.samples() if s.value and ("_kv_" in s.name or "tokens" in s.name)
        ]
        assert {sample.name for sample in moved} == {"appliance_kv_capacity_tokens"}
    with Server(tiny_model, model={"sanity_check": None}) as server:
        assert server.launch().process.wait(120) == 78
        assert "model.sanity_check = false" in server.logged("fatal")[0]["error"]
        assert not server.logged("ready")
