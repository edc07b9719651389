"""Images are cached like text, their encoder is scheduled like prefill, and memory is bounded."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from appliance.engine.images import encoder_scheduler
from appliance.engine.images.encoder_cache import EncoderCache
from appliance.engine.images.encoder_scheduler import EncoderScheduler
from appliance.engine.images.pixels import PixelBuffer
from appliance.engine.kv_cache.block_hash import BlockHasher
from appliance.engine.sequence import SequenceGroup
from appliance.wire import Pixels
from tests.engine.fake_encoder import image_capacity, tile_at
from tests.engine.model import PLACEHOLDER
from tests.engine.rig import FULL, MIXES, RECURRENT, Rig, words
from tests.engine.simulation import IMAGE_SEED, simulate_all

any_mix = pytest.mark.parametrize("kinds", MIXES.values(), ids=MIXES)
either_loop = pytest.mark.parametrize("overlaps", [False, True])
either_direction = pytest.mark.parametrize("bidirectional", [False, True])
SEEDS = range(IMAGE_SEED, 5000, 5)


def image_rig(*kinds, largest=100, pool_tokens=200, bidirectional=False, token_work=8, **options):
    images = image_capacity(
        largest, pool_tokens=pool_tokens, bidirectional=bidirectional, token_work=token_work
    )
    return Rig(kinds or (FULL,), images=images, **{"draws": 128} | options)


def chat(*parts):
    """Returns a prompt and its tiles. A list is text, and a pair is an image and its tokens."""
    prompt, tiles = [], []
    for part in parts:
        if isinstance(part, tuple):
            tiles.append(tile_at(len(prompt), 1, part[1], part[0]))
        prompt += part if isinstance(part, list) else [PLACEHOLDER] * part[1]
    return {"prompt": prompt, "images": tuple(tiles)}


def encoded(rig):
    return rig.report.stats.encoded_tiles_total


@pytest.mark.parametrize(
    ("mix", "bidirectional"), [*((mix, False) for mix in MIXES), ("full+window", True)]
)
@pytest.mark.parametrize("from_host", [False, True])
def test_a_next_turn_needs_neither_the_pixels_nor_the_encoder(mix, bidirectional, from_host):
    rig = image_rig(*MIXES[mix], bidirectional=bidirectional, host=1000)
    turn = [words(21, 0), *((image, 100) for image in range(5)), words(3, 1)]
    rig.serve(**chat(*turn), max_tokens=5, stable_length=524)
    if from_host:
        rig.engine.offload_cache()
        rig.run()
    rig.pixel_haste = 0
    assert rig.serve(**chat(*turn, words(30, 2))) >= 512
    assert (encoded(rig), rig.wanted_pixels) == (5, [])
    assert (rig.report.stats.host.hit_tokens_total > 0) == from_host


def test_the_tile_that_a_next_turn_resumes_in_outlasts_tiles_that_the_kv_cache_covers():
    rig = image_rig(FULL, RECURRENT, pool_tokens=500)
    turn = [words(21, 0), (0, 100), words(3, 1)]
    rig.serve(**chat(*turn), stable_length=124)
    rig.serve(**chat(*((image, 100) for image in range(1, 9)), words(40, 2)), owner="other")
    assert rig.serve(**chat(*turn, words(30, 2))) == 112
    assert encoded(rig) == 9


@any_mix
def test_only_the_text_before_a_different_image_is_shared(kinds):
    rig = image_rig(*kinds)
    first = chat(words(70, 0), (0, 60), words(30, 1))
    (tile,) = first["images"]
    rig.serve(**first)
    others = [(tile_at(70, 1, 60, 1),), (replace(tile, rows=2, columns=30),), ()]
    assert all(rig.serve(first["prompt"], images=images) <= 64 for images in others)
    assert rig.serve(**first) == 144


def test_a_partly_filled_block_is_not_shared_between_images():
    rig = image_rig()
    rig.serve(**chat(words(18, 0), (0, 4), [1]))
    assert [rig.serve(**chat(words(18, 0), (image, 4), [1, 2])) for image in (1, 0)] == [16, 23]


def test_an_embedding_serves_other_prompts_of_its_own_tenant_and_salt_only():
    rig, counts = image_rig(), []
    for number, scope in enumerate([{}, {}, {"owner": "a"}, {"cache_salt": "a"}]):
        rig.serve(**chat(words(20, number), (0, 40)), **scope)
        counts.append(encoded(rig))
    assert counts == [1, 1, 2, 3]


@either_direction
@pytest.mark.parametrize("score_prompt", [False, True])
def test_the_choices_of_a_request_encode_each_image_once(bidirectional, score_prompt):
    rig = image_rig(bidirectional=bidirectional, overlaps=True)
    prompt = chat([1], (0, 100), (1, 100), (2, 100), [2])
    rig.ask(**prompt, max_tokens=9, choices=6, score_prompt=score_prompt, logprobs=0)
    rig.finish()
    assert encoded(rig) == 3


@either_loop
@pytest.mark.parametrize("work_seconds", [0.0002, 0.001, 0.004])
def test_a_stream_keeps_flowing_whatever_the_encoders_speed(overlaps, work_seconds):
    rig = image_rig(token_work=100, overlaps=overlaps)
    rig.runner.encoder.work_seconds = work_seconds
    rig.serve(words(500, 0))
    stream = rig.ask(words(5, 1), 1000)
    rig.step()
    began, image = rig.runner.now, rig.ask(**chat(*((image, 100) for image in range(3))))
    rig.finish()
    gaps = sorted(after - before for before, after in pairwise(rig.times[stream]))
    assert gaps[-1] < 0.7  # Its speed is unknown at first.
    assert gaps[-7] < 0.2
    assert rig.times[image][0] - began < 1.3 * 3 * 100 * 100 * work_seconds


@pytest.mark.parametrize("work_seconds", [0.0003, 0.003])
def test_the_encoders_time_counts_towards_its_tenants_share(work_seconds):
    rig = image_rig(token_work=100, device=4000, step_tokens=1024)
    rig.runner.encoder.work_seconds = work_seconds
    rig.ask(**chat(*((image, 100) for image in range(50))), owner="images")
    for number in range(100):
        rig.ask(words(300, number), owner="text", share=3)
    rig.run(until=lambda: len(rig.ended) == 90)
    assert 0.2 < 1 - 90 * 300 * 0.001 / rig.runner.now < 0.33


def test_a_request_that_waits_for_pixels_holds_up_nobody_and_is_no_stall():
    rig = image_rig(speculate=True)
    rig.pixel_haste = 0
    waiting, text = rig.ask(**chat((0, 50), [1])), rig.ask(words(400, 0), 60, temperature=0)
    rig.run(until=lambda: text in rig.ended)
    assert rig.report.stats.accepted_tokens_total > 0
    assert all(rig.step().progressed for _ in range(3))
    assert rig.engine.awaits_pixels
    rig.pixel_haste = 1
    rig.finish()
    assert rig.ended == [text, waiting]


def test_one_tenants_slow_images_leave_room_to_ask_for_anothers():
    rig = image_rig()
    rig.pixel_haste = 0
    for number in range(6):
        rig.ask(**chat([number], *((image, 100) for image in range(20))), owner="slow")
    rig.step()
    assert len(rig.wanted_pixels) == 2
    rig.wanted_pixels.clear()
    rig.pixel_haste = 1
    other = rig.ask(**chat((0, 100), (1, 100)), owner="other")
    rig.run(until=lambda: other in rig.ended, max_turns=50)
    rig.check_answer(other)


def test_small_tiles_do_not_keep_a_large_one_out_of_the_pool():
    rig = image_rig(pool_tokens=100, step_tokens=16, token_work=0.01)
    for owner in "abc":
        rig.ask(**chat(*((image, 20) for image in range(60))), owner=owner)
    for _ in range(5):
        rig.step()
    large = rig.ask(**chat((0, 100)), owner="large")
    rig.finish()
    assert rig.ended[0] == large
    assert rig.starts[large].steps < 40


def test_a_younger_sequence_is_preempted_for_the_blocks_of_a_whole_tile():
    rig = image_rig(*MIXES["full+window"], bidirectional=True, device=70, step_tokens=128)
    rig.pixel_haste = 0
    image = rig.ask(**chat(words(300, 0), (0, 100), [1]))
    for _ in range(6):
        rig.step()
    stream = rig.ask([1], 800)
    rig.run(until=lambda: rig.report.stats.device.usage_ratio > 0.93)
    assert not rig.preempted
    rig.pixel_haste = 1
    rig.finish()
    assert list(rig.preempted) == [stream]
    assert rig.times[image][0] < rig.times[stream][-200]


@any_mix
@either_direction
def test_a_request_that_is_preempted_in_its_images_gets_the_right_answer(kinds, bidirectional):
    rig = image_rig(*kinds, bidirectional=bidirectional, rows=2, token_work=30)
    for number in range(2):
        rig.ask(**chat([number], *((image + 9 * number, 100) for image in range(3))), max_tokens=3)
    for _ in range(4):
        rig.step()
    rig.ask([1], 3, owner="other")
    rig.finish()
    assert rig.preempted


@pytest.mark.parametrize(
    ("tiles", "cause"),
    [
        ([tile_at(0, 0, 4, 0)], "tile 0 has 0 tokens"),
        ([tile_at(0, 2, 51, 0)], "tile 0 has 102 tokens"),
        ([tile_at(0, 2, 2, 0), tile_at(3, 2, 2, 0)], "tile 1 starts before"),
        ([tile_at(197, 2, 2, 0)], "ends after the prompt"),
    ],
)
def test_bad_tiles_are_rejected(tiles, cause):
    rig = image_rig()
    rig.ask(words(200, 0), images=tuple(tiles))
    rig.run()
    assert rig.answers[0].finish == "rejected"
    assert cause in rig.errors[0]


def test_an_engine_without_an_encoder_rejects_images_and_ignores_pixels():
    rig = Rig()
    rig.ask(**chat((0, 4)))
    rig.engine.receive(Pixels(0, 0, b""))
    rig.run()
    assert "without an image encoder" in rig.errors[0]


def test_pixels_of_the_wrong_size_fail_their_request_alone():
    rig = image_rig()
    rig.pixel_haste = 0
    bad, other = rig.ask(**chat((0, 4))), rig.ask([1], 5)
    rig.step()
    for message in (Pixels(other, 0, b""), Pixels(bad, 9, b""), Pixels(bad, 0, bytes(31))):
        rig.engine.receive(message)
    rig.run()
    assert rig.errors == {bad: "image tile 0 has 31 bytes, not 32", other: None}


def hashes_see(patch, change):
    def build(hasher, secret, request, original=BlockHasher.__init__):
        original(hasher, secret, replace(request, images=tuple(map(change, request.images))))

    patch.setattr(BlockHasher, "__init__", build)


def hashes_ignore_the_digest(patch):
    hashes_see(patch, lambda tile: replace(tile, digest=bytes(32)))


def hashes_ignore_the_shape(patch):
    hashes_see(patch, lambda tile: replace(tile, rows=1, columns=tile.tokens))


def tenants_share_embeddings(patch):
    key = encoder_scheduler.tile_key
    patch.setattr(encoder_scheduler, "tile_key", lambda *pair: ("", *key(*pair)[1:]))


def a_chunk_does_not_wait_for_the_encoder(patch):
    def one_further(encoder, sequence, until=EncoderScheduler.encoded_until):
        return min(until(encoder, sequence) + 1, len(sequence.tokens))

    patch.setattr(EncoderScheduler, "encoded_until", one_further)


def a_tile_that_is_being_read_is_evicted(patch):
    encode = EncoderScheduler.encode

    def release_first(encoder, sequence, step, *limits):
        for other in list(encoder._cursors):
            if other.row in step.rows and other is not sequence:
                encoder.add_reads(other, step)
        return encode(encoder, sequence, step, *limits)

    patch.setattr(EncoderScheduler, "encode", release_first)


def an_abandoned_tile_is_kept_as_finished(patch):
    release = EncoderCache.release

    def release_finished(cache, tile, **how):
        tile.progress = 1 if tile.ref_count == 1 else tile.progress
        release(cache, tile, **how)

    patch.setattr(EncoderCache, "release", release_finished)


def the_runner_is_not_told_of_evictions(patch):
    allocate = EncoderCache.allocate
    patch.setattr(EncoderCache, "allocate", lambda c, key, size, _: allocate(c, key, size, []))


def a_chunk_cuts_a_bidirectional_tile(patch):
    patch.setattr(SequenceGroup, "last_chunk_end", lambda _, position: position)


def pixels_outlive_their_sequence(patch):
    patch.setattr(PixelBuffer, "forget", lambda *_: None)


def pixels_are_asked_for_without_a_limit(patch):
    patch.setattr(PixelBuffer, "is_within_share", lambda *_: True)
    patch.setattr(PixelBuffer, "has_room", lambda *_: True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (hashes_ignore_the_digest, "wrong (KV|state) read"),
        (hashes_ignore_the_shape, "wrong (KV|state) read"),
        (tenants_share_embeddings, "wrong embedding read"),
        (a_chunk_does_not_wait_for_the_encoder, "wrong embedding read"),
        (a_tile_that_is_being_read_is_evicted, "wrong embedding read|released too early"),
        (an_abandoned_tile_is_kept_as_finished, "wrong embedding read|two tiles at once"),
        (the_runner_is_not_told_of_evictions, "outside the pool|two tiles at once"),
        (a_chunk_cuts_a_bidirectional_tile, "a tile is cut"),
        (pixels_outlive_their_sequence, "outlives its sequence|no progress"),
        (pixels_are_asked_for_without_a_limit, "too many pixels"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        simulate_all(SEEDS)
