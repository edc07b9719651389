"""The real engine on a fake runner, with checks of every output and reference count."""

from collections import Counter
from concurrent.futures import Future
from itertools import chain
from random import Random

from appliance.capacity.pages import PageLayout
from appliance.capacity.pools import Capacity
from appliance.engine.core import EngineCore
from appliance.engine.kv_cache.block import UNPLACED
from appliance.engine.kv_cache.groups import SequenceCache
from appliance.engine.sequence import Sequence, SequenceGroup
from appliance.engine.step import ConstraintError, DraftModel
from appliance.spec.kv_cache import FullAttention, Recurrent, SlidingWindow
from appliance.wire import Abort, Pixels, Request, Sampling
from tests.engine.fake_runner import FakeRunner
from tests.engine.model import VOCAB, Answer, Rule, pixels_of, right_answer, scope_stamp

FULL = FullAttention(1024)
WINDOW = SlidingWindow(2048, window=40)
RECURRENT = Recurrent(6144)
MIXES = {
    "full": (FULL,),
    "window": (WINDOW,),
    "recurrent": (RECURRENT,),
    "full+window": (FULL, WINDOW),
    "full+recurrent": (FULL, RECURRENT),
    "all": (FULL, WINDOW, RECURRENT),
}
HEAD, SMALLER = DraftModel(0.05, lags=False), DraftModel(0.1, lags=True)
MAX_IDLE_TURNS = 400


def any_speculation(random, kinds, odds):
    """Returns arguments for a rig. A separate draft model needs a kind with full attention."""
    models = [None, HEAD, *[SMALLER] * (FULL in kinds)]
    speculate = random.random() < odds
    return {
        "speculate": speculate,
        "draft_model": random.choice(models) if speculate else None,
        "draft_odds": random.choice((0.5, 0.8, 0.97)),
    }


def words(count, seed):
    return Random(seed).choices(range(1, VOCAB), k=count)


def pages_of(kinds, **blocks):
    """Returns the pages for so many blocks of each kind, such as `full=3, recurrent=1`."""
    layout = PageLayout.of(kinds)
    return sum(blocks[k.state] * pages for k, pages in zip(kinds, layout.block_pages, strict=True))


def tight_capacity(kinds, spare, states, host, vocab_size, context, *limits):
    """The device holds one longest sequence, `spare` more blocks and so many more `states`.

    The host holds `host` blocks of each kind.
    """
    layout = PageLayout.of(kinds)
    each = sum(layout.block_pages)
    more = pages_of(kinds, full=spare, window=spare, recurrent=states)
    device = layout.running_pages(context) + more
    return Capacity(layout, device, host * each, vocab_size, context, *limits)


