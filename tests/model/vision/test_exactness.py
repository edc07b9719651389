"""On a CPU, a request with images gives the same bits however the engine schedules it."""

import pytest
import torch
from msgspec.structs import replace

from appliance.model.decoder import Decoder
from appliance.model.loader.weights import load_weights
from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.runner.model_runner import ModelRunner
from appliance.spec import load_spec
from appliance.spec.vision.capacity import image_capacity
from appliance.spec.vision.registry import with_images
from appliance.wire import Sampling
from tests.engine.rig import tight_capacity
from tests.model.vision.rig import add_mtp_head, make_engine, make_prompt, serve, start_runner
from tests.support.vision import PICTURE, picture, save_vision_checkpoint, some_vision_families

pytestmark = pytest.mark.slow

CONTEXT, STEP_TOKENS, ANSWER_TOKENS = 256, 128, 40
# Answers are kept to two tokens, so that they repeat themselves and some drafts are accepted.
FEW = {5: 30.0, 6: 30.0}
# The first two prompts have the same token ids, and differ only in their pixels.
PROMPTS = (
    (f"What is in {PICTURE} here?", [picture((200, 130), 1)]),
    (f"What is in {PICTURE} here?", [picture((200, 130), 2)]),
    (f"{PICTURE}{PICTURE}Both of them.", [picture((100, 190), 3), picture((200, 130), 1)]),
    ("This one has no image at all, and is only text.", []),
)


class Model:
    def __init__(self, folder):
        self.spec = with_images(load_spec(folder), folder, None)
        self.device = CpuDevice(CpuOps(1))
        weights = load_weights(folder, self.spec, self.device.ops, torch.bfloat16, "none")
        limits = {"max_tokens": STEP_TOKENS, "max_logit_rows": 32, "max_drafted_tokens": 32}
        self.decoder = Decoder(self.spec, weights, self.device.ops, max_context=CONTEXT, **limits)
        prompts = [make_prompt(folder, *prompt) for prompt in PROMPTS]
        self.pixels = {key: value for prompt in prompts for key, value in prompt.pixels.items()}
        self.requests = [
            prompt.request(number, ANSWER_TOKENS, Sampling(1, logit_bias=FEW), logprobs=3)
            for number, prompt in enumerate(prompts)
        ]
        self.cold = [self.serve(self.engine(), request)[0][0] for request in self.requests]

    def engine(self, *, spare=100, states=100, host=0, tokens=STEP_TOKENS, threads=1, **options):
        """The pool of embeddings holds little more than one tile, so its rows are reused."""
        limits = self.spec.vocab_size, CONTEXT, 8, tokens, 32, True
        capacity = tight_capacity(self.spec.cache_kinds(), spare, states, host, *limits)
        images = image_capacity(self.spec, 70)
        capacity = replace(capacity, images=replace(images, pool_tokens=images.max_tile_tokens + 9))
        runner = ModelRunner(self.device, self.decoder, capacity, encoder_threads=threads)
        return make_engine(runner, **options)

    def serve(self, engine, *requests):
        return serve(engine, requests or self.requests, self.pixels)


@pytest.fixture(scope="module", params=some_vision_families("qwen3_5", "qwen3_vl", "gemma4"))
def model(request, tmp_path_factory):
    return Model(save_vision_checkpoint(tmp_path_factory.mktemp("model"), request.param))


def test_the_pixels_matter(model):
    assert model.requests[0].prompt == model.requests[1].prompt
    assert model.cold[0].scores[0] != model.cold[1].scores[0]


def test_batched_and_then_cached(model):
    engine = model.engine()
    answers, first = model.serve(engine)
    assert answers == model.cold
    answers, second = model.serve(engine)
    assert answers == model.cold
    assert second.device.hit_tokens_total > first.device.hit_tokens_total + 100


def test_in_small_chunks_and_slices_and_with_more_threads(model):
    """Steps seem so slow that the scheduler gives each only a part of a tile's encoding."""
    tokens = 78 if model.spec.is_bidirectional else 19
    assert model.serve(model.engine(tokens=tokens, threads=2, step_seconds=0.2))[0] == model.cold


def test_loaded_from_the_host(model):
    engine = model.engine(host=100)
    model.serve(engine)
    engine.offload_cache()
    serve(engine, [], {})
    answers, stats = model.serve(engine)
    assert answers == model.cold
    assert stats.host.hit_tokens_total > 100


def test_preempted(model):
    requests = [replace(each, max_tokens=CONTEXT - len(each.prompt)) for each in model.requests]
    roomy, _ = model.serve(model.engine(), *requests)
    answers, stats = model.serve(model.engine(spare=10, states=3), *requests)
    assert answers == roomy
    assert stats.preemptions_total > 0


def test_speculated(model):
    answers, stats = model.serve(model.engine(speculate=True))
    assert answers == model.cold
    assert 0 < stats.accepted_tokens_total < stats.drafted_tokens_total


def test_speculated_with_a_draft_head(tmp_path):
    folder = add_mtp_head(save_vision_checkpoint(tmp_path, "qwen3_5"))
    prompt, results = make_prompt(folder, *PROMPTS[2]), []
    request = prompt.request(0, ANSWER_TOKENS, Sampling(1, logit_bias=FEW), logprobs=3)
    for speculation in ("off", "mtp"):
        limits = {"context": CONTEXT, "step_tokens": 32, "speculation": speculation}
        runner = start_runner(folder, CpuDevice(CpuOps(1)), torch.bfloat16, **limits)
        engine = make_engine(runner, speculate=speculation != "off")
        results.append(serve(engine, [request], prompt.pixels))
    (plain, _), (speculated, stats) = results
    assert speculated == plain
    assert 0 < stats.accepted_tokens_total < stats.drafted_tokens_total


def test_a_hit_that_ends_inside_a_tile(model):
    """The prompts part right after the image, so their last shared block ends inside it."""
    engine, first = model.engine(), model.requests[0]
    tile = first.images[-1]
    model.serve(engine, replace(first, stable_length=tile.end))
    second = replace(first, prompt=[*first.prompt[: tile.end], 1, 2, 3])
    answers, stats = model.serve(engine, second)
    if tile.tokens >= 16:  # the tiles of the tiny Idefics3 are shorter than a block
        assert tile.start < stats.device.hit_tokens_total < tile.end
    assert stats.encoded_tiles_total == len(first.images)
    assert answers == model.serve(model.engine(), second)[0]


def test_a_next_turn_encodes_nothing(model):
    engine, first = model.engine(), model.requests[2]
    (answer,), before = model.serve(engine, first)
    second = replace(first, prompt=first.prompt + answer.tokens + [1, 2, 3], max_tokens=8)
    answers, after = model.serve(engine, second)
    assert after.encoded_tiles_total == before.encoded_tiles_total == len(first.images)
    assert answers == model.serve(model.engine(), second)[0]
