"""The simulation passes, reaches every state, and fails when a fault is planted."""

import pytest
from msgspec.structs import replace

from appliance.engine.kv_cache.arenas import DeviceArena, HostArena
from appliance.engine.kv_cache.block_hash import BlockHasher
from appliance.engine.kv_cache.block_pool import BlockPool
from appliance.engine.kv_cache.groups import AttentionGroup, StepBlocks
from appliance.engine.kv_cache.manager import KVCacheManager
from appliance.engine.kv_cache.offload import OffloadManager
from appliance.engine.scheduler.admission import Admission
from appliance.engine.scheduler.prefix_waits import PrefixWaits
from appliance.engine.scheduler.scheduler import Scheduler
from appliance.engine.sequence import SequenceGroup
from appliance.spec.kv_cache import SlidingWindow
from tests.engine.fake_runner import FakeRunner
from tests.engine.rig import Rig
from tests.engine.simulation import simulate_all

pytestmark = pytest.mark.slow

# Each of these seeds is the first to show one of the faults, so they are tried first.
RARE_SEEDS = (637, 452, 243, 77)


def test_random_schedules_read_no_wrong_block_leak_nothing_and_end():
    events = simulate_all(range(1000))
    phases = ("compiling", "queued", "following", "loading", "prefill", "decode")
    expected = [f"aborted while {phase}" for phase in phases]
    expected += [f"ended by {finish}" for finish in ("stop", "length", "rejected", "error")]
    expected += ["preemptions", "host hits", "host evictions", "restores", "rejected drafts"]
    expected += ["partial blocks hit", "compactions", "hits inside a tile"]
    expected += ["tiles encoded in slices", "tiles abandoned", "tiles evicted"]
    assert [event for event in expected if events[event] < 5] == []


def transfers_do_not_wait_for_compute(patch):
    patch.setattr(FakeRunner, "may_copy", lambda *_: True)


def a_block_is_reused_during_a_transfer(patch):
    """Transfers pin nothing. The check of reference counts is off, so the contents must show it."""
    copy = OffloadManager._copy

    def copy_unpinned(offload, on_device, on_host, **way):
        copy(offload, on_device, on_host, **way)
        on_device.pins = on_host.pins = 0

    patch.setattr(OffloadManager, "_copy", copy_unpinned)
    patch.setattr(BlockPool, "unpin", lambda *_: None)
    patch.setattr(Rig, "check_accounts", lambda rig: None)


def a_host_page_is_freed_twice(patch):
    deallocate = HostArena.deallocate

    def deallocate_twice(arena, block):
        deallocate(arena, block)
        arena._loose.append(block.page)

    patch.setattr(HostArena, "deallocate", deallocate_twice)


def a_sequence_runs_before_its_load_is_done(patch):
    patch.setattr(KVCacheManager, "is_loading", lambda *_: False)


def aborted_sequences_keep_their_blocks(patch):
    release = KVCacheManager.release
    patch.setattr(
        KVCacheManager, "release", lambda c, s, **how: c.is_loading(s) or release(c, s, **how)
    )


def ended_sequences_are_remembered(patch):
    patch.setattr(PrefixWaits, "forget", lambda *_: None)


def nobody_is_preempted(patch):
    patch.setattr(Scheduler, "_make_room", lambda scheduler: scheduler._out_of_blocks.clear())


def followers_are_never_woken(patch):
    build = PrefixWaits.__init__
    patch.setattr(PrefixWaits, "__init__", lambda waits, cache, _: build(waits, cache, id))
    patch.setattr(Rig, "abort", lambda *_: None)


def hashes_ignore_the_salt(patch):
    build = BlockHasher.__init__
    patch.setattr(
        BlockHasher, "__init__", lambda h, key, r: build(h, key, replace(r, cache_salt=""))
    )


def a_snapshot_outlives_a_rejected_draft(patch):
    patch.setattr(KVCacheManager, "drop_unreached_checkpoints", lambda *_: None)


def the_runner_is_not_told_what_is_unsettled(patch):
    forward = FakeRunner.forward
    patch.setattr(FakeRunner, "forward", lambda r, step: forward(r, replace(step, unsettled=[])))


def a_reused_block_is_taken_to_have_a_drafts_kv(patch):
    take = BlockPool.take

    def take_as_drafted(pool, *arguments):
        block = take(pool, *arguments)
        block.has_draft_kv = True
        return block

    patch.setattr(BlockPool, "take", take_as_drafted)


def a_state_is_not_restored(patch):
    move_into = StepBlocks.move_into

    def move_without_restores(blocks, step):
        blocks.restores.clear()
        move_into(blocks, step)

    patch.setattr(StepBlocks, "move_into", move_without_restores)


def a_window_is_one_token_short(patch):
    def too_late(kind, boundary):
        return max(0, 16 * boundary - kind.window + 2) // 16

    patch.setattr(SlidingWindow, "first_needed", too_late)


def a_hit_skips_prompt_scores(patch):
    place, needs_scores = Admission._try_to_admit, SequenceGroup.needs_scores

    def place_blindly(admission, sequence):
        SequenceGroup.needs_scores = False
        placed = place(admission, sequence)
        SequenceGroup.needs_scores = needs_scores
        return placed

    patch.setattr(SequenceGroup, "needs_scores", needs_scores)
    patch.setattr(Admission, "_try_to_admit", place_blindly)


