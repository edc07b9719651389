"""A fair queue in front of the grammar compiler's threads."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial

from appliance.engine.step import COMPILER_THREADS, Constraint, ConstraintError
from appliance.engine.structured_output import budgets
from appliance.engine.structured_output.budgets import RequestGrammar
from appliance.engine.structured_output.threads import MeteredFuture
from appliance.engine.tenants import TenantState, share_of
from appliance.fair_share import lightest
from appliance.wire import Grammar

CompileResult = tuple[RequestGrammar, Constraint | BaseException]


class CompileQueue:
    """Each free thread goes to the tenant with the lowest load of threads.

    A compilation cannot be interrupted, so the last free thread is only for a tenant that has none.
    The thread that ends one compilation starts the next, so that none waits for the end of a step.
    A tenant whose compiled grammars fill its memory waits until some of its requests have ended.
    """

    def __init__(self, compile_grammar: Callable[[Grammar], Future[Constraint]]) -> None:
        self._compile_grammar = compile_grammar
        self._lock = threading.RLock()
        # The tenant that has gone unserved for longest comes first.
        self._queues: dict[TenantState, dict[RequestGrammar, None]] = {}
        self._compiling: dict[RequestGrammar, Future[Constraint]] = {}  # only those still wanted
        self._results: deque[CompileResult] = deque()
        self._threads: Counter[TenantState] = Counter()
        self._grammar_bytes: dict[RequestGrammar, int] = {}  # from its compilation to its release
        self._tenant_bytes: Counter[TenantState] = Counter()
        self._dispatching = False

    def add(self, grammar: RequestGrammar) -> None:
        with self._lock:
            self._queues.setdefault(grammar.tenant, {})[grammar] = None
            self._dispatch()

    def release(self, grammar: RequestGrammar) -> None:
        """Forgets the grammar of a request that has ended, however far it has come."""
        with self._lock:
            self._queues.get(grammar.tenant, {}).pop(grammar, None)
            self._tenant_bytes[grammar.tenant] -= self._grammar_bytes.pop(grammar, 0)
            if future := self._compiling.pop(grammar, None):
                future.cancel()
            self._dispatch()

    def take_results(self) -> list[CompileResult]:
        """Returns the compilations that have ended, and fails those that have run out of time."""
        if not (self._compiling or self._results):
            return []
        with self._lock:
            results = list(self._results)
            self._results.clear()
            for grammar, future in list(self._compiling.items()):
                meter = future.meter if isinstance(future, MeteredFuture) else None
                if meter and meter.seconds > budgets.compile_seconds(grammar.source):
                    del self._compiling[grammar]  # Its thread stays taken until it ends.
                    results.append((grammar, ConstraintError(budgets.TOO_SLOW)))
        return results

    def _next(self) -> TenantState | None:
        free = COMPILER_THREADS - self._threads.total()
        ready = (
            t
            for t, queue in self._queues.items()
            if queue and self._tenant_bytes[t] < budgets.TENANT_COMPILED_BYTES
        )
        tenant = lightest({t: self._threads[t] for t in ready}, share_of)
        return tenant if tenant and free > min(self._threads[tenant], 1) else None

    def _dispatch(self) -> None:
        if self._dispatching:  # A future that is already done runs its callback at once.
            return
        self._dispatching = True
        while tenant := self._next():
            queue = self._queues.pop(tenant)
            del queue[grammar := next(iter(queue))]
            if queue:
                self._queues[tenant] = queue
            self._threads[tenant] += 1
            self._count_at_least(grammar, grammar.source.trial_bytes)
            future = self._compiling[grammar] = self._compile_grammar(grammar.source)
            future.add_done_callback(partial(self._finish, grammar))
        self._dispatching = False

    def _finish(self, grammar: RequestGrammar, future: Future[Constraint]) -> None:
        with self._lock:
            self._threads[grammar.tenant] -= 1
            if grammar in self._compiling:
                error = CancelledError() if future.cancelled() else future.exception()
                self._results.append((grammar, error or future.result()))
                del self._compiling[grammar]
                if isinstance(future, MeteredFuture):
                    self._count_at_least(grammar, future.touched_bytes)
            self._dispatch()

    def _count_at_least(self, grammar: RequestGrammar, size_bytes: int) -> None:
        before = self._grammar_bytes.get(grammar, 0)
        self._grammar_bytes[grammar] = max(before, size_bytes)
        self._tenant_bytes[grammar.tenant] += self._grammar_bytes[grammar] - before
