"""Runs a request: plans it off the event loop, submits it, and sends its reply."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from appliance.front import limits
from appliance.front.api.jobs.executors import Executors, Planner
from appliance.front.api.jobs.job import Job
from appliance.front.api.replies.base import Reply
from appliance.front.api.replies.event_stream import EventStream
from appliance.front.api.replies.events import TokenEvent, TokenEvents
from appliance.front.api.replies.reply_check import ReplyCheck
from appliance.front.call import HttpCall, call_of
from appliance.front.errors import ApiError
from appliance.front.tenancy.memory import UNCOUNTED_BYTES, Accumulation, holding
from appliance.wire import Grammar

HEAVY_ENTRIES = 2000  # tokens and logprobs that take some milliseconds to render
HEAVY_PROMPT_TOKENS = 100_000  # that take as long to repeat


@dataclass(frozen=True, slots=True)
class PreparedCall:
    job: Job
    reply: Reply
    stream: bool
    # Makes the reply's last bytes off the event loop, in the key's turn, if that stores the reply.
    conclude: Callable[[Callable[[], bytes], str], Awaitable[bytes]] | None = None
    # Plans the request again if its grammar is refused, where the client did not ask for one.
    fallback: "Callable[[], PreparedCall] | None" = None
    check: ReplyCheck | None = None  # the endpoint sets this, once it has the grammar


class GeneratingEndpoint:
    """A plain ASGI app, so that one `finally` covers all from the admission to the last byte."""

    def __init__(
        self,
        executors: Executors,
        prepare: Planner[PreparedCall],
        *,
        keeps_streamed_output: bool = False,
    ) -> None:
        self._keeps_streamed_output = keeps_streamed_output
        self._executors = executors
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = call_of(scope)
        prepared = await self._executors.plan(
            Request(scope, receive), self._prepare, generates=True
        )
        prepared = await self._with_grammar(prepared, call)
        call.reply.id = prepared.reply.id
        generation = self._executors.backend.submit(
            prepared.job.requests, call, prepared.job.pixels
        )
        try:
            events = TokenEvents(self._executors.text, prepared.job, generation, call.reply)
            if prepared.stream:
                with EventStream(send, prepared.reply) as stream:
                    last = await self._stream(prepared, events, call, stream)
                    generation.close()
                    await stream.write(last, last=True)
                return
            await events.admit()
            whole = await self._fold(prepared, events, call)
        finally:
            generation.close()
        await Response(whole, media_type="application/json")(scope, receive, send)

    async def _with_grammar(self, prepared: PreparedCall, call: HttpCall) -> PreparedCall:
        executors, job = self._executors, prepared.job
        if (order := job.grammar_order) is None:
            return prepared
        try:
            built = await executors.grammars.build(call, order)
        except ApiError as error:
            if prepared.fallback is None or error.code != "invalid_schema":
                raise
            prepared = await executors.plan_again(call, prepared.fallback)
            return await self._with_grammar(prepared, call)
        grammar = built.grammar
        call.planning.ignored += [
            f"{order.shape_param}.{name}" for name in grammar.unenforced_in_shape
        ]
        call.planning.ignored += [
            f"tools[].parameters.{name}" for name in grammar.unenforced_in_tools
        ]
        check = None
        if grammar.answer_check or grammar.call_checks:
            check = ReplyCheck(
                executors.helpers, call.tenant, grammar, order.shape_param or "tools"
            )
        compiled = structs.replace(
            job.requests[0].grammar or Grammar("", executors.text.end_tokens),
            source=grammar.source,
            trial_seconds=built.trial_seconds,
            trial_bytes=built.trial_bytes,
        )
        job.requests[:] = [structs.replace(request, grammar=compiled) for request in job.requests]
        return replace(prepared, check=check)

    async def _stream(
        self, prepared: PreparedCall, events: TokenEvents, call: HttpCall, stream: EventStream
    ) -> bytes:
        """Sends all but the last bytes, and returns those."""
        reply = prepared.reply
        scored = prepared.job.requests[0].logprobs is not None
        kept = Accumulation(call.memory) if self._keeps_streamed_output or prepared.check else None
        try:
            await events.admit()
            await stream.write(b"")
            while batch := await events.read():
                entries = _entries_of(batch) if scored else len(batch)
                if kept:
                    kept.add(entries)
                if prepared.check:
                    await prepared.check.inspect(batch)
                if entries + _echoed_tokens(prepared.job, batch) > HEAVY_ENTRIES:
                    with holding(call.memory.hold_tokens, entries * limits.ENTRY_BYTES):
                        rendering = self._executors.rendering.run(
                            call.tenant, partial(reply.render, batch)
                        )
                        data = await stream.lend(rendering)
                        batch.clear()
                else:
                    data = reply.render(batch)
                if len(data) > UNCOUNTED_BYTES:
                    with holding(call.memory.hold, len(data)):
                        await stream.write(data)
                else:
                    await stream.write(data)
                del data
            closing = partial(reply.closing, call.reply)
            if prepared.conclude:
                return await stream.lend(prepared.conclude(closing, call.tenant.name))
            return closing()
        except ApiError as error:
            if not stream.has_begun:
                raise
            call.http.note_failure(error)
            return reply.failure(error)

    async def _fold(self, prepared: PreparedCall, events: TokenEvents, call: HttpCall) -> bytes:
        kept = Accumulation(call.memory)
        while batch := await events.read():
            entries = _entries_of(batch)
            kept.add(entries)
            if prepared.check:
                await prepared.check.inspect(batch)
            if entries + _echoed_tokens(prepared.job, batch) > HEAVY_ENTRIES:
                await self._executors.rendering.run(
                    call.tenant, partial(prepared.reply.fold, batch)
                )
            else:
                prepared.reply.fold(batch)
        usage = call.reply
        if prepared.conclude:  # a response that has been stored must not be refused
            return await prepared.conclude(partial(prepared.reply.whole, usage), call.tenant.name)
        # Each choice may repeat its prompt, as text or as ids.
        repeated = usage.prompt_tokens * prepared.job.requests[0].choices
        if kept.entries > HEAVY_ENTRIES or repeated > HEAVY_PROMPT_TOKENS:
            whole = await self._executors.rendering.run(
                call.tenant, partial(prepared.reply.whole, usage)
            )
        else:
            whole = prepared.reply.whole(usage)
        if len(whole) > UNCOUNTED_BYTES:
            call.memory.hold(len(whole))
        return whole


def _echoed_tokens(job: Job, batch: list[TokenEvent]) -> int:
    return job.echoed_tokens and job.echoed_tokens * sum(event.first for event in batch)


def _entries_of(batch: list[TokenEvent]) -> int:
    """Counts its tokens and log-probabilities."""
    entries = len(batch)
    for event in batch:
        scores = event.prompt_scores or (event.score and [event.score])
        if scores:
            entries += len(scores) * (1 + len(next(iter(scores)).top))
    return entries
