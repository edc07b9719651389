"""The real engine on a runner that computes nothing, to measure its scheduling and its cache."""

from concurrent.futures import Future
from itertools import count
from random import Random

from appliance.capacity.devices import CUDA
from appliance.engine.core import EngineCore
from appliance.engine.step import StepResult
from appliance.wire import Request

VOCAB = 50_000
STEP_SECONDS = 1e-6  # so short that only the limits on tokens and memory size a step


class IdleRunner:
    """It samples random tokens, and a transfer is done by the next step."""

    properties, draft_model = CUDA, None

    def __init__(self, capacity):
        self.capacity = capacity
        self.random = Random(0)
        self.tokens = self.random.choices(range(VOCAB), k=1 << 16)
        self.steps = []
        self.transfers = []
        self.now = 0.0

    def forward(self, step):
        self.steps.append(step)

    def drafts(self):
        return self.steps[-1].drafts

    def sample(self, masks, last_draws):
        pass

    def collect(self):
        self.now += STEP_SECONDS
        first, step = self.random.randrange(1 << 15), self.steps.pop(0)
        return StepResult(self.tokens[first : first + sum(step.logit_rows)], {}, step.drafts)

    def move(self, pages):
        pass

    def host_pages(self):
        return self.capacity.host_pages, False

    def transfer(self, transfer):
        self.transfers.append(transfer.id)

    def finished_transfers(self):
        finished, self.transfers = self.transfers, []
        return finished


class IdleServer:
    """Serves chats to their end. Its clock is `runner.now`, which the caller may advance."""

    def __init__(self, capacity):
        self.runner = IdleRunner(capacity)
        self.engine = EngineCore(
            self.runner,
            compile_grammar=lambda _: Future(),
            speculate=False,
            clock=lambda: self.runner.now,
        )
        self.stats = None
        self.most_running = 0
        self._ids = count()

    def serve(self, prompts, max_tokens=1):
        """Runs the prompts together, and returns each one's answer and its cached tokens."""
        answers, cached = {}, {}
        for prompt, number in zip(prompts, self._ids, strict=False):
            answers[number] = []
            self.engine.receive(Request(number, prompt, max_tokens, stable_length=len(prompt)))
        while self.engine.busy:
            report = self.engine.step()
            self.stats = report.stats
            self.most_running = max(self.most_running, report.stats.running)
            for output in report.outputs:
                if output.error:
                    raise RuntimeError(output.error)
                answers[output.sequence] += output.tokens
                if output.start:
                    cached[output.sequence] = output.start.cached_tokens
        return [(answer, cached[number]) for number, answer in answers.items()]
