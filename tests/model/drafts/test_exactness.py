"""On the CPU kernels no kind of draft changes a token or a logprob, whatever else goes on."""

from itertools import count

import pytest
import torch
from msgspec.structs import replace

from appliance.capacity.devices import CPU
from appliance.engine.core import EngineCore
from appliance.engine.structured_output.compiler import GrammarCompiler
from appliance.ops.cpu import CpuOps
from appliance.runner.devices.cpu import CpuDevice
from appliance.wire import Grammar, Request, Sampling
from tests.engine.exactness import REQUESTS, serve
from tests.model.drafts.heads import save_mtp, save_smaller
from tests.model.drafts.rig import KINDS, runner_maker, use_coarse_heads
from tests.support.checkpoints import TURN_END, VOCAB_SIZE, random_tokens

pytestmark = pytest.mark.slow

DIGITS = Grammar('start: /[0-2]{40}/ "!"', (TURN_END,))
ONES = Sampling(5, temperature=0.7, logit_bias={ord("1"): 6.0})
ALL = [*REQUESTS, Request(4, random_tokens(33, 4), 100, ONES, logprobs=1, grammar=DIGITS)]
PAIRS = KINDS | {"mtp-fp8": save_mtp}


class Served:
    def __init__(self, pair, cache):
        self.device = CpuDevice(CpuOps(1))
        self.make_runner = runner_maker(pair, self.device, torch.bfloat16, cache)
        self.grammars = GrammarCompiler(pair.folder, VOCAB_SIZE)
        self.plain = serve(self.engine(speculate=False), ALL)[0]

    def engine(self, *, speculate=True, overlaps=False, **room):
        """With `overlaps` the engine schedules a step ahead, as it does on a GPU."""
        self.device.properties = replace(CPU, overlaps=overlaps)
        runner = self.make_runner(rows=8, **room)
        runner.draft_model = replace(runner.draft_model, cost=0.01)  # as the clock has it
        return EngineCore(
            runner,
            compile_grammar=self.grammars.compile,
            speculate=speculate,
            clock=count(step=1e-3).__next__,
        )


@pytest.fixture(scope="module", params=PAIRS)
def served(request, tmp_path_factory):
    cache = request.param.partition("-")[2] or "auto"
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_coarse_heads(monkeypatch)
        return Served(PAIRS[request.param](tmp_path_factory.mktemp("pair")), cache)


@pytest.mark.parametrize("overlaps", [False, True])
def test_batched_and_then_with_prefix_hits(served, overlaps):
    engine = served.engine(states=32, overlaps=overlaps)  # room for every checkpoint
    for _ in range(2):
        answers, stats = serve(engine, ALL)
        assert answers == served.plain
    assert 100 < stats.accepted_tokens_total < stats.drafted_tokens_total
    assert stats.device.hit_tokens_total > 200


def test_preempted_and_offloaded(served):
    requests = [replace(request, prompt=request.prompt[:7], max_tokens=240) for request in ALL]
    answers, stats = serve(served.engine(spare=14, states=3, host=100, overlaps=True), requests)
    assert answers == serve(served.engine(speculate=False), requests)[0]
    assert min(stats.preemptions_total, stats.host.hit_tokens_total) > 0
    assert stats.accepted_tokens_total > 20


@pytest.mark.parametrize("overlaps", [False, True])
def test_sampled_text_is_accepted_as_often_as_greedy_text(tmp_path, overlaps):
    """A model that drafts for itself is always right, so its noise and penalties are the same."""
    served = Served(save_smaller(tmp_path, draft_family="llama"), "auto")
    engine = served.engine(spare=1, host=100, overlaps=overlaps)
    for request in REQUESTS * 2:  # the second time, the draft's KV comes from the host
        _, stats = serve(engine, [request])
    assert stats.host.hit_tokens_total > 200
    assert stats.accepted_tokens_total == stats.drafted_tokens_total > 600
