"""Chooses the default limits of a step from the memory that a GPU has beside the weights."""

from typing import NamedTuple

from appliance.capacity.devices import DeviceProperties
from appliance.capacity.pages import PageLayout
from appliance.config import EngineConfig
from appliance.spec.kv_cache import BLOCK_TOKENS

STEP_SHARE = 1 / 16  # a step's activations should take at most this share of that memory
ACTIVATION_BYTES = 32  # for each token and each unit of the hidden size, roughly
MIN_STEP_TOKENS = 512  # fewer would leave the GPU's arithmetic idle in prefill
MIN_ROWS = 16
SHORT_SEQUENCE_TOKENS = 256  # the batch has a row for each such sequence that the cache holds
SPARE_LOGIT_ROWS = 256  # for scoring prompts and for drafts


class StepLimits(NamedTuple):
    rows: int
    tokens: int
    logit_rows: int


def step_limits(
    engine: EngineConfig,
    device: DeviceProperties,
    layout: PageLayout,
    *,
    hidden_size: int,
    room_bytes: int | None,
) -> StepLimits:
    """Returns the configured limits, or else those that suit `room_bytes`. None is unlimited."""
    rows, tokens, logit_rows = engine.most_running, device.step_tokens, SPARE_LOGIT_ROWS
    if room_bytes is not None:
        # A window's blocks are held for the whole of a chunk, and two steps are in flight.
        window_bytes = sum(kind.block_bytes for kind in layout.kinds if kind.window) / BLOCK_TOKENS
        token_bytes = ACTIVATION_BYTES * hidden_size + 2 * window_bytes
        while tokens > MIN_STEP_TOKENS and tokens * token_bytes > STEP_SHARE * room_bytes:
            tokens //= 2
        sequence_bytes = layout.cached_pages(SHORT_SEQUENCE_TOKENS) * layout.page_bytes
        while rows > MIN_ROWS and rows // 2 * sequence_bytes > room_bytes:
            rows //= 2
        if engine.speculation == "off":
            logit_rows = min(logit_rows, tokens // 8)
    rows = engine.max_running or rows
    # Unless the tokens are set, every running request has room for one.
    return StepLimits(rows, engine.max_batch_tokens or max(tokens, rows), max(logit_rows, rows))
