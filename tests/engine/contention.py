"""Seeded floods by several tenants: `python -m tests.engine.contention COUNT [FIRST_SEED]`.

In every seventh schedule the floods have images. Besides the rig's checks, these must always hold:

- A short request within its tenant's share has its first token within SHORT_STEPS, not counting the
  steps of a time slice, which are at most SLICE_STEPS, or those in which it waits for a copy.
- No tenant with a request goes without output for more than tenants x (STALL_STEPS + SLICE_STEPS).

These must hold at the end:

- There was at most one preemption for each sequence that started and each block of output.
- A conversation cached before the floods, within its tenant's share of the host, still hits.
"""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from appliance.capacity.pages import PageLayout
from appliance.engine.tenants import RECENT_SECONDS
from appliance.wire import Grammar
from tests.engine.fake_encoder import image_capacity, tile_at
from tests.engine.model import END, PLACEHOLDER, VOCAB
from tests.engine.rig import MIXES, Rig, any_speculation, words
from tests.engine.simulation import main

CONTEXT = 640
TILE_TOKENS = 24
SHORT_STEPS = 4  # to the first token of a short request, the step in flight included
STALL_STEPS = 256  # before a time slice, and between two
SLICE_STEPS = 64 + CONTEXT // 16  # for its tokens, and for its prompt at the slowest
FLOODS = ("choices", "prompts", "long prompts", "long answers", "whole pool", "scores", "grammars")
ENDLESS = Grammar("6 -1", (END,))  # The simulation is slow to compile it.
QUICK = Grammar("30 -1", (END,))


@dataclass
class SimulatedTenant:
    name: str
    share: float
    kind: str  # one of FLOODS, or "short"
    open: list = field(default_factory=list)
    waited: int = 0  # steps since its last token, with a request open
    tokens_ahead: float = 0  # its prompt tokens beyond its share of all tokens


