"""Slow masks are made side by side, and each still belongs to its own sequence."""

import threading

from appliance.engine.structured_output import mask_threads
from appliance.wire import Grammar
from tests.engine.model import END, Rule
from tests.engine.rig import Rig, words


def test_slow_masks_share_threads_and_a_failing_one_ends_only_its_request(monkeypatch):
    rig = Rig(mask_threads=3)
    sources = ("30 -1", "30 9", "30 -1", "30 -1", "30 -1")
    for seed, source in enumerate(sources):
        rig.ask(words(5, seed), 20, grammar=Grammar(source, (END,)), min_tokens=20)
    while rig.compiling:
        rig.finish_compiling()
    rig.run(until=lambda: len(rig.starts) == len(sources))

    mask, met, threads = Rule.mask, threading.Event(), set()

    def mask_once_three_threads_have_come(rule):
        threads.add(threading.get_ident())
        if len(threads) == 3:
            met.set()
        assert met.wait(60), "the masks are made one after the other"
        return mask(rule)

    monkeypatch.setattr(mask_threads, "WAKE_SECONDS", 1e-9)
    monkeypatch.setattr(Rule, "mask", mask_once_three_threads_have_come)
    rig.finish()  # checks every answer
    assert len(threads) >= 3
    assert [answer.finish == "rejected" for answer in rig.answers.values()] == [0, 1, 0, 0, 0]
