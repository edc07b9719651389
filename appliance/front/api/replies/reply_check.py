"""Checks finished answers and calls against the keywords that their grammar left out."""

from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import msgpack

from appliance.front.api.replies.events import TokenEvent
from appliance.front.errors import ApiError
from appliance.front.helpers.pool import HelperError
from appliance.front.helpers.queue import HelperQueue
from appliance.front.helpers.tasks import CheckReply
from appliance.front.tenancy.tenant import Tenant
from appliance.front.text.formats.reply_grammar import ReplyGrammar

CHECK_SECONDS = 2.0  # Checking one answer or one call may take this much processor time.
_RESULTS: msgpack.Decoder[str | None] = msgpack.Decoder(str | None)


@dataclass(slots=True)
class _CheckedChoice:
    called: str | None = None  # This is the tool of its latest call.
    # These make up its answer, or the call's arguments.
    texts: list[str] = field(default_factory=list)


class ReplyCheck:
    """Inspects each batch before it is sent, since a client runs a tool as soon as a call ends."""

    def __init__(
        self, helpers: HelperQueue, tenant: Tenant, grammar: ReplyGrammar, shape_param: str
    ) -> None:
        self._helpers = helpers
        self._tenant = tenant
        self._grammar = grammar
        self._shape_param = shape_param
        self._choices: defaultdict[int, _CheckedChoice] = defaultdict(_CheckedChoice)

    async def inspect(self, batch: list[TokenEvent]) -> None:
        """Raises ApiError if the batch finishes a value that breaks its schema."""
        for event in batch:
            choice = self._choices[event.choice]
            for piece in event.pieces:
                if piece.kind == "call":
                    choice.called, choice.texts = piece.text, []
                elif piece.kind in ("text", "arguments"):
                    choice.texts.append(piece.text)
                elif piece.kind == "call_end":
                    check = self._grammar.call_checks.get(choice.called or "")
                    await self._verify(check, choice.texts, "tools")
            if event.finish == "stop" and choice.called is None:
                await self._verify(self._grammar.answer_check, choice.texts, self._shape_param)

    async def _verify(self, check: str | None, texts: list[str], param: str) -> None:
        if check is None:
            return
        task = CheckReply(check, "".join(texts))
        try:
            violation = await self._helpers.run(self._tenant, task, _RESULTS, CHECK_SECONDS)
        except HelperError as error:
            message = f"{param}: the reply cannot be checked against it: {error}; simplify it"
            raise ApiError(400, message, code="invalid_schema", param=param) from None
        if violation is not None:
            raise ApiError(
                500,
                f"The reply does not match the schema: {violation}. A grammar cannot enforce this "
                "keyword while the model writes; ask again, or state the rule in the prompt.",
                code="schema_violation",
                param=param,
                headers={"x-should-retry": "false"},  # A greedy reply would be the same again.
            )
