"""Finds the settings that would let a device run more conversations, by planning with each."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from appliance.capacity.devices import DeviceProperties
from appliance.capacity.estimate import estimate
from appliance.capacity.pools import Capacity
from appliance.capacity.rules import launched_models
from appliance.config import Quantization
from appliance.errors import ConfigError
from appliance.wire import Launch

SHORT_TOKENS, MEDIUM_TOKENS = 4000, 32_000
CONVERSATION_TOKENS = (SHORT_TOKENS, MEDIUM_TOKENS, 128_000)
LEAST_GAIN = 1.2  # a smaller one is not worth what the setting costs
_MOST_ROWS = 1024


class Advice(NamedTuple):
    gain: float  # as a factor
    setting: str
    effect: str
    cost: str


def advise(
    launch: Launch, now: Capacity | None, device: DeviceProperties, ram_bytes: int
) -> list[Advice]:
    """Returns the advice with the largest gain first. `now` is None if the model does not fit."""
    advice = []
    for setting, cost, changed in _alternatives(launch, now):
        try:
            then = estimate(changed, launched_models(changed), device, ram_bytes)
        except ConfigError:
            continue
        gain, effect = _compare(now, then)
        if gain >= LEAST_GAIN:
            advice.append(Advice(gain, setting, effect, cost))
    return sorted(advice, reverse=True)


def _alternatives(launch: Launch, now: Capacity | None) -> Iterator[tuple[str, str, Launch]]:
    """Yields each setting with its cost. A plan refuses those that do not suit the checkpoint."""
    if launch.cache.dtype != "fp8":
        changed = replace(launch, cache=replace(launch.cache, dtype="fp8"))
        yield 'cache.dtype = "fp8"', "costs a little accuracy", changed
    costs: dict[Quantization, str] = {"fp8": "costs a little accuracy", "int4": "costs accuracy"}
    for quantization, cost in costs.items():
        changed = replace(launch, model=replace(launch.model, quantization=quantization))
        yield f'model.quantization = "{quantization}"', cost, changed
    if now is not None:
        rows = min(now.fitting_sequences(min(SHORT_TOKENS, now.max_context)), _MOST_ROWS)
        changed = replace(launch, engine=replace(launch.engine, max_running=rows))
        yield f"engine.max_running = {rows}", "slows each stream of a full batch", changed


def _compare(now: Capacity | None, then: Capacity) -> tuple[float, str]:
    """Returns the gain and its description, for the first measure that improves enough."""
    if now is None:
        return then.device_pages, f"makes it fit, with a context of {then.max_context:,} tokens"
    for tokens in (MEDIUM_TOKENS, min(SHORT_TOKENS, now.max_context)):
        before, after = now.running_sequences(tokens), then.running_sequences(tokens)
        if after >= LEAST_GAIN * before > 0:
            effect = f"runs {after:,} conversations of {tokens:,} tokens, up from {before:,}"
            return after / before, effect
    return then.max_context / now.max_context, f"allows a context of {then.max_context:,} tokens"
