"""Gets a request's grammar from a helper process, or from the tenant's cache of earlier ones."""

import sys
from dataclasses import dataclass

from msgspec import json, msgpack

from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.helper_queue import HelperQueue
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.helpers.pool import HelperError
from appliance.front.helpers.tasks import BuildGrammar, Built, GrammarRefusal, format_index
from appliance.front.tenant_cache import CacheScope, TenantCache
from appliance.front.text.chat import Expectation
from appliance.front.text.model import TextModel

# A request's planning, its helper and its compilation in the engine share this processor time.
PREPARATION_SECONDS = 4.0
MIN_HELPER_SECONDS = 1.0
CACHE_BYTES = 64 << 20  # All tenants share this.
_ENTRY_BYTES = 1024  # A cached result takes this much besides its text.
_RESULTS: msgpack.Decoder[Built | GrammarRefusal] = msgpack.Decoder(Built | GrammarRefusal)


@dataclass(frozen=True, slots=True)
class GrammarOrder:
    """The task that builds a request's grammar, with the fields to blame if that fails."""

    task: BuildGrammar
    scope: CacheScope
    digest: bytes
    shape_param: str | None
    strict_shape: bool
    has_tools: bool

    def error_for(self, refusal: GrammarRefusal) -> ApiError:
        param, problem = self.shape_param or "tools", f"cannot be enforced: {refusal.problem}"
        if refusal.blame == "tools":
            param, problem = "tools", refusal.problem
        elif refusal.blame == "keyword" and not self.strict_shape:
            problem += f" ({leniency.ADVICE})"
        elif refusal.blame == "grammar" and self.shape_param and self.has_tools:
            problem = f"(or tools) {problem}"
        return invalid(param, problem, code="invalid_schema")


def order_grammar(
    text: TextModel, expected: Expectation, scope: CacheScope, param: str, *, strict_shape: bool
) -> GrammarOrder:
    """Takes time in proportion to the schemas, so it must not run on the event loop."""
    tool_format, reasoning = text.formats
    task = BuildGrammar(
        json.encode(expected), format_index(tool_format), reasoning, text.markers_read(expected)
    )
    digest = scope.digest(task.expected)  # The task's other fields follow from this and the model.
    shape_param = param if expected.shape else None
    return GrammarOrder(task, scope, digest, shape_param, strict_shape, bool(expected.tools))


class _AlreadyBuiltError(Exception):
    """Another request has built the same grammar while this one waited for its turn."""

    def __init__(self, result: Built | GrammarRefusal) -> None:
        self.result = result


class Grammars:
    def __init__(self, helpers: HelperQueue) -> None:
        self._helpers = helpers
        self._cache = TenantCache(CACHE_BYTES, _size_of)

    async def build(self, call: HttpCall, order: GrammarOrder) -> Built:
        """Raises a 400 ApiError with the code "invalid_schema"."""
        result = self._cache.get(order.scope, order.digest) or await self._ask_helper(call, order)
        if isinstance(result, GrammarRefusal):
            raise order.error_for(result)
        call.memory.hold(_size_of(result))
        return result

    async def _ask_helper(self, call: HttpCall, order: GrammarOrder) -> Built | GrammarRefusal:
        def at_turn() -> None:
            if result := self._cache.get(order.scope, order.digest):
                raise _AlreadyBuiltError(result)

        seconds = max(PREPARATION_SECONDS - call.planning.seconds, MIN_HELPER_SECONDS)
        try:
            result = await self._helpers.run(call.tenant, order.task, _RESULTS, seconds, at_turn)
        except _AlreadyBuiltError as built:
            return built.result
        except HelperError as error:
            call.planning.seconds += seconds if error.cause == "time" else 0
            advice = "try again, or simplify it" if error.cause == "crash" else "simplify it"
            result = GrammarRefusal(f"{error}; {advice}", "grammar")
            is_short_of_time = error.cause == "time" and seconds < PREPARATION_SECONDS * 0.9
            if error.cause == "crash" or is_short_of_time:
                return result  # Another attempt may succeed, so this result is not cached.
        self._cache.put(order.scope, order.digest, result)
        return result


def _size_of(result: Built | GrammarRefusal) -> int:
    if isinstance(result, GrammarRefusal):
        texts = [result.problem]
    else:
        grammar = result.grammar
        texts = [grammar.source, grammar.answer_check or "", *grammar.call_checks.values()]
    return _ENTRY_BYTES + sum(map(sys.getsizeof, texts))
