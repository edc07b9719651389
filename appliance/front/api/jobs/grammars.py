"""Gets a request's grammar from a helper process, or from its key's cache of earlier ones."""

import sys
from collections import Counter, OrderedDict
from dataclasses import dataclass
from hashlib import blake2b

from msgspec import json, msgpack

from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.helper_queue import HelperQueue
from appliance.front.backend import HttpCall
from appliance.front.errors import ApiError
from appliance.front.helpers.pool import HelperError
from appliance.front.helpers.tasks import BuildGrammar, Built, Refusal, format_index
from appliance.front.text.chat import Expectation
from appliance.front.text.model import TextModel

# A request's planning, its helper and its compilation in the engine share this processor time.
PREPARATION_SECONDS = 4.0
MIN_HELPER_SECONDS = 1.0
CACHE_BYTES = 64 << 20  # of all keys
_ENTRY_BYTES = 1024  # what a cached result takes besides its text
_RESULTS: msgpack.Decoder[Built | Refusal] = msgpack.Decoder(Built | Refusal)


@dataclass(frozen=True, slots=True)
class GrammarOrder:
    """What a helper needs to build a request's grammar, and the fields that it comes from."""

    task: BuildGrammar
    digest: bytes  # of the task and the request's cache salt
    shape_param: str | None
    strict_shape: bool
    has_tools: bool

    def refused(self, refusal: Refusal) -> ApiError:
        param, problem = self.shape_param or "tools", f"cannot be enforced: {refusal.problem}"
        if refusal.blame == "tools":
            param, problem = "tools", refusal.problem
        elif refusal.blame == "keyword" and not self.strict_shape:
            problem += f" ({leniency.ADVICE})"
        elif refusal.blame == "grammar" and self.shape_param and self.has_tools:
            problem = f"(or tools) {problem}"
        return invalid(param, problem, code="invalid_schema")


def order_grammar(
    text: TextModel, expected: Expectation, salt: str, shape_param: str, *, strict_shape: bool
) -> GrammarOrder:
    """Its time grows with the schemas, so it must not run on the event loop."""
    tool_format, reasoning = text.formats
    task = BuildGrammar(
        json.encode(expected), format_index(tool_format), reasoning, text.markers_read(expected)
    )
    digest = blake2b(json.encode(salt), digest_size=32)
    digest.update(task.expected)  # the task's other fields follow from this and the model
    shape = shape_param if expected.shape else None
    return GrammarOrder(task, digest.digest(), shape, strict_shape, bool(expected.tools))


class _AlreadyBuiltError(Exception):
    """Another request has built the same grammar while this one waited for its turn."""

    def __init__(self, result: Built | Refusal) -> None:
        self.result = result


class Grammars:
    """Keys share no result, so no request's timing tells of another key's schemas."""

    def __init__(self, helpers: HelperQueue) -> None:
        self._helpers = helpers
        self._cached: dict[str, OrderedDict[bytes, Built | Refusal]] = {}  # by key, oldest first
        self._cached_bytes: Counter[str] = Counter()
        self._shares: dict[str, float] = {}

    async def build(self, call: HttpCall, order: GrammarOrder) -> Built:
        """Raises a 400 ApiError with the code "invalid_schema"."""
        result = self._recall(call, order) or await self._ask_helper(call, order)
        if isinstance(result, Refusal):
            raise order.refused(result)
        call.hold(_size_of(result))
        return result

    async def _ask_helper(self, call: HttpCall, order: GrammarOrder) -> Built | Refusal:
        def at_turn() -> None:
            if result := self._recall(call, order):
                raise _AlreadyBuiltError(result)

        seconds = max(PREPARATION_SECONDS - call.planning_seconds, MIN_HELPER_SECONDS)
        try:
            result = await self._helpers.run(call, order.task, _RESULTS, seconds, at_turn)
        except _AlreadyBuiltError as built:
            return built.result
        except HelperError as error:
            call.planning_seconds += seconds if error.cause == "time" else 0
            advice = "try again, or simplify it" if error.cause == "crash" else "simplify it"
            result = Refusal(f"{error}; {advice}", "grammar")
            is_short_of_time = error.cause == "time" and seconds < PREPARATION_SECONDS * 0.9
            if error.cause == "crash" or is_short_of_time:
                return result  # another try may succeed
        self._remember(call, order, result)
        return result

    def _recall(self, call: HttpCall, order: GrammarOrder) -> Built | Refusal | None:
        cached = self._cached.get(call.key_name)
        if cached is None or order.digest not in cached:
            return None
        cached.move_to_end(order.digest)
        return cached[order.digest]

    def _remember(self, call: HttpCall, order: GrammarOrder, result: Built | Refusal) -> None:
        """When the cache is full, the key that holds the most for its share loses its oldest."""
        cached, held = self._cached.setdefault(call.key_name, OrderedDict()), self._cached_bytes
        if cached.setdefault(order.digest, result) is result:
            held[call.key_name] += _size_of(result)
        self._shares[call.key_name] = call.policy.share
        while held.total() > CACHE_BYTES:
            heaviest = max(held, key=lambda name: held[name] / self._shares[name])
            held[heaviest] -= _size_of(self._cached[heaviest].popitem(last=False)[1])


def _size_of(result: Built | Refusal) -> int:
    if isinstance(result, Refusal):
        texts = [result.problem]
    else:
        grammar = result.grammar
        texts = [grammar.source, grammar.answer_check or "", *grammar.call_checks.values()]
    return _ENTRY_BYTES + sum(map(sys.getsizeof, texts))
