"""What a start reports while it loads."""

import logging
from unittest import mock

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.wire import Launch
from appliance.worker import boot
from tests.support.vision import save_vision_checkpoint


def test_the_share_of_loaded_weights_rises_to_one(tmp_path, caplog):
    caplog.set_level(logging.INFO, "appliance")
    folder = str(save_vision_checkpoint(tmp_path, "qwen3_5_moe"))
    model, cache = (
        ModelConfig(folder, max_context=64, images=True),
        CacheConfig(device_mib=8, host_mib=0),
    )
    with mock.patch.object(boot, "REPORT_SECONDS", 0):
        boot.boot(Launch(folder, model, EngineConfig("cpu", threads=1), cache))
    shares = [record.share for record in caplog.records if record.msg == "weights_loading"]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)
    assert 0.7 < shares[-2] < 1
    assert len(set(shares)) > 50