class Rig:
    """`device` and `host` are the sizes of the tiers in pages. The smallest kind's block is one."""

    def __init__(
        self,
        kinds=(FULL,),
        device=1000,
        host=0,
        *,
        rows=8,
        step_tokens=256,
        draws=None,
        context=8192,
        overlaps=False,
        speculate=False,
        draft_model=None,
        draft_odds=0.7,
        mask_threads=1,
        haste=1.0,
        stuck_polls=0,
        pins_slowly=False,
        pinnable=1.0,
        images=None,
        random=None,
    ):
        limits = VOCAB, context, rows, step_tokens, draws or max(rows, 32), speculate, images
        capacity = Capacity(PageLayout.of(kinds), device, host, *limits)
        self.runner = FakeRunner(capacity, overlaps, random or Random(0), {}, haste, stuck_polls)
        self.runner.pins_slowly, self.runner.pinnable = pins_slowly, pinnable
        self.runner.draft_model, self.runner.draft_odds = draft_model, draft_odds
        self.engine = EngineCore(
            self.runner,
            compile_grammar=self._compile,
            speculate=speculate,
            mask_threads=mask_threads,
            clock=lambda: self.runner.now,
        )
        self.compiling = []
        self.wanted_pixels = []  # asked for, and not yet sent
        self.pixel_haste = haste  # the probability that the front answers at each turn
        self.requests = {}  # by sequence, as are the next four
        self.answers, self.starts, self.errors = {}, {}, {}
        self.times = {}  # of each output
        self.asked_at = {}  # the steps that had been collected
        self.ended = []
        self.aborted, self.announced = set(), set()
        self.report = None
        self.step_stats, self.admitted, self.preempted = [], {}, Counter()
        self.idle_turns = 0
        self._was_copying = False  # when the last turn began

    def ask(self, prompt, max_tokens=1, *, temperature=1.0, top_k=0, logit_bias=None, **fields):
        """Submits a request, and returns its first sequence."""
        first = len(self.requests)
        sampling = Sampling(first, temperature, top_k, logit_bias=logit_bias or {})
        request = Request(first, prompt, max_tokens, sampling, **fields)
        self.runner.scopes[first] = scope_stamp(request)
        for sequence in range(first, first + request.choices):
            self.requests[sequence] = request
            self.answers[sequence] = Answer([], [], None, None)
            self.times[sequence] = []
            self.asked_at[sequence] = self.runner.collected
        self.engine.receive(request)
        return first

    def abort(self, *sequences):
        self.aborted.update(s for s in sequences if s in self.answers and s not in self.ended)
        self.engine.receive(Abort(list(sequences)))

    def finish_compiling(self, index=0):
        grammar, future = self.compiling.pop(index)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(Rule.compile(grammar.source))
            except ConstraintError as error:
                future.set_exception(error)

    def step(self):
        steps_before = self.runner.collected
        if self.wanted_pixels:
            self._send_some_pixels()
        self._was_copying = self.engine._cache.offload.busy
        self.report = report = self.engine.step()
        self.idle_turns = 0 if report.progressed else self.idle_turns + 1
        assert self.idle_turns < MAX_IDLE_TURNS, "no progress"
        if self.idle_turns > 1:
            self._check_that_nothing_can_run()
        self.wanted_pixels += report.wanted_pixels
        self.step_stats += report.steps
        self.preempted.update(report.preempted)
        for event in report.admitted:
            assert self.admitted.setdefault(event.sequence, event) is event, "admitted twice"
        for output in report.outputs:
            self._record(output)
            if output.start:
                first_step = self.asked_at[output.sequence] + output.start.steps
                assert steps_before < first_step <= self.runner.collected, "steps miscounted"
        return report

    def run(self, until=lambda: False, max_turns=20_000):
        for _ in range(max_turns):
            if until() or not self.engine.busy:
                return
            self.step()
        raise AssertionError("no end")

    def serve(self, prompt, max_tokens=1, **fields):
        """Runs a request to its end, and returns how many of its tokens were cached."""
        sequence = self.ask(prompt, max_tokens, **fields)
        self.run()
        self.check_answer(sequence)
        return self.starts[sequence].cached_tokens

    def finish(self):
        """Runs all to the end, and checks every answer and that nothing has leaked."""
        while self.compiling:
            self.finish_compiling()
        self.run()
        for sequence in self.requests:
            self.check_answer(sequence)
        self.check_accounts()
        stats = self.report.stats
        assert (stats.running, stats.waiting) == (0, 0)
        assert (stats.device.usage_ratio, stats.host.usage_ratio) == (0, 0)
        assert not any((self.engine._scheduler.admission.waiting, self.runner.copies))
        assert not self._records_left(), "a record outlives its sequence"
        assert not self.engine._tenants.active
        reported = [(s.sequences, s.prefill_tokens + s.decode_tokens) for s in self.step_stats]
        assert reported == [(len(step.rows), sum(step.counts)) for step in self.runner.steps]
        assert self.preempted.total() == stats.preemptions_total
        assert stats.drafts_total == sum(len(step.drafts) for step in self.runner.steps)

    @property
    def computed(self):
        return sum(sum(step.counts) for step in self.runner.steps)

    def status(self, sequence):
        return self.engine._requests.sequences[sequence].status.name

    def check_answer(self, sequence):
        request, got = self.requests[sequence], self.answers[sequence]
        right = right_answer(request, sequence - request.id)
        if sequence in self.aborted:
            right.finish = None
            del right.tokens[len(got.tokens) :], right.scores[len(got.tokens) :]
        if sequence not in self.starts:
            assert got.finish in (None, "rejected")
            right.prompt_scores = None
        assert got == right, "wrong answer"

    def check_accounts(self):
        """Counts every reference and page again, from the sequences and transfers that own them."""
        cache = self.engine._cache
        offload = cache.offload
        holds, pins = ({offload.device: Counter(), offload.host: Counter()} for _ in range(2))
        for sequence in self.engine._requests.sequences.values():
            for group in cache.groups if sequence.row >= 0 else ():
                holds[offload.device].update(group.held(cache._records[sequence]))
        holds[offload.host].update(source for _, source in offload._unplaced_loads)
        for copies in offload._copies.unfinished.values():
            for on_device, on_host in copies.blocks:
                pins[offload.device][on_device] += 1
                pins[offload.host][on_host] += 1
        for tier in holds:
            check_tier(tier, holds[tier], pins[tier])
        if encoder := self.engine._scheduler.encoder:
            self._check_images(encoder)

    def _records_left(self):
        """Returns the containers, in any part of the engine, that still refer to a sequence."""
        engine, scheduler = self.engine, self.engine._scheduler
        admission, requests = scheduler.admission, engine._requests
        owners = [scheduler, scheduler.running, admission, admission.policy, admission.prefix_waits]
        owners += [scheduler._proposer, engine._cache, *engine._cache.groups]
        owners += [requests, requests._masks, requests._grammars]
        owners += [scheduler.encoder, scheduler.encoder and scheduler.encoder.pixels]
        kinds = (Sequence, SequenceGroup, SequenceCache)
        return [
            name
            for owner in owners
            if owner is not None
            for name, held in vars(owner).items()
            if isinstance(held, dict | set)
            and any(
                isinstance(item, kinds) for item in chain(held, getattr(held, "values", tuple)())
            )
        ]

    def _check_that_nothing_can_run(self):
        """A transfer may delay the sequences that need its pages, and no others."""
        cache, encoder = self.engine._cache, self.engine._scheduler.encoder
        for sequence in self.engine._requests.sequences.values():
            if sequence.status.name in ("PREFILL", "DECODE") and not cache.is_exhausted(sequence):
                # One that needs the encoder may wait behind another that waits for the host.
                needs_encoder = encoder and encoder.encoded_until(sequence) < sequence.least_end
                assert needs_encoder or self.waits_for_the_host(sequence), "waits for the host"

    def waits_for_the_host(self, sequence):
        """Says whether a load is under way for it, or a copy that will free memory for it."""
        cache = self.engine._cache
        if sequence.row < 0 or sequence.status.name == "LOADING":
            return sequence.row >= 0
        held = chain(*(group.held(cache._records[sequence]) for group in cache.groups))
        was_busy = cache.offload.busy or self._was_copying
        return was_busy and any(block.page == UNPLACED for block in held)

    def _send_some_pixels(self):
        random, wanted, self.wanted_pixels = self.runner.random, self.wanted_pixels, []
        for each in random.sample(wanted, len(wanted)):
            if random.random() < self.pixel_haste:
                request = self.requests[each.request]
                data = pixels_of(scope_stamp(request), request.images[each.tile])
                self.engine.receive(Pixels(each.request, each.tile, data))
            else:
                self.wanted_pixels.append(each)

    def _check_images(self, encoder):
        cache, limit = encoder._cache, self.runner.capacity.images.pool_tokens
        holds = Counter(tile for cursor in encoder._cursors.values() for tile in cursor.held)
        assert all(tile.ref_count == holds[tile] for tile in cache._tiles.values()), "leaked"
        assert cache._available == limit - sum(tile.tokens for tile in holds), "leaked"
        asked = encoder.pixels._pixels.items()
        tokens = sum(s.group.request.images[at].tokens for s, tiles in asked for at in tiles)
        assert tokens == encoder.pixels._tokens.total(), "leaked"
        assert tokens <= 2 * limit, "too many pixels"

    def _compile(self, grammar):
        self.compiling.append((grammar, Future()))
        return self.compiling[-1][1]

    def _record(self, output):
        sequence = output.sequence
        request, answer = self.requests[sequence], self.answers[sequence]
        assert sequence not in self.aborted, "output after an abort"
        assert answer.finish is None, "output after the end"
        if not (output.tokens or output.finish):
            assert request.grammar
            assert request.id not in self.announced
            self.announced.add(request.id)
            return
        if output.start:
            assert sequence not in self.starts
            assert output.start.cached_tokens < len(request.prompt)
            assert not request.grammar or request.id in self.announced or self.aborted
            assert output.start.cached_tokens == self.admitted[sequence].cached_tokens
            self.starts[sequence] = output.start
            scores = output.start.prompt_scores
            answer.prompt_scores = None if scores is None else list(scores)
        assert not output.tokens or sequence in self.starts
        answer.tokens += output.tokens
        answer.scores += output.scores or []
        self.times[sequence].append(self.runner.now)
        assert (output.error is not None) == (output.finish in ("rejected", "error"))
        if output.finish:
            answer.finish, self.errors[sequence] = output.finish, output.error
            self.ended.append(sequence)


