"""Makes token masks: what a sequence's grammar allows next, less stops before `min_tokens`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from appliance.engine.sequence import Sequence, SequenceGroup, Status
from appliance.engine.step import Constraint, ConstraintError, Mask
from appliance.engine.structured_output import budgets
from appliance.engine.structured_output.budgets import RequestGrammar, TenantBudget
from appliance.engine.structured_output.mask_threads import MaskJob, MaskThreads, Outcome
from appliance.engine.structured_output.threads import ThreadMeter
from appliance.engine.tenants import TenantState
from appliance.system.allocator import resident_bytes, touched_bytes
from appliance.system.resources import release_freed_ram
from appliance.wire import Grammar

# Memory that is freed and used again counts against nobody, so it is returned to the kernel.
TRIM_BYTES = 256 << 20


@dataclass(slots=True, eq=False)
class _Fork:
    """One sequence's own copy of its request's grammar, and what that has cost."""

    grammar: RequestGrammar
    constraint: Constraint | None = None  # forked for its first mask
    seconds: float = 0  # the processor time of its last step
    touched_bytes: int = 0
    grown_bytes: float = 0


class MaskBuilder:
    """Makes each step's masks, within the budgets of their requests and tenants."""

    def __init__(self, vocab_size: int, threads: int) -> None:
        self._vocab_size = vocab_size
        self._threads = MaskThreads(threads)
        self._token_seconds = budgets.SECONDS_A_TOKEN * (1 + vocab_size / budgets.VOCABULARY_UNIT)
        self._budgets: defaultdict[TenantState, TenantBudget] = defaultdict(TenantBudget)
        self._grammars: dict[SequenceGroup, RequestGrammar] = {}
        self._forks: dict[Sequence, _Fork] = {}  # The one that has waited longest is first.
        self._open_budgets: dict[TenantState, TenantBudget] = {}  # with an open grammar
        self._jobs: dict[Sequence, MaskJob] = {}  # between `start` and `finish`
        self._resident_bytes = 0
        self._freed_bytes = 0.0

    def open(self, source: Grammar, groups: list[SequenceGroup]) -> RequestGrammar:
        """The caller sets the result's `compiled` before any of the groups runs."""
        tenant = groups[0].tenant
        budget = self._open_budgets[tenant] = self._budgets[tenant]
        grammar = RequestGrammar(source, tenant, groups, budget)
        budget.grammars[grammar] = None
        self._grammars.update(dict.fromkeys(groups, grammar))
        return grammar

    def begin_step(self) -> set[Sequence]:
        """Adds to the tenants' time, and returns the sequences that skip this step for lack of it.

        Each sequence's masks are expected to take as long as they did last time.
        """
        allowances = {}
        for tenant, budget in self._open_budgets.items():
            earned = min(budget.seconds + budgets.TENANT_SECONDS_A_STEP, budgets.TENANT_SECONDS)
            budget.seconds = earned if tenant.fraction < 1 else budgets.TENANT_SECONDS
            allowances[budget] = min(budget.seconds, budgets.TENANT_SECONDS_A_STEP)
        paused = set()
        for sequence, fork in self._forks.items():
            if allowances[fork.grammar.tenant_budget] <= 0:
                paused.add(sequence)
            elif sequence.status is Status.DECODE:
                allowances[fork.grammar.tenant_budget] -= fork.seconds
        return paused

    def advance(self, sequence: Sequence, token: int) -> bool:
        """Consumes a token, and says whether that completes the grammar. Raises ConstraintError."""
        fork = self._forks.get(sequence)
        if fork is None or fork.constraint is None:
            return False
        grammar = fork.grammar
        grammar.seconds = min(grammar.seconds + self._token_seconds, grammar.most_seconds)
        grammar.check()
        meter = ThreadMeter()  # One token is little work, but there may be many sequences.
        fork.constraint.advance(token)
        is_complete = fork.constraint.is_complete()
        seconds = meter.seconds
        fork.seconds += seconds
        grammar.spend(seconds)
        grammar.advance_seconds += seconds
        return is_complete

    def forget(self, sequence: Sequence) -> RequestGrammar | None:
        """Returns the sequence's grammar if no other sequence needs it any more."""
        if fork := self._forks.pop(sequence, None):
            fork.grammar.grown_bytes -= fork.grown_bytes
            self._freed_bytes += fork.grown_bytes
            fork.constraint = None
            if self._freed_bytes > TRIM_BYTES:
                self._freed_bytes = 0
                release_freed_ram()
        if sequence.group.live or (grammar := self._grammars.pop(sequence.group, None)) is None:
            return None
        if any(group.live for group in reversed(grammar.groups)):
            return None
        del grammar.tenant_budget.grammars[grammar]
        if not grammar.tenant_budget.grammars:
            del self._open_budgets[grammar.tenant]
        return grammar

    def start(self, drafts: dict[Sequence, list[int]]) -> None:
        """Has other threads begin the masks of those of these sequences that have a grammar."""
        jobs = self._jobs
        for sequence, draft in drafts.items():
            if grammar := self._grammars.get(sequence.group):
                fork = self._forks.get(sequence) or self._forks.setdefault(sequence, _Fork(grammar))
                grammar.advance_seconds = 0
                jobs[sequence] = MaskJob(grammar, partial(self._masks_for, sequence, draft, fork))
        if jobs:
            self._threads.start([jobs[sequence] for sequence in self._forks if sequence in jobs])

    def finish(self, drafts: dict[Sequence, list[int]]) -> list[Outcome]:
        """Returns the outcome of `_masks_for` for each sequence that was given to `start`."""
        jobs, self._jobs = self._jobs, {}
        if jobs:
            self._threads.wait()
            self._count_memory([self._forks[sequence] for sequence in jobs])
            for sequence, job in jobs.items():
                if job.outcome is not None:
                    fork = self._forks[sequence] = self._forks.pop(sequence)
                    fork.seconds = job.seconds
        return [
            jobs[sequence].outcome if sequence in jobs else self._masks_for(sequence, draft)
            for sequence, draft in drafts.items()
        ]

    def _count_memory(self, forks: list[_Fork]) -> None:
        """Divides the process's growth among the masks, by the new pages that each touched.

        llguidance does not say what a matcher holds. Page faults alone would also count the
        buffers that malloc returns to the kernel and takes again at every step.
        """
        touched = sum(fork.touched_bytes for fork in forks)
        if not touched:
            return
        before, self._resident_bytes = self._resident_bytes, resident_bytes()
        kept = min(max(self._resident_bytes - before, 0) / touched, 1)
        for fork in forks:
            fork.grown_bytes += kept * fork.touched_bytes
            fork.grammar.grown_bytes += kept * fork.touched_bytes
            fork.touched_bytes = fork.grammar.touched_bytes = 0
        for budget in {fork.grammar.tenant_budget for fork in forks}:
            if sum(grammar.grown_bytes for grammar in budget.grammars) > budgets.TENANT_BYTES:
                largest = max(budget.grammars, key=lambda grammar: grammar.grown_bytes)
                largest.failure = largest.failure or budgets.TENANT_TOO_LARGE

    def _masks_for(
        self, sequence: Sequence, draft: list[int], fork: _Fork | None = None
    ) -> list[Mask | None]:
        """Returns a mask for the next token, and one for after each token of the draft.

        The list ends early where the rest of the draft cannot be accepted. Raises ConstraintError.
        """
        group, request = sequence.group, sequence.group.request
        early = len(request.prompt) + request.min_tokens - len(sequence.tokens)
        constraint = None
        if fork is None:
            mask = self._mask(group, None, early > 0)
        else:
            touched_before = touched_bytes()
            assert fork.grammar.compiled is not None
            constraint = fork.constraint = fork.constraint or fork.grammar.compiled.fork()
            mask = self._mask(group, constraint, early > 0)
            fork.touched_bytes = touched_bytes() - touched_before
            fork.grammar.touched_bytes += fork.touched_bytes
        if request.suppressed_first and len(sequence.tokens) == len(request.prompt):
            mask = _narrowed(mask, all_but(request.suppressed_first, self._vocab_size))
        if not draft or (fork and fork.grammar.seconds < budgets.DRAFT_RESERVE_SECONDS):
            return [mask]

        masks = [None if mask is None else mask.copy()]  # A constraint may reuse its buffer.
        try:
            constraint = None if constraint is None else constraint.fork()
            for token in draft:
                if token in group.stops or (mask is not None and not _allows(mask, token)):
                    break
                if constraint is not None:
                    constraint.advance(token)
                    if constraint.is_complete():
                        break
                mask = self._mask(group, constraint, early > len(masks))
                masks.append(None if mask is None else mask.copy())
        except ConstraintError:
            pass  # If the sequence does get that far, its own constraint fails there.
        return masks

    def _mask(
        self, group: SequenceGroup, constraint: Constraint | None, early: bool
    ) -> Mask | None:
        allowed = None if constraint is None else constraint.mask()
        if not early or (allowed is None and not group.stops):
            return allowed
        grammar = group.request.grammar  # Its end tokens end it even if they are not stops.
        ends = grammar.end_tokens if grammar else ()
        return _narrowed(allowed, _without_stops(group.stops, ends, self._vocab_size))


@lru_cache(maxsize=64)
def _without_stops(stops: frozenset[int], ends: tuple[int, ...], vocab_size: int) -> Mask:
    return all_but([*stops, *ends], vocab_size)


def all_but(tokens: Iterable[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[:vocab_size] = True
    bits[list(tokens)] = False
    return np.packbits(bits, bitorder="little").view(np.int32)


def _narrowed(allowed: Mask | None, wanted: Mask) -> Mask:
    """Intersects two masks. If nothing is left the grammar wins, for example over `min_tokens`."""
    if allowed is None:
        return wanted
    both = allowed & wanted
    return both if both.any() else allowed


def _allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)