def a_partial_block_counts_a_token_that_was_only_sampled(patch):
    release = KVCacheManager.release

    def release_late(cache, sequence, **how):
        if sequence.computed % 16 and sequence.computed == len(sequence.tokens) - 1:
            sequence.computed += 1
        release(cache, sequence, **how)

    patch.setattr(KVCacheManager, "release", release_late)


def the_host_is_used_before_it_is_pinned(patch):
    grow = HostArena.grow_to
    patch.setattr(HostArena, "grow_to", lambda arena, pages: grow(arena, pages + 1))


def steps_wait_for_transfers(patch):
    schedule = Scheduler.schedule

    def schedule_when_copied(scheduler, *arguments):
        offload = scheduler._cache.offload
        return (
            None
            if offload.busy and offload._runner.stuck_polls
            else schedule(scheduler, *arguments)
        )

    patch.setattr(Scheduler, "schedule", schedule_when_copied)


def a_prompt_runs_before_its_blocks_are_placed(patch):
    place = OffloadManager.place
    patch.setattr(OffloadManager, "place", lambda *block, **how: place(*block, **how) or True)


def compaction_copies_nothing(patch):
    patch.setattr(FakeRunner, "move", lambda *_: None)


def tables_do_not_follow_a_moved_block(patch):
    patch.setattr(KVCacheManager, "_follow_moves", lambda _: None)


def compaction_moves_a_block_during_its_transfer(patch):
    compact = DeviceArena._compact

    def compact_blindly(arena, pages):
        pins = {block: block.pins for block in arena._blocks.values()}
        for block in pins:
            block.pins = 0
        first = compact(arena, pages)
        for block, count in pins.items():
            block.pins = count
        return first

    patch.setattr(DeviceArena, "_compact", compact_blindly)


def transfers_do_not_wait_for_moves(patch):
    patch.setattr(FakeRunner, "may_copy", lambda runner, steps, _: steps <= runner.steps_run)


def a_load_moves_blocks_after_the_step_is_complete(patch):
    send, complete = OffloadManager.send, KVCacheManager.finish_step

    def complete_without_loads(cache, sequences, step):
        cache.offload.make_room = lambda *_: None
        complete(cache, sequences, step)
        del cache.offload.make_room

    patch.setattr(KVCacheManager, "finish_step", complete_without_loads)
    patch.setattr(OffloadManager, "send", lambda offload: offload.make_room() or send(offload))


def scattered_pages_are_never_gathered(patch):
    patch.setattr(DeviceArena, "_compact", lambda *_: None)


def gaps_merge_while_one_is_still_in_use(patch):
    add_gap = DeviceArena._add_gap

    def add_and_merge(arena, page, pages):
        add_gap(arena, page, pages)
        larger = arena._next_size.get(pages)
        if larger and page < arena._end and arena._gaps[pages].pop(page // larger, None):
            add_gap(arena, page - page % larger, larger)

    patch.setattr(DeviceArena, "_add_gap", add_and_merge)


def a_chunk_is_counted_as_one_page(patch):
    lacking = AttentionGroup.lacking
    patch.setattr(AttentionGroup, "lacking", lambda *group: min(lacking(*group), 1))


def a_block_is_taken_for_clean_without_a_copy(patch):
    copy = OffloadManager._copy

    def load_only(offload, *arguments, to_host):
        return 0 if to_host else copy(offload, *arguments, to_host=False)

    patch.setattr(OffloadManager, "_copy", load_only)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (transfers_do_not_wait_for_compute, "wrong (KV|state) read"),
        (a_block_is_reused_during_a_transfer, "wrong (KV|state) read"),
        (a_host_page_is_freed_twice, "share a page|wrong"),
        (a_sequence_runs_before_its_load_is_done, "wrong (KV|state) read"),
        (aborted_sequences_keep_their_blocks, "leaked or lost|no progress"),
        (ended_sequences_are_remembered, "outlives its sequence"),
        (nobody_is_preempted, "no progress"),
        (followers_are_never_woken, "no progress"),
        (hashes_ignore_the_salt, "wrong (KV|state) read"),
        (a_snapshot_outlives_a_rejected_draft, "wrong state read"),
        (the_runner_is_not_told_what_is_unsettled, "wrong"),
        (a_reused_block_is_taken_to_have_a_drafts_kv, "wrong KV read"),
        (a_state_is_not_restored, "wrong state read"),
        (a_window_is_one_token_short, "wrong KV read"),
        (a_hit_skips_prompt_scores, "wrong answer"),
        (a_partial_block_counts_a_token_that_was_only_sampled, "wrong KV read"),
        (the_host_is_used_before_it_is_pinned, "outside the pinned memory"),
        (steps_wait_for_transfers, "waits for the host"),
        (a_prompt_runs_before_its_blocks_are_placed, "outside the memory plan"),
        (compaction_copies_nothing, "wrong (KV|state) read"),
        (tables_do_not_follow_a_moved_block, "wrong (KV|state) read"),
        (compaction_moves_a_block_during_its_transfer, "wrong (KV|state) read"),
        (transfers_do_not_wait_for_moves, "wrong (KV|state) read"),
        (a_load_moves_blocks_after_the_step_is_complete, "wrong (KV|state) read"),
        (scattered_pages_are_never_gathered, "waits for the host"),
        (gaps_merge_while_one_is_still_in_use, "share a page|wrong"),
        (a_chunk_is_counted_as_one_page, "over budget|waits for the host"),
        (a_block_is_taken_for_clean_without_a_copy, "wrong (KV|state) read"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        simulate_all([*RARE_SEEDS, *range(1000)])
