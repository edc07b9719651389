"""A tenant alone has the whole engine, and tenants that compete get their shares."""

from collections import Counter
from concurrent.futures import Future

import pytest

from appliance.engine.kv_cache import eviction
from appliance.engine.scheduler import preemption, prefill_queue
from appliance.engine.scheduler.admission import Admission
from appliance.engine.step import COMPILER_THREADS
from appliance.engine.structured_output import compile_queue
from appliance.engine.tenants import RECENT_SECONDS, Tenants
from appliance.wire import Grammar
from tests.engine import contention
from tests.engine.model import Rule
from tests.engine.rig import MIXES, Rig, pages_of, words
from tests.engine.simulation import simulate_all

any_mix = pytest.mark.parametrize("kinds", MIXES.values(), ids=MIXES)
either_loop = pytest.mark.parametrize("overlaps", [False, True])
GRAMMAR = Grammar("6 -1")
# The first seeds give rare floods: a tenant needs its time slice, a short request needs another
# tenant's memory, and the host evicts while its pages are being copied.
SEEDS = [1198, 15, 409, 413, *range(40)]


def turns(rig, count):
    for _ in range(count):
        rig.step()


def running(rig):
    sequences = rig.engine._requests.sequences.values()
    return Counter(sequence.group.request.owner for sequence in sequences if sequence.row >= 0)


@pytest.mark.slow
def test_no_flood_keeps_another_tenant_waiting():
    events = simulate_all(SEEDS, contention.simulate)
    assert sum(times for event, times in events.items() if event.startswith("short")) > 300
    assert min(events[event] for event in ("preemptions", "time slices", "conversations kept")) > 0


def no_row_is_given_up(patch):
    patch.setattr(preemption.PreemptionPolicy, "is_owed_a_row", lambda *_: False)


def no_memory_is_given_up(patch):
    patch.setattr(preemption.PreemptionPolicy, "is_within_share", lambda *_: False)


def anybody_preempts_anybody(patch):
    policy = preemption.PreemptionPolicy
    patch.setattr(Tenants, "quota", lambda _, tenant, total: total)
    patch.setattr(policy, "beyond_share", lambda p, _, claimant: list(p._tenants.active))
    patch.setattr(contention, "SHORT_STEPS", 1000)


def nobody_gets_a_time_slice(patch):
    patch.setattr(preemption, "STALL_ROUNDS", 10**9)


def a_time_slice_never_ends(patch):
    patch.setattr(preemption, "SLICE_TOKENS", 10**9)
    patch.setattr(contention, "FLOODS", ("long answers",) * 3)
    patch.setattr(contention, "random_rig", lambda *_: Rig(rows=1))


def prompts_are_read_as_they_came(patch):
    patch.setattr(prefill_queue.PrefillQueue, "order", lambda _, prompts: list(prompts))


def decodes_may_fill_the_step(patch):
    patch.setattr(prefill_queue.PrefillQueue, "paused_decodes", lambda *_: set())
    patch.setattr(contention, "random_rig", lambda *_: Rig(rows=16, step_tokens=16))


def one_tenant_takes_every_compiler_thread(patch):
    def next_tenant(queue):
        free = queue._threads.total() < COMPILER_THREADS
        return (
            next((tenant for tenant, own in queue._queues.items() if own), None) if free else None
        )

    patch.setattr(compile_queue.CompileQueue, "_next", next_tenant)


def eviction_ignores_shares(patch):
    patch.setattr(eviction.EvictionPolicy, "_excess", lambda _, partition: partition.evictable)


