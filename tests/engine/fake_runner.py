"""A runner that knows what every block should hold, and runs its work as late as it may."""

from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from appliance.capacity.devices import CPU
from appliance.engine.step import UNDRAWN, NewSequence, StepResult
from appliance.spec.kv_cache import BLOCK_TOKENS, blocks_for
from tests.engine.fake_encoder import FakeEncoder
from tests.engine.model import ANY, PLACEHOLDER, VOCAB, extend_stamps, next_token, score_of


@dataclass
class Row:
    join: NewSequence
    tokens: list
    stamps: list
    table: dict = field(default_factory=dict)  # (kind, entry): block

    def stamp_until(self, end):
        extend_stamps(self.stamps, self.tokens, end, self.join.images)

    def write(self, position, tokens):
        self.tokens[position:] = tokens
        del self.stamps[position + 1 :]


class FakeRunner:
    """A stamp is a hash of all tokens up to a position, and stands for the model's state there.

    A KV block holds a stamp for each position, and a recurrent one the stamp of its last.

    Memory is kept by page. Each page of a block refers to the block's contents, so a block reads as
    nothing if any of its pages has been overwritten, by whatever kind, or has not yet been copied.

    With `overlaps`, a step runs at some time before it is collected. A transfer's pages are copied
    a few at a time, in any order among all transfers, after the steps and moves enqueued before
    it. The first `stuck_polls` calls see none copied. The host is pinned a page at each call of
    `host_pages` if `pins_slowly`, and only its `pinnable` share ever is.

    A `draft_model` guesses right at `draft_odds`. One that lags has its own stamps, in the second
    half of the first kind's blocks.
    """

    pins_slowly, pinnable = False, 1.0
    draft_model, draft_odds = None, 0.7

    def __init__(self, capacity, overlaps, random, scopes, haste=0.5, stuck_polls=0):
        self.capacity, self.overlaps = capacity, overlaps
        self.properties = replace(CPU, overlaps=overlaps)
        self.random, self.scopes = random, scopes  # scopes: by seed
        self.haste = haste  # the probability that pending work moves on at each chance
        self.stuck_polls = stuck_polls
        self.pinned = 0
        self.device, self.host = {}, {}  # by page: (kind, which page of its block, contents)
        self.moves = deque()  # (the steps that it waits for, its pages)
        self.moves_given = self.moves_run = 0
        self.encoder = FakeEncoder(capacity.images)
        self.rows, self.kept = {}, {}
        self.begun = None  # the next step to run, once its drafts have been drawn
        self.steps, self.transfers = [], []  # all that it was given
        self.sampling = False  # a forward pass awaits its `sample`
        self.queue, self.results = deque(), deque()
        self.steps_run = self.collected = 0
        self.copies = []  # (transfer, the steps and moves that it waits for, the pages left)
        self.now = 0.0
        self.step_seconds = lambda step: 0.005 + 0.001 * sum(step.counts)

    def forward(self, step):
        capacity = self.capacity
        assert not self.sampling
        assert len(self.queue) + len(self.results) <= self.overlaps
        assert step.rows or step.encodings
        assert len(set(step.rows)) == len(step.rows) == len(step.counts) == len(step.logit_rows)
        assert all(0 <= row < capacity.max_rows for row in step.rows)
        assert all(count > 0 for count in step.counts)
        assert sum(step.counts) <= capacity.max_step_tokens
        assert sum(step.logit_rows) <= capacity.max_logit_rows
        assert not step.drafts or sum(step.counts) <= capacity.max_drafted_tokens
        assert sum(count for _, _, count in step.catch_up) <= capacity.max_step_tokens
        assert len({entry[:3] for entry in step.tables}) == len(step.tables)
        self.joined = [
            Row(join, list(join.tokens), [self.scopes[join.sampling.seed]])
            for join in step.new_sequences
        ]
        self.steps.append(step)
        self.sampling = True

    def drafts(self):
        assert self.sampling
        assert not self.queue
        return self._begin(self.steps[-1], self.joined)[1]

    def sample(self, masks, last_draws=()):
        assert self.sampling
        assert not self.queue, "sampled before the previous step was collected"
        self.sampling = False
        allowed = {draw: int.from_bytes(mask.tobytes(), "little") for draw, mask in masks.items()}
        self.queue.append((self.steps[-1], self.joined, allowed, last_draws))
        if not self.overlaps or self.random.random() < 0.5:
            self._run_step()

    def collect(self):
        if not self.results:
            self._run_step()
        seconds, result = self.results.popleft()
        self.now += seconds
        self.collected += 1
        return result

    def move(self, pages):
        assert not self.sampling
        assert len({page for pair in pages for page in pair}) == 2 * len(pages)
        assert all(0 <= page < self.capacity.device_pages for pair in pages for page in pair)
        self.moves.append((len(self.steps), pages))
        self.moves_given += 1

    def host_pages(self):
        most = int(self.pinnable * self.capacity.host_pages)
        self.pinned = min(self.pinned + 1, most) if self.pins_slowly else most
        return self.pinned, self.pinned != most

    def transfer(self, transfer):
        assert transfer.pages
        self.transfers.append(transfer)
        self.copies.append((transfer, (len(self.steps), self.moves_given), list(transfer.pages)))
        self._copy_some()

    def finished_transfers(self):
        self.stuck_polls = max(self.stuck_polls - 1, 0)
        self._copy_some()
        done = [c for c in self.copies if not c[2] and self.random.random() < self.haste]
        self.copies = [copy for copy in self.copies if copy not in done]
        self.random.shuffle(done)
        return [transfer.id for transfer, _, _ in done]

    def may_copy(self, steps_before, moves_before):
        if steps_before <= self.steps_run and moves_before > self.moves_run:
            self._run_moves()
        return steps_before <= self.steps_run

    def _run_moves(self):
        while self.moves and self.moves[0][0] <= self.steps_run:
            for source, target in self.moves.popleft()[1]:
                self.device[target] = self.device.get(source)
            self.moves_run += 1

    def _copy_some(self):
        if self.stuck_polls:
            return
        for transfer, before, left in self.copies[:: self.random.choice((1, -1))]:
            if not left or self.random.random() >= self.haste or not self.may_copy(*before):
                continue
            whole = self.random.random() < self.haste
            for _ in range(len(left) if whole else (len(left) + 1) // 2):
                on_device, on_host = left.pop()
                assert 0 <= on_device < self.capacity.device_pages, "outside the memory plan"
                assert 0 <= on_host < self.pinned, "outside the pinned memory"
                if transfer.to_host:
                    self.host[on_host] = self.device.get(on_device)
                else:
                    self.device[on_device] = self.host.get(on_host)

    def _read(self, kind, block):
        pages = self.capacity.layout.block_pages[kind]
        first = block is not None and self.device.get(block * pages)
        is_whole = first and all(
            self.device.get(block * pages + at) == (kind, at, first[2]) for at in range(pages)
        )
        return first[2] if is_whole else ()

    def _store(self, kind, block, contents):
        pages = self.capacity.layout.block_pages[kind]
        assert 0 <= block < self.capacity.device_pages // pages, "outside the memory plan"
        for at in range(pages):
            self.device[block * pages + at] = kind, at, contents

    def _begin(self, step, joined):
        """Does all that comes before the pass, and returns its spans and drafts."""
        if self.begun:
            return self.begun
        self._copy_some()
        self._run_moves()
        for row in joined:
            self.rows[row.join.row] = row
        for kind, row, entry, block in step.tables:
            self.rows[row].table[kind, entry] = block
        self._copy_states(step.restores)
        for row, start, count in step.catch_up:
            self._run_draft_model(self.rows[row], start, start + count)
        self.encoder.run(step)
        spans, drafts = [], {}
        for number, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            row = self.rows[number]
            start += self.kept.pop(number) if number in step.unsettled else 0
            if draft := step.drafts.get(number):
                assert len(draft) == count - 1
                assert (draft[0] == UNDRAWN) == (self.draft_model is not None)
                assert not (row.join.images and PLACEHOLDER in draft), "an image token is drafted"
                drafts[number] = self._guess(row, start, count - 1) if self.draft_model else draft
                row.write(start + 1, drafts[number])
            assert start + count <= min(len(row.tokens), self.capacity.max_context)
            row.stamp_until(start + count)
            spans.append((row, start, start + count))
        self.encoder.check_reads(step, spans)
        self.begun = spans, drafts
        return self.begun

    def _guess(self, row, start, count):
        for position in range(start, start + count):
            row.stamp_until(position + 1)
            stamp, join = row.stamps[position + 1], row.join
            right = next_token(row.tokens, position, stamp, join.sampling, join.choice, ANY)
            is_right = right >= 0 and self.random.random() < self.draft_odds
            row.write(position + 1, [right if is_right else self.random.randrange(VOCAB)])
        if self.draft_model.lags:
            self._run_draft_model(row, start - 1, start + count)
        return row.tokens[start + 1 :]

    def _run_draft_model(self, row, start, end):
        row.stamp_until(end)
        self._write(0, row, start, end, BLOCK_TOKENS)
        self._prefill(0, 0, row, start, end, BLOCK_TOKENS)

    def _run_step(self):
        step, joined, allowed, last_draws = self.queue.popleft()
        spans, drafts = self._begin(step, joined)
        self.begun = None
        for kind, layers in enumerate(self.capacity.kinds):
            if layers.per_token:
                for span in spans:
                    self._write(kind, *span)
                for span in spans:
                    self._prefill(kind, layers.window, *span)
        result = StepResult([], {}, drafts)
        for (row, start, end), logit_rows in zip(spans, step.logit_rows, strict=True):
            stamps, first = row.stamps[:], len(result.tokens)
            self._draw(row, end - logit_rows, end, allowed, result)
            if draft := drafts.get(row.join.row):
                drawn = enumerate(zip(draft, result.tokens[first:], strict=False))
                refused = (at for at, (a, b) in drawn if a != b or first + at in last_draws)
                self.kept[row.join.row] = 1 + next(refused, len(draft))
                end = start + self.kept[row.join.row]
            for kind, layers in enumerate(self.capacity.kinds):
                if not layers.per_token:
                    self._recur(kind, row.table[kind, 0], stamps, start, end)
        self._copy_states(step.snapshots)
        self.results.append((self.step_seconds(step) + self.encoder.seconds, result))
        self.steps_run += 1

    def _copy_states(self, copies):
        for kind, source, target in copies:
            self._store(kind, target, self._read(kind, source))

    def _recur(self, kind, block, stamps, start, end):
        assert not start or self._read(kind, block) == [stamps[start]], "wrong state read"
        self._store(kind, block, [stamps[end]])

    def _write(self, kind, row, start, end, half=0):
        for entry in range(start // BLOCK_TOKENS, blocks_for(end)):
            base = entry * BLOCK_TOKENS
            low, high = max(start, base), min(end, base + BLOCK_TOKENS)
            block = list(self._read(kind, row.table[kind, entry])) or [None] * 2 * BLOCK_TOKENS
            block[half + low - base : half + high - base] = row.stamps[low + 1 : high + 1]
            self._store(kind, row.table[kind, entry], block)

    def _prefill(self, kind, window, row, start, end, half=0):
        low, found = max(0, start - window + 1) if window else 0, []
        for entry in range(low // BLOCK_TOKENS, blocks_for(end)):
            found += self._read(kind, row.table.get((kind, entry)))[half : half + BLOCK_TOKENS]
        skipped = low % BLOCK_TOKENS
        assert found[skipped : skipped + end - low] == row.stamps[low + 1 : end + 1], (
            "wrong KV read"
        )

    def _draw(self, row, start, end, allowed, result):
        join, sampled = row.join, []
        for position in range(start, end):
            draw, stamp = len(result.tokens), row.stamps[position + 1]
            if position + 1 < join.prompt_length:
                assert draw not in allowed
                token = row.tokens[position + 1]
            else:
                mask = allowed.get(draw, ANY)
                token = next_token(row.tokens, position, stamp, join.sampling, join.choice, mask)
                sampled.append(max(token, 0))
            result.tokens.append(token)
            if join.logprobs is not None:
                result.scores[draw] = score_of(stamp, token)
        if sampled:
            row.write(end + 1 - len(sampled), sampled)
