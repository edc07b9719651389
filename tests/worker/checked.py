"""Starts an engine in this process, with the sanity check that a server would give it."""

from appliance.config import CacheConfig, EngineConfig, ModelConfig
from appliance.front.text.model import load_text
from appliance.front.text.passages import sanity_passages
from appliance.spec import load_spec
from appliance.wire import Launch
from appliance.worker.boot import boot


def passages_of(folder):
    return sanity_passages(load_text(folder, ModelConfig(""), load_spec(folder).vocab_size))


def boot_checked(folder, *, device="cpu", passages=None, announce=lambda _: None, **settings):
    """Each keyword of `settings` is a field of Launch, or a table of changes to one."""
    model = ModelConfig(str(folder), **{"max_context": 128} | settings.pop("model", {}))
    engine = {"max_running": 4, "max_batch_tokens": 96, "threads": 1} | settings.pop("engine", {})
    cache = CacheConfig(**{"device_mib": 16, "host_mib": 16} | settings.pop("cache", {}))
    launch = Launch(str(folder), model, EngineConfig(device, **engine), cache, **settings)
    return boot(launch, announce, lambda: passages or passages_of(folder))


def passed(caplog):
    """Returns the log record of the last sanity check that passed."""
    return [record for record in caplog.records if record.msg == "sanity_check_passed"][-1]