def check_tier(tier, holds, pins):
    indexed = [block for index in tier.indexes for block in index.values()]
    blocks = {*holds, *pins, *indexed}
    assert all((b.ref_count, b.pins) == (holds[b], pins[b]) for b in blocks), "leaked or lost"
    assert all(tier.indexes[block.kind][block.hash] is block for block in blocks if block.hash)

    def pages(some):
        return sum(block.pages for block in some)

    idle = blocks - set(holds)
    placed = [block for block in blocks if block.page != UNPLACED]
    reclaimable = {block for block in idle if not (block.priority or block.pins)}
    assert reclaimable == set(chain(*tier._reclaimable)), "leaked or lost"
    assert (tier.held, tier.unplaced) == (pages(holds), pages(blocks) - pages(placed)), "leaked"
    assert tier.held <= tier.size, "over budget"
    assert tier.draining == pages(block for block in idle if block.pins and not block.priority)
    assert tier.arena.free == tier.size - pages(placed), "leaked or lost"
    assert tier.ready == tier.arena.free + pages(reclaimable)
    for tenant, partition in tier.policy.partitions.items():
        evictable = {block for block in idle if block.priority and block.tenant is tenant}
        assert evictable == set(chain(*partition.queues.values())), "leaked or lost"
        assert partition.evictable == pages(evictable)
        assert partition.held == pages(block for block in holds if block.tenant is tenant)
    pages_of_block = getattr(tier.arena, "pages_of", lambda b: range(b.page, b.page + b.pages))
    used = [page for block in placed for page in pages_of_block(block)]
    assert len(set(used)) == len(used) == pages(placed), "two blocks share a page"
