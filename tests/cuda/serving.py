"""The real engine and runner on a CUDA device, with a cache that offloads and preempts."""

import itertools
from collections import defaultdict

import torch

from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.engine.core import EngineCore
from appliance.model.decoder import Decoder
from appliance.model.loader.weights import load_weights
from appliance.runner.devices.discovery import open_cuda
from appliance.runner.model_runner import ModelRunner
from appliance.spec import load_spec
from appliance.wire import Request, Sampling

CONTEXT, ROWS, STEP_TOKENS = 160, 4, 96
BLOCKS = {"full": 11, "window": 12, "recurrent": 4}
GREEDY = Sampling(temperature=0)


def make_runner(
    folder, dtype=torch.float16, quantization="none", choose=None, cache="auto", **options
):
    """`choose` may change the device's choices of kernel. Without it they are the defaults."""
    spec, device = load_spec(folder).with_cache(cache), open_cuda("cuda", dtype)
    if choose:
        choose(device.choices)
    weights = load_weights(folder, spec, device.ops, dtype, quantization)
    limits = {"max_tokens": STEP_TOKENS, "max_logit_rows": 8, "max_context": CONTEXT}
    decoder = Decoder(spec, weights, device.ops, max_drafted_tokens=8, **limits)
    layout = PageLayout.of(spec.cache_kinds())
    pages = zip(layout.kinds, layout.block_pages, strict=True)
    capacity = Capacity(
        layout,
        sum(BLOCKS[kind.state] * count for kind, count in pages),
        48 * sum(layout.block_pages),
        spec.vocab_size,
        CONTEXT,
        ROWS,
        STEP_TOKENS,
        limits["max_logit_rows"],
        speculates=True,
    )
    return ModelRunner(device, decoder, capacity, **options)


class Client:
    def __init__(self, engine):
        self.engine, self.stats, self.decode_sizes = engine, None, set()
        self.prompts, self.tokens, self.scores = {}, defaultdict(list), defaultdict(list)

    @classmethod
    def of(cls, runner, speculate=False):
        clock = itertools.count(step=1e-4).__next__  # the scheduler sizes steps by their time
        client = cls(EngineCore(runner, compile_grammar=None, speculate=speculate, clock=clock))
        forward = runner.forward

        def noting(step):
            if set(step.counts) == {1}:
                client.decode_sizes.add(len(step.rows))
            forward(step)

        runner.forward = noting
        return client

    def generate(self, prompts, max_tokens, sampling=GREEDY):
        """Serves all the prompts at once, and returns their ids."""
        ids = range(len(self.prompts), len(self.prompts) + len(prompts))
        for number, prompt in zip(ids, prompts, strict=True):
            self.prompts[number] = prompt
            self.engine.receive(Request(number, prompt, max_tokens, sampling, logprobs=2))
        while self.engine.busy:
            report = self.engine.step()
            self.stats = report.stats
            for output in report.outputs:
                assert output.error is None
                self.tokens[output.sequence] += output.tokens
                self.scores[output.sequence] += output.scores or []
        assert [len(self.tokens[number]) for number in ids] == [max_tokens] * len(ids)
        return ids

    def errors(self, logprobs_of):
        """Returns how far each token's logprob, or the top one, is from the reference's."""
        errors = []
        for number, prompt in self.prompts.items():
            tokens = self.tokens[number]
            expected = logprobs_of(prompt + tokens[:-1])[len(prompt) - 1 :]
            for token, score, row in zip(tokens, self.scores[number], expected, strict=True):
                errors.append(
                    max(abs(score.logprob - row[token]), abs(score.top[0][1] - row.max()))
                )
        return torch.tensor(errors)
