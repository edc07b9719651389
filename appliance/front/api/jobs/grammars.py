"""Gets a request's grammar from a helper process, or from the tenant's cache of earlier ones."""

import sys
from functools import partial

from msgspec import json, msgpack

from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.body import invalid
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.helpers.pool import HelperError
from appliance.front.helpers.queue import HelperQueue
from appliance.front.helpers.tasks import BuildGrammar, BuiltGrammar, GrammarRefusal, format_index
from appliance.front.tenant_cache import CacheScope, TenantCache
from appliance.front.text.chat import Expectation
from appliance.front.text.model import TextModel

# A request's planning, its helper and its compilation in the engine share this processor time.
PREPARATION_SECONDS = 4.0
MIN_HELPER_SECONDS = 1.0
CACHE_BYTES = 64 << 20  # All tenants share this.
_STRUCT_BYTES = 768  # A cached result takes this much besides its texts.
_RESULTS: msgpack.Decoder[BuiltGrammar | GrammarRefusal] = msgpack.Decoder(
    BuiltGrammar | GrammarRefusal
)


class GrammarTask:
    """The task that builds a request's grammar, with the field to blame if that fails."""

    def __init__(
        self,
        text: TextModel,
        expected: Expectation,
        scope: CacheScope,
        param: str,
        *,
        strict_shape: bool,
    ) -> None:
        """Takes time in proportion to the schemas, so it must not run on the event loop."""
        (tools, reasoning), markers = text.formats, text.markers_read(expected)
        self.build = BuildGrammar(json.encode(expected), format_index(tools), reasoning, markers)
        self.scope = scope
        self.digest = scope.digest(self.build.expected)  # The other fields follow from this one.
        self.param = param if expected.shape else "tools"
        self._strict_shape = strict_shape
        self._has_both = bool(expected.shape and expected.tools)

    def error_for(self, refusal: GrammarRefusal) -> ApiError:
        param, problem = self.param, f"cannot be enforced: {refusal.problem}"
        if refusal.blame == "tools":
            param, problem = "tools", refusal.problem
        elif refusal.blame == "keyword" and not self._strict_shape:
            problem += f" ({leniency.ADVICE})"
        elif refusal.blame == "grammar" and self._has_both:
            problem = f"(or tools) {problem}"
        return invalid(param, problem, code="invalid_schema")


class Grammars:
    def __init__(self, helpers: HelperQueue) -> None:
        self._helpers = helpers
        self._cache = TenantCache(CACHE_BYTES, _size_of)

    async def build(self, call: HttpCall, task: GrammarTask) -> BuiltGrammar:
        """Raises a 400 ApiError with the code "invalid_schema"."""
        result = self._cache.get(task.scope, task.digest) or await self._ask_helper(call, task)
        if isinstance(result, GrammarRefusal):
            raise task.error_for(result)
        call.memory.hold(_size_of(result))
        return result

    async def _ask_helper(self, call: HttpCall, task: GrammarTask) -> BuiltGrammar | GrammarRefusal:
        seconds = max(PREPARATION_SECONDS - call.planning.seconds, MIN_HELPER_SECONDS)
        cached = partial(self._cache.get, task.scope, task.digest)
        try:
            result = await self._helpers.run(call.tenant, task.build, _RESULTS, seconds, cached)
        except HelperError as error:
            call.planning.seconds += seconds if error.cause == "time" else 0
            advice = "try again, or simplify it" if error.cause == "crash" else "simplify it"
            result = GrammarRefusal(f"{error}; {advice}", "grammar")
            is_short_of_time = error.cause == "time" and seconds < PREPARATION_SECONDS * 0.9
            if error.cause == "crash" or is_short_of_time:
                return result  # Another attempt may succeed, so this result is not cached.
        self._cache.put(task.scope, task.digest, result)
        return result


def _size_of(result: BuiltGrammar | GrammarRefusal) -> int:
    if isinstance(result, GrammarRefusal):
        texts = [result.problem]
    else:
        grammar = result.grammar
        texts = [grammar.source, grammar.answer_check or "", *grammar.call_checks.values()]
    return _STRUCT_BYTES + sum(map(sys.getsizeof, texts))
