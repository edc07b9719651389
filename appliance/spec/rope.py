"""The frequencies of rotary position embeddings, under each kind of scaling."""

import math

from appliance.spec.blocks import RopeSpec
from appliance.spec.settings import Settings

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
# M-RoPE has the frequencies of plain RoPE. `appliance.spec.vision` reads its sections.
_OTHER_NAMES = {"mrope": "default", "su": "longrope"}


def read_rope(settings: Settings, head_size: int) -> RopeSpec:
    """`settings` is one set of RoPE parameters, complete with its defaults."""
    kind = rope_kind(settings)
    fraction = settings.number("partial_rotary_factor", 1.0)
    rotary = int(head_size * fraction)
    if rotary % 16 or not 0 < rotary <= head_size:
        settings.refuse("partial_rotary_factor", "it must leave a multiple of 16 values of a head")
    theta = settings.number("rope_theta")
    if theta <= 1:
        settings.refuse("rope_theta", "it must be more than 1")
    # "proportional" takes the first frequencies of a whole head. The others span only `rotary`.
    span = head_size if kind == "proportional" else rotary
    plain = [theta ** (-2 * pair / span) for pair in range(rotary // 2)]
    if kind == "longrope":
        return _longrope(settings, plain)
    factor = 1.0 if kind == "default" else settings.number("factor", 1.0)

    magnitude = 1.0
    if kind == "llama3":
        slowed = _llama3_shares(settings, plain)
    elif kind == "yarn":
        factor = _stretch(settings)
        slowed, magnitude = _yarn_shares(settings, rotary, theta), _yarn_magnitude(settings, factor)
    else:
        slowed = [1.0] * len(plain)
    blended = (f * (1 - share + share / factor) for f, share in zip(plain, slowed, strict=True))
    return RopeSpec(tuple(blended), magnitude)


def rope_kind(settings: Settings) -> str:
    key = "rope_type" if "rope_type" in settings else "type"
    kind = settings.get(key, str, "default")
    kind = _OTHER_NAMES.get(kind, kind)
    if kind not in _KINDS:
        settings.require(key, *_KINDS)
    if kind in ("linear", "llama3"):
        settings.number("factor")
    return kind


def stretched_context(settings: Settings) -> int:
    """YaRN is usually switched on without raising `max_position_embeddings` to match."""
    if rope_kind(settings) != "yarn":
        return 0
    return int(settings.count("original_max_position_embeddings") * _stretch(settings))


def _longrope(settings: Settings, plain: list[float]) -> RopeSpec:
    def slowed(key: str) -> tuple[float, ...]:
        factors = settings.get(key, list[float])
        if len(factors) != len(plain) or not all(0 < factor < math.inf for factor in factors):
            settings.refuse(key, f"it must be {len(plain)} positive numbers")
        return tuple(frequency / factor for frequency, factor in zip(plain, factors, strict=True))

    for key in ("short_mscale", "long_mscale"):
        settings.require(key)
    original = settings.count("original_max_position_embeddings")
    growth = math.log(max(_stretch(settings), 1), max(original, 2))
    magnitude = settings.number("attention_factor", math.sqrt(1 + growth))
    return RopeSpec(slowed("short_factor"), magnitude, slowed("long_factor"), original)


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(1.0, max(0.0, (value - zero_at) / ((one_at - zero_at) or 1e-3)))


def _llama3_shares(settings: Settings, frequencies: list[float]) -> list[float]:
    """Returns each pair's share of the slowdown, by its rotations in the original context."""
    context = settings.count("original_max_position_embeddings")
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    return [1 - _ramp(context * frequency / math.tau, low, high) for frequency in frequencies]


def _stretch(settings: Settings) -> float:
    original = settings.count("original_max_position_embeddings")
    return settings.number("factor", settings.count("max_position_embeddings") / original)


def _yarn_shares(settings: Settings, rotary: int, theta: float) -> list[float]:
    context = settings.count("original_max_position_embeddings")

    def pair_with(turns: float) -> float:
        return rotary / 2 * math.log(context / (turns * math.tau), theta)

    low = pair_with(settings.number("beta_fast", 32))
    high = pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return [_ramp(pair, max(low, 0), min(high, rotary - 1)) for pair in range(rotary // 2)]


def _yarn_magnitude(settings: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (settings.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
    derived = (1 + growth * above) / (1 + growth * below) if above and below > 0 else 1 + growth
    # DeepSeek's distilled Qwen3 corrects that value with a factor, which SGLang applies too.
    return settings.number("attention_factor", derived * settings.number("attn_factor", 1.0))
