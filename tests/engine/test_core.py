"""The engine as the worker sees it: the order of calls, the reports, and how sequences end."""

from threading import Semaphore

import pytest

from appliance.wire import Grammar, Request
from tests.engine.model import END, VOCAB, Rule
from tests.engine.rig import Rig, words


@pytest.mark.parametrize(
    ("overlaps", "expected"),
    [
        (False, "forward sample collect forward sample collect"),
        (True, "forward sample forward collect sample collect"),
    ],
)
def test_the_order_of_calls(overlaps, expected):
    rig, calls = Rig(overlaps=overlaps), []
    for name in ("forward", "sample", "collect"):
        method = getattr(rig.runner, name)
        setattr(rig.runner, name, lambda *args, n=name, m=method: (calls.append(n), m(*args))[1])
    rig.serve([1, 2, 3], 2)
    assert " ".join(calls) == expected


@pytest.mark.parametrize("turns", [0, 1, 5])
def test_an_abort_is_followed_by_a_report_with_fresh_stats(turns):
    rig = Rig(host=50, overlaps=True)
    sequence = rig.ask(words(100, 1), 50)
    for _ in range(turns):
        assert rig.step().stats.running == 1
    rig.abort(sequence)
    assert rig.engine.busy
    rig.finish()
    assert rig.report.progressed


def test_a_stuck_transfer_is_reported_as_no_progress():
    rig = Rig(device=2, host=50, haste=0)
    rig.ask(words(32, 1), 0)
    assert [rig.step().progressed for _ in range(3)] == [True, False, False]
    assert rig.engine.busy


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ([], {}, "empty"),
        ([1, VOCAB], {}, "token 50 in the prompt"),
        ([-1, 1], {}, "token -1 in the prompt"),
        ([1], {"stop_tokens": (VOCAB,)}, "stop_tokens"),
        ([1], {"grammar": Grammar("6 -1", (VOCAB,))}, "end tokens"),
        ([1], {"logit_bias": {VOCAB: 1.0}}, "logit_bias"),
        ([1] * 200, {"max_tokens": 57}, "context of 256"),
        ([1] * 200, {}, "do not fit"),
        ([1], {"min_tokens": 2}, "min_tokens"),
        ([1], {"min_tokens": 1, "stop_tokens": tuple(range(VOCAB))}, "every token"),
        ([1], {"stable_length": 2}, "stable_length"),
    ],
)
def test_a_bad_request_is_rejected_and_harms_no_other(prompt, fields, cause):
    rig = Rig(context=256, device=10)
    good = rig.ask(words(20, 1), 5)
    bad = rig.ask(prompt, choices=2, **fields)
    rig.run()
    rig.check_answer(good)
    assert [rig.answers[bad + choice].finish for choice in range(2)] == ["rejected"] * 2
    assert cause in rig.errors[bad]


def test_an_id_that_is_in_use_ends_both_sequences():
    rig = Rig()
    sequence = rig.ask(words(20, 1), 5)
    rig.step()
    rig.engine.receive(Request(sequence, [1], 1))
    rig.run()
    assert "in use" in rig.errors[sequence]
    rig.check_accounts()


def test_a_prompt_may_fill_the_context_if_it_is_only_read():
    rig = Rig(context=64, device=4)
    rig.serve(words(64, 1), 0, score_prompt=True, logprobs=0)
    assert (rig.answers[0].tokens, rig.answers[0].finish) == ([], "length")
    assert len(rig.answers[0].prompt_scores) == 63


def test_stop_tokens_are_barred_until_min_tokens_are_out():
    rig = Rig(overlaps=True)
    rig.serve([1, 2], 500, stop_tokens=tuple(range(1, VOCAB)), min_tokens=7)
    assert rig.answers[0].tokens[:7] == [0] * 7
    assert (len(rig.answers[0].tokens), rig.answers[0].finish) == (8, "stop")


def test_a_compiling_grammar_stalls_nobody_and_is_announced():
    rig = Rig()
    slow = rig.ask([1], 5, grammar=Grammar("30 -1"), choices=2)
    other = rig.ask([2], 5)
    rig.run(until=lambda: other in rig.ended)
    assert rig.step().progressed  # or the front would kill the engine as hung
    assert rig.engine.awaits_compiler
    assert rig.report.stats.waiting == 2
    rig.finish()
    assert rig.announced == {slow}


def test_an_aborted_request_cancels_its_compilation():
    rig = Rig()
    rig.abort(rig.ask([1], 5, grammar=Grammar("30 -1")))
    assert rig.compiling[0][1].cancelled()


def test_a_fault_of_the_compiler_is_ours():
    rig = Rig()
    rig.ask([1], 5, grammar=Grammar("30 -1"))
    rig.compiling.pop()[1].set_exception(MemoryError())
    rig.run()
    assert rig.answers[0].finish == "error"


@pytest.mark.parametrize(
    ("source", "fields", "count", "finish"),
    [
        ("bad", {}, 0, "rejected"),
        ("30 4", {}, 4, "rejected"),
        ("6 -1", {}, 6, "stop"),  # end tokens are ignored
        ("6 -1", {"stop_tokens": (END,), "min_tokens": 20}, 6, "stop"),
        ("0 -1", {"stop_tokens": (END,), "min_tokens": 20}, 1, "stop"),
        ("30 -1", {}, 20, "length"),
    ],
)
def test_how_a_grammar_ends(source, fields, count, finish):
    rig = Rig(overlaps=True)
    rig.ask([1], 20, grammar=Grammar(source), **fields)
    rig.ask([2], 20)
    rig.finish()
    assert (len(rig.answers[0].tokens), rig.answers[0].finish) == (count, finish)


def test_an_ignored_end_token_does_not_end_a_grammar_before_min_tokens():
    rig = Rig(rows=64)
    grammar = Grammar("3 -1", (END,))
    for min_tokens in (0, 3):
        rig.ask([1], 20, grammar=grammar, min_tokens=min_tokens, choices=64)
    rig.finish()
    lengths = [len(answer.tokens) for answer in rig.answers.values()]
    assert min(lengths[:64]) < 3 == min(lengths[64:])


def test_a_draw_with_no_finite_score_ends_that_sequence_alone():
    rig = Rig(overlaps=True)
    rig.ask([1], 500, top_k=10)
    rig.ask([2], 500)
    rig.finish()
    assert [rig.answers[sequence].finish for sequence in range(2)] == ["error", "length"]


def test_masks_are_made_during_a_forward_pass_that_blocks(monkeypatch):
    rig, made = Rig(), Semaphore(0)
    forward, mask = rig.runner.forward, Rule.mask

    def forward_until_a_mask_is_made(step):
        assert made.acquire(timeout=30)
        forward(step)

    rig.runner.forward = forward_until_a_mask_is_made
    monkeypatch.setattr(Rule, "mask", lambda rule: made.release() or mask(rule))
    rig.ask([1], 5, grammar=Grammar("30 -1"))
    rig.finish()


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("length", [31, 32, 33])
def test_a_prompt_whose_first_token_fails_leaves_only_right_blocks_cached(overlaps, length):
    rig, prompt = Rig(overlaps=overlaps), words(length, 0)
    rig.serve(prompt, 5, top_k=1)
    assert rig.answers[0].finish == "error"
    assert rig.serve(prompt, 5) >= 16
    rig.finish()