def random_rig(random, tenants, has_images):
    """The device holds little more than one longest request. Tenants may outnumber the rows."""
    kinds = random.choice(list(MIXES.values()))
    hosted = random.random() < 0.6
    layout = PageLayout.of(kinds)
    each = sum(layout.block_pages)
    least = max(layout.running_pages(CONTEXT, TILE_TOKENS + 15 if has_images else 1), 24, 8 * each)
    device = least + random.choice((0, 1, 10, 60)) * each
    host = random.choice((device // 2, 3 * device)) * hosted
    rows = random.choice((len(tenants) - 1, len(tenants), 8, 8, 16, 16, 48))
    step_tokens = 16 if rows == 16 else random.choice((48, 64, 256))
    bidirectional = rows + TILE_TOKENS <= step_tokens
    images = image_capacity(TILE_TOKENS, pool_tokens=60, bidirectional=bidirectional, token_work=4)
    return Rig(
        kinds,
        device,
        host,
        rows=rows,
        step_tokens=step_tokens,
        draws=rows + 32 if has_images else None,
        images=images if has_images else None,
        context=CONTEXT,
        overlaps=random.random() < 0.5,
        **any_speculation(random, kinds, 0.2),
        random=random,
    )


class Contest:
    def __init__(self, seed):
        self.random = random = Random(seed)
        kinds = random.sample(FLOODS, random.choice((1, 1, 2, 3)))
        kinds += ["short"] * random.choice((1, 2))
        shares = random.choices((1, 1, 1, 0.5, 4), k=len(kinds))
        self.tenants = [
            SimulatedTenant(f"tenant{n}", shares[n], kind) for n, kind in enumerate(kinds)
        ]
        self.shares = sum(shares)
        self.rig = random_rig(random, self.tenants, seed % 7 == 2)
        self.capacity = self.rig.runner.capacity
        slices = self.capacity.max_rows < len(kinds) or "whole pool" in kinds
        self.turns = 1500 if slices and random.random() < 0.3 else 120
        self.odds = random.choice((0.1, 1))  # that an idle tenant sends a short request
        self.deadlines = {}  # by short request: the steps that it may take
        self.slice_steps = 0
        self.events = Counter()

    def run(self):
        rig, conversation = self.rig, words(33, 0)
        rig.serve(conversation, owner="resident")
        for turn in range(self.turns):
            for tenant in self.tenants:
                if tenant.kind != "short":
                    self.flood(tenant)
                elif not tenant.open and turn > 20 and self.random.random() < self.odds:
                    self.ask_briefly(tenant)
            if turn % 40 == 39 and rig.compiling:
                rig.finish_compiling()
            while quick := [n for n, (g, _) in enumerate(rig.compiling) if g is QUICK]:
                rig.finish_compiling(quick[0])
            self.step()
        rig.check_accounts()
        rig.abort(*(sequence for tenant in self.tenants for sequence in tenant.open))
        rig.finish()

        preemptions = rig.report.stats.preemptions_total
        output = sum(len(answer.tokens) for answer in rig.answers.values())
        assert preemptions <= len(rig.starts) + output // 16, "it thrashes"
        share = self.capacity.host_pages / (self.shares + 1)
        if share >= self.capacity.layout.cached_pages(32) and rig.runner.now < RECENT_SECONDS:
            assert rig.serve(conversation, owner="resident") == 32, "a conversation is flushed"
            self.events["conversations kept"] += 1
        self.events.update(steps=len(rig.runner.steps), preemptions=preemptions)
        return self.events

    def ask(self, tenant, length, max_tokens, **fields):
        prompt = self.random.choices(range(VOCAB), k=length)
        if self.capacity.images and tenant.kind != "short":
            starts = range(3, length - TILE_TOKENS, 2 * TILE_TOKENS)
            tiles = [tile_at(at, 1, TILE_TOKENS, self.random.randrange(256)) for at in starts]
            for tile in tiles:
                prompt[tile.start : tile.end] = [PLACEHOLDER] * TILE_TOKENS
            fields["images"] = tuple(tiles)
        first = self.rig.ask(prompt, max_tokens, owner=tenant.name, share=tenant.share, **fields)
        tenant.open += range(first, first + fields.get("choices", 1))
        return first

    def flood(self, tenant):
        """Keeps a tenant asking for more than the whole engine."""
        random, rows = self.random, self.capacity.max_rows
        while len(tenant.open) < (3 if tenant.kind == "whole pool" else rows + 3):
            if tenant.kind == "choices":
                self.ask(tenant, random.choice((3, 40)), 400, choices=rows)
            elif tenant.kind == "prompts":
                self.ask(tenant, random.randint(1, 30), 2, priority=random.choice((-9, 0)))
            elif tenant.kind == "long prompts":
                self.ask(tenant, random.randint(100, 300), 1)
            elif tenant.kind == "long answers":
                self.ask(tenant, random.randint(1, 100), 500)
            elif tenant.kind == "whole pool":
                length = random.choice((200, 500, CONTEXT - 8))
                self.ask(tenant, length, CONTEXT - length)
            elif tenant.kind == "scores":
                self.ask(tenant, 100, 0, score_prompt=True, logprobs=0)
            else:
                self.ask(tenant, 5, 5, grammar=ENDLESS)

    def ask_briefly(self, tenant):
        random, capacity = self.random, self.capacity
        length, grammar = random.randint(1, 24), QUICK if random.random() < 0.2 else None
        sequence = self.ask(tenant, length, random.randint(1, 8), grammar=grammar)
        fraction, tokens = tenant.share / self.shares, capacity.max_step_tokens
        if (
            capacity.max_rows >= len(self.tenants)
            and fraction * capacity.device_pages >= capacity.layout.running_pages(32)
            and (capacity.max_rows < tokens or length <= fraction * (tokens - len(self.tenants)))
            and tenant.tokens_ahead <= 0
        ):
            self.deadlines[sequence] = SHORT_STEPS
        tenant.tokens_ahead = max(tenant.tokens_ahead, 0) + length

    def own_steps(self, sliced, steps):
        """Counts its steps, less those in which it waits for the host or others prefill."""
        if self.rig.waits_for_the_host(sliced):
            return 0
        return sum(
            all(
                row == sliced.row or count == 1 for row, count in zip(s.rows, s.counts, strict=True)
            )
            or sliced.status.name != "PREFILL"
            for s in steps
        )

    def step(self):
        rig, policy = self.rig, self.rig.engine._scheduler.admission.policy
        before, sliced = rig.runner.collected, policy.slice_holder
        outputs = rig.step().outputs
        steps = rig.runner.steps[before : rig.runner.collected]
        self.events["time slices"] += policy.slice_holder not in (None, sliced)
        contested = policy.slice_holder and rig.engine._scheduler.admission.waiting
        self.slice_steps = (
            self.slice_steps + self.own_steps(policy.slice_holder, steps) if contested else 0
        )
        assert self.slice_steps <= SLICE_STEPS, "a time slice is too long"
        for sequence in list(self.deadlines):
            record = rig.engine._requests.sequences.get(sequence)
            if sliced or policy.slice_holder or (record and rig.waits_for_the_host(record)):
                self.deadlines[sequence] += len(steps)
            if start := rig.starts.get(sequence):
                assert start.steps <= self.deadlines.pop(sequence), "a short request waits"
                when = f"in step {start.steps}" if start.steps <= SHORT_STEPS else "after a wait"
                self.events[f"short requests answered {when}"] += 1
            else:
                waited = rig.runner.collected - rig.asked_at[sequence]
                assert waited < self.deadlines[sequence], "a short request waits"

        served = {rig.requests[o.sequence].owner for o in outputs if o.tokens or o.finish}
        tokens = sum(sum(step.counts) for step in steps)
        for tenant in self.tenants:
            tenant.waited = (
                tenant.waited + len(steps) if tenant.open and tenant.name not in served else 0
            )
            assert tenant.waited <= len(self.tenants) * (STALL_STEPS + SLICE_STEPS), (
                "a tenant starves"
            )
            tenant.open = [sequence for sequence in tenant.open if not rig.answers[sequence].finish]
            tenant.tokens_ahead -= tokens * tenant.share / self.shares


def simulate(seed):
    """Runs one schedule with every check, and counts what happened in it."""
    return Contest(seed).run()


if __name__ == "__main__":
    main(simulate)
