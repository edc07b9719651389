"""What a start with images reports while it loads, and how it treats a damaged encoder."""

import logging
from unittest import mock

import pytest
import torch

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.errors import ConfigError
from appliance.wire import Launch
from appliance.worker import boot
from tests.support.checkpoints import edit_tensors
from tests.support.vision import save_vision_checkpoint


def start(folder, **options):
    model = ModelConfig(str(folder), max_context=64, images=True)
    cache = CacheConfig(device_mib=8, host_mib=0)
    return boot.boot(Launch(str(folder), model, EngineConfig("cpu", threads=1), cache), **options)


@pytest.mark.parametrize(("value", "found"), [(torch.nan, "finite"), (0, "the same scores")])
def test_a_damaged_encoder_stops_the_start(value, found, tmp_path):
    folder = save_vision_checkpoint(tmp_path, "idefics3")
    name = "model.connector.modality_projection.proj.weight"
    edit_tensors(folder, lambda tensors: tensors[name].fill_(value))
    with (
        mock.patch.object(boot, "check_answers"),  # the decoder's weights are random
        pytest.raises(ConfigError, match=f"fails on its first image .*{found}"),
    ):
        start(folder, passages=list)


def test_the_share_of_loaded_weights_rises_to_one(tmp_path, caplog):
    caplog.set_level(logging.INFO, "appliance")
    with mock.patch.object(boot, "REPORT_SECONDS", 0):
        start(save_vision_checkpoint(tmp_path, "qwen3_5_moe"))
    shares = [record.share for record in caplog.records if record.msg == "weights_loading"]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)
    assert 0.7 < shares[-2] < 1
    assert len(set(shares)) > 50
