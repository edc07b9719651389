"""The sanity check: makes sure that the model gives sound answers before anyone is served.

It sends ordinary requests to an engine core that is thrown away afterwards. So it uses the same
runner, kernels, graphs, tiers and draft as serving does, and leaves nothing in the cache or in the
statistics. docs/internals/models.md explains its limits.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from appliance.engine.core import EngineCore
from appliance.errors import ConfigError
from appliance.wire import (
    MAX_TOP_LOGPROBS,
    ImageTile,
    Passage,
    Pixels,
    Ready,
    Request,
    Sampling,
    Score,
    Stats,
)

REPEATS = 3
MAX_SENTENCE_TOKENS = 28
MAX_INTRODUCTION_TOKENS = 384
# Sound models copy with a loss of about 0.1 nats a token, and broken ones with about 10. A sentence
# that a tiny context has cut short is harder to copy, and is allowed twice the loss.
MAX_COPY_LOSS, SHORT_SENTENCE_TOKENS = 2.0, 12
# How far the likeliest logprobs of two runs may be apart on average. A CPU's runs are equal. A
# GPU's kernels round activations to 16 or 8 bits, and which kernel runs depends on the batch.
CPU_TOLERANCE, GPU_TOLERANCE = 0.1, 1.5
DECODED_TOKENS = 10  # drafting begins only after a few steps have been timed
BATCH_SEQUENCES = 4
SHORT_RUN_TOKENS = 4  # the checks of a batch and of the host tier decode this many

_WEIGHT_CAUSES = (
    "the checkpoint may be damaged or misread (check its quantization_config, its tokenizer and "
    "model.config_overrides), its activations may overflow model.dtype, or a kernel may be wrong "
    "(`appliance selftest` tries each). If these weights were never trained, set "
    "model.sanity_check = false"
)
_KERNEL_CAUSES = (
    "a kernel, the driver or the hardware is probably at fault; `appliance selftest` tries each "
    "kernel"
)
_HOST_CAUSES = (
    "the copies between the tiers, or the host's memory, are probably at fault; cache.host_mib = 0 "
    "switches that tier off"
)

log = logging.getLogger(__name__)


class _CheckError(Exception):
    """Says what a check found. The caller adds where that was, and the likely causes."""


class _Text(NamedTuple):
    """A passage as it was scored in prefill. The other runs are compared with these scores."""

    tokens: list[int]
    copy_start: int  # the last repeat has begun before this position, and can be copied from here
    scores: dict[int, Score]  # by the position of the token that was scored

    @property
    def allowed_loss(self) -> float:
        is_short = len(self.tokens) - self.copy_start < SHORT_SENTENCE_TOKENS
        return 2 * MAX_COPY_LOSS if is_short else MAX_COPY_LOSS

    @property
    def copy_loss(self) -> float:
        return -fmean(self.scores[at].logprob for at in range(self.copy_start, len(self.tokens)))


class _Reply(NamedTuple):
    tokens: list[int]
    scores: list[Score]
    prompt_scores: list[Score]


def check_answers(
    engine: EngineCore, ready: Ready, passages: Sequence[Passage], on_progress: Callable[[], None]
) -> None:
    """Raises a ConfigError that names the first check to fail, and its likely causes."""
    began, client = time.monotonic(), _Client(engine, on_progress)
    with _blaming("in prefill", _WEIGHT_CAUSES):
        text = _copied_text(client, passages, ready.max_context)
    tolerance = GPU_TOLERANCE if engine.device.has_16_bit_activations else CPU_TOLERANCE
    differences: dict[str, float] = {}

    def compare(name: str, where: str, causes: str, starts: Sequence[int], count: int) -> None:
        with _blaming(where, causes):
            differences[name] = difference = _decode_difference(client, text, starts, count)
            if not difference <= tolerance:
                raise _CheckError(
                    f"the logprobs differ from those of prefill by {difference:.2f} on average, "
                    f"where {tolerance} is allowed"
                )

    start, last_start = text.copy_start, len(text.tokens) - 2
    compare("decode", "in decode", _KERNEL_CAUSES, [start], DECODED_TOKENS)
    starts = [min(start + row, last_start) for row in range(BATCH_SEQUENCES)]
    compare("batch", "in a batch", _KERNEL_CAUSES, starts, SHORT_RUN_TOKENS)
    if ready.host_tokens:
        where = "after a trip through the host tier"
        with _blaming(where, _HOST_CAUSES):
            engine.offload_cache()
            client.run([])
            # Another prompt overwrites the freed blocks, so that a copy that does nothing shows.
            client.run([Request(0, text.tokens[::-1], max_tokens=0)])
        compare("host_tier", where, _HOST_CAUSES, [start], SHORT_RUN_TOKENS)

    stats = client.stats
    if not stats.host.hit_tokens_total:  # the context or the host tier is too small for a block
        differences.pop("host_tier", None)
    if stats.drafted_tokens_total and not stats.accepted_tokens_total:
        hint = "the answers are right, but this draft may be for another model and only cost time"
        log.warning("drafts_rejected", extra={"drafted": stats.drafted_tokens_total, "hint": hint})
    log.info(
        "sanity_check_passed",
        extra={
            "copy_loss": round(text.copy_loss, 2),
            "differences": {name: round(value, 3) for name, value in differences.items()},
            "host_hit_tokens": stats.host.hit_tokens_total,
            "drafted_tokens": stats.drafted_tokens_total,
            "seconds": round(time.monotonic() - began, 2),
        },
    )


def generate_once(engine: EngineCore) -> None:
    """Checks only that a token gets a finite score, which even untrained weights should pass."""
    try:
        _Client(engine, lambda: None).run([Request(0, [0, 1], 2, Sampling(temperature=0))])
    except _CheckError as error:
        raise ConfigError(
            f"the model fails its first generation ({error}): its weights may be damaged, or "
            "overflow model.dtype"
        ) from None


def check_images(engine: EngineCore, *, is_trained: bool) -> None:
    """Shows the model a dark tile and a light one, each in a prompt of the same tokens.

    This runs the whole encoder once before any user does. Both prompts must get finite scores, and
    trained weights must give them different ones. What the model makes of a tile is not judged.
    """
    images = engine.runner.capacity.images
    assert images is not None
    columns = min(2, images.max_tile_tokens)
    client, scores = _Client(engine, lambda: None), []
    try:
        for shade in (32, 224):
            tile = ImageTile(1, 1, columns, bytes([shade]) * 32)
            request = Request(0, [0] * (columns + 2), 1, logprobs=MAX_TOP_LOGPROBS, images=(tile,))
            (reply,) = client.run([request], bytes([shade]) * (columns * images.token_bytes))
            scores.append(reply.scores[0].top)
        if is_trained and scores[0] == scores[1]:
            raise _CheckError("two different images give the same scores")
    except _CheckError as error:
        raise ConfigError(
            f"the model fails on its first image ({error}): the vision encoder's weights may be "
            "damaged, or overflow model.dtype; model.images = false serves text alone"
        ) from None


def _copied_text(client: "_Client", passages: Sequence[Passage], context: int) -> _Text:
    """Returns the first passage that the model can copy."""
    failed = []
    for passage in passages:
        tokens, copy_start = _fit(passage, context)
        request = Request(0, tokens, max_tokens=0, logprobs=MAX_TOP_LOGPROBS, score_prompt=True)
        (reply,) = client.run([request])
        text = _Text(tokens, copy_start, dict(enumerate(reply.prompt_scores, 1)))
        if text.copy_loss <= text.allowed_loss:
            return text
        failed.append(text)
    best = min(failed, key=lambda text: text.copy_loss)
    raise _CheckError(
        "the model cannot copy a sentence that it has just read twice (its loss is "
        f"{best.copy_loss:.1f} nats a token, where {best.allowed_loss} is allowed)"
    )


def _fit(passage: Passage, context: int) -> tuple[list[int], int]:
    """Returns the passage's tokens, cut to the context, and the position where copying starts."""
    introduction = passage.introduction
    room = (context - min(len(introduction), context // 4)) // REPEATS
    sentence = passage.sentence[: min(room, MAX_SENTENCE_TOKENS)]
    excess = len(introduction) - min(context - REPEATS * len(sentence), MAX_INTRODUCTION_TOKENS)
    if excess > 0:  # keep the first token, and the end, which opens the assistant's turn
        introduction = [introduction[0], *introduction[1 + excess :]]
    tokens = introduction + REPEATS * sentence
    return tokens, len(tokens) - len(sentence) + 1


def _decode_difference(client: "_Client", text: _Text, starts: Sequence[int], count: int) -> float:
    """Continues the text from all `starts` at once, and returns the worst row's mean difference."""
    requests = [
        Request(
            0,
            text.tokens[:start],
            max_tokens=min(count, len(text.tokens) - start),
            sampling=Sampling(temperature=0),
            logprobs=MAX_TOP_LOGPROBS,
            stable_length=start - 1,  # recurrent layers keep a checkpoint there
        )
        for start in starts
    ]
    by_row = []
    for start, reply in zip(starts, client.run(requests), strict=True):
        differences = []
        for position, (token, score) in enumerate(
            zip(reply.tokens, reply.scores, strict=True), start
        ):
            differences.append(logprob_difference(score, text.scores[position]))
            if token != text.tokens[position]:
                break  # from here on the two runs have different contexts
        by_row.append(fmean(differences[1:] or differences))  # the first came from prefill
    return max(by_row)


def logprob_difference(one: Score, other: Score) -> float:
    """Returns the mean difference in the logprobs of the tokens that either score finds likeliest.

    A token that a score does not list is given the lowest logprob that it does list.
    """
    ours, theirs = dict(one.top), dict(other.top)
    our_floor, their_floor = min(ours.values()), min(theirs.values())
    return fmean(
        abs(ours.get(token, our_floor) - theirs.get(token, their_floor))
        for token in ours.keys() | theirs.keys()
    )


@contextmanager
def _blaming(where: str, causes: str) -> Iterator[None]:
    try:
        yield
    except _CheckError as error:
        message = f"model.sanity_check failed {where}: {error}. Likely causes: {causes}"
        raise ConfigError(message) from None


class _Client:
    """Runs requests on an engine core to their end."""

    def __init__(self, engine: EngineCore, on_progress: Callable[[], None]) -> None:
        self._engine, self._on_progress = engine, on_progress
        self._ids = itertools.count()
        self.stats = Stats()

    def run(self, requests: Sequence[Request], pixels: bytes = b"") -> list[_Reply]:
        """Gives each request an id of its own, and returns once the engine has nothing to do."""
        replies = {next(self._ids): _Reply([], [], []) for _ in requests}
        for request_id, request in zip(replies, requests, strict=True):
            self._engine.receive(replace(request, id=request_id))
        while self._engine.busy:
            report = self._engine.step()
            self.stats = report.stats
            for wanted in report.wanted_pixels:
                self._engine.receive(Pixels(wanted.request, wanted.tile, pixels))
            for output in report.outputs:
                if output.error is not None:
                    raise _CheckError(output.error)
                reply = replies[output.sequence]
                reply.tokens.extend(output.tokens)
                reply.scores.extend(output.scores or ())
                reply.prompt_scores.extend((output.start and output.start.prompt_scores) or ())
            if report.progressed:
                self._on_progress()
        return list(replies.values())