def a_stalled_prompt_holds_up_the_queue(patch):
    place = Admission._try_to_admit

    def place_in_order(admission, sequence):
        oldest = min((line.by_age[0] for line in admission.waiting.by_tenant.values()), key=arrival)
        return sequence is oldest and place(admission, sequence)

    def arrival(sequence):
        return sequence.arrival

    patch.setattr(Admission, "_try_to_admit", place_in_order)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (no_row_is_given_up, "a short request waits"),
        (no_memory_is_given_up, "a short request waits"),
        (anybody_preempts_anybody, "it thrashes"),
        (nobody_gets_a_time_slice, "a tenant starves"),
        (a_time_slice_never_ends, "a time slice is too long"),
        (prompts_are_read_as_they_came, "a short request waits"),
        (decodes_may_fill_the_step, "a short request waits"),
        (one_tenant_takes_every_compiler_thread, "a short request waits"),
        (eviction_ignores_shares, "a conversation is flushed"),
        (a_stalled_prompt_holds_up_the_queue, "a short request waits"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        simulate_all(SEEDS, contention.simulate)


@any_mix
@either_loop
def test_a_tenant_has_every_row_until_another_comes_and_again_once_it_has_left(kinds, overlaps):
    rig = Rig(kinds, rows=14, overlaps=overlaps)
    rig.ask(words(20, 0), 100, choices=20, owner="a")
    turns(rig, 8)
    assert running(rig) == {"a": 14}
    rig.ask(words(20, 1), 30, choices=20, owner="b", share=3)
    turns(rig, 8)
    assert running(rig) == {"a": 4, "b": 10}
    turns(rig, 15)
    assert rig.report.stats.preemptions_total == 10
    rig.run(until=lambda: len(rig.ended) == 20)
    rig.step()
    assert running(rig) == {"a": 14}
    rig.finish()


def test_a_tenants_latest_request_sets_its_share():
    rig = Rig(rows=14)
    for owner in "ab":
        rig.ask([1], 50, choices=20, owner=owner)
    turns(rig, 2)
    assert running(rig) == {"a": 7, "b": 7}
    rig.ask([1], 50, owner="a", share=3)
    rig.step()
    assert running(rig) == {"a": 10, "b": 4}
    rig.finish()


@pytest.mark.parametrize("share", [5e-324, 1e6])
def test_the_most_uneven_shares_serve_both_tenants(share):
    rig = Rig(device=60)
    for number in range(12):
        rig.ask(words(200, number), 20, owner="ab"[number % 2], share=(share, 1)[number % 2])
    rig.finish()


@pytest.mark.parametrize("host", [0, 1000])
@either_loop
def test_a_tenant_has_all_the_memory_until_another_comes(host, overlaps):
    rig = Rig(device=200, host=host, rows=32, step_tokens=2048, overlaps=overlaps)
    for number in range(20):
        rig.ask(words(290, number), 14, owner="a")
    rig.run(until=lambda: len(rig.starts) >= 2)
    assert running(rig) == {"a": 10}
    for number in range(20):
        rig.ask(words(290, number), 14, owner="b")
    turns(rig, 3)
    assert running(rig) == {"a": 5, "b": 5}
    rig.finish()
    assert rig.report.stats.preemptions_total <= 5


@pytest.mark.parametrize("lengths", [(3000, 3000), (50, 3000), (3000, 50)])
def test_prefill_is_divided_by_share_whatever_the_prompts(lengths):
    rig = Rig(device=4000, rows=64, step_tokens=128)
    for owner, share, length in zip("ab", (1, 3), lengths, strict=True):
        for number in range(9000 // length):
            rig.ask(words(length, number), owner=owner, share=share)
    read = Counter()
    for _ in range(60):
        rig.step()
        step = rig.runner.steps[-1]
        for row, count in zip(step.rows, step.counts, strict=True):
            read[rig.requests[rig.runner.rows[row].join.sampling.seed].owner] += count
    assert 2.3 < read["b"] / read["a"] < 3.9  # far into a prompt, a token is more work


@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_prompt_that_waits_for_a_long_answer_holds_up_no_short_request(owner):
    rig = Rig(device=100)
    answer = rig.ask(words(600, 0), 400, owner="a")
    prompt = rig.ask(words(1200, 1), owner="a")
    rig.run(until=lambda: answer in rig.starts)
    for number in range(60):
        short = rig.ask(words(10, number), 2, owner=owner)
        rig.run(until=lambda short=short: short in rig.ended)
        assert rig.starts[short].steps == 1
    assert prompt not in rig.starts
    rig.finish()
    assert rig.report.stats.preemptions_total == 0


@pytest.mark.parametrize("host", [0, 200])
def test_those_that_passed_a_prompt_give_way_once_only_they_are_in_its_way(host):
    rig = Rig(device=100, host=host, rows=32, haste=0.2)
    answer, prompt = rig.ask(words(600, 0), 60), rig.ask(words(1500, 1))
    for number in range(20):
        rig.ask(words(5, number), 400)
    rig.run(until=lambda: prompt in rig.ended)
    assert rig.ended == [answer, prompt]
    rig.finish()


@pytest.mark.slow
@any_mix
@pytest.mark.parametrize("host", [0, 150])
@pytest.mark.parametrize(("length", "max_tokens"), [(300, 1), (10, 200)])
def test_a_flood_does_not_flush_another_tenants_conversation(kinds, host, length, max_tokens):
    each = pages_of(kinds, full=1, window=1, recurrent=1)
    rig = Rig(kinds, device=100 * each, host=host * each, rows=12)
    rig.serve(words(600, 0), owner="b")
    for number in range(12):
        rig.ask(words(length, number), max_tokens, owner="a")
    rig.run()
    assert rig.serve(words(600, 0), owner="b") == 592
    rig.finish()


@pytest.mark.parametrize("host", [0, 100])
def test_a_tenant_keeps_only_its_share_of_the_cache_and_only_for_a_while(host):
    def kept_after(seconds):
        rig = Rig(device=100 - host // 5, host=host)
        rig.serve(words(1201, 0), owner="b")
        rig.runner.now += seconds
        for number in range(10):
            rig.serve(words(320, number), owner="a", share=3)
        return rig.serve(words(1201, 0), owner="b")

    # A quarter of both tiers, less a little of the device's for its ready pages.
    assert kept_after(0) == (19 + 25 if host else 25) * 16
    assert kept_after(RECENT_SECONDS) == 0


def test_beyond_their_shares_the_least_recently_used_goes_first():
    rig = Rig(device=100)
    rig.serve([1], owner="small", share=100)
    for owner, length in (("a", 481), ("b", 961), ("c", 481)):
        rig.serve(words(length, 0), owner=owner)
    assert rig.serve(words(961, 0), owner="b") == 960


def test_a_tenant_leaves_a_compiler_thread_free_and_queues_ahead_of_nobody():
    rig = Rig()
    sources = {owner: Grammar(f"{length} -1") for length, owner in enumerate("abc", 6)}

    def compiling_for():
        return "".join("abc"[int(grammar.source[0]) - 6] for grammar, _ in rig.compiling)

    for owner in "a" * 10:
        rig.ask([1], 5, grammar=sources[owner], owner=owner)
    assert compiling_for() == "aaa"
    for owner in "bbc":
        rig.ask([1], 5, grammar=sources[owner], owner=owner)
    assert compiling_for() == "aaab"
    rig.finish_compiling(0)
    assert compiling_for() == "aabc"
    rig.abort(5)  # it never reaches the compiler
    rig.finish()
    assert len(rig.announced) == 12


def test_a_queue_of_grammars_that_compile_at_once_does_not_recurse():
    rig = Rig()
    for _ in range(1500):
        rig.ask([1], 1, grammar=GRAMMAR)

    def compile_at_once(grammar):
        future = Future()
        future.set_result(Rule.compile(grammar.source))
        return future

    rig.engine._requests._grammars._compile_grammar = compile_at_once
    rig.finish_compiling()
    rig.step()
    assert len(rig.announced) == 1498
