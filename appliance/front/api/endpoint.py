"""Runs a request: plans it off the event loop, submits it, and sends its reply."""

from collections.abc import Callable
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
from appliance.front.tenancy.executor import FairExecutor
from appliance.front.tenancy.memory import UNCOUNTED_BYTES, Accumulation, holding
from appliance.wire import Grammar

HEAVY_ENTRIES = 2000  # Rendering this many tokens and logprobs takes some milliseconds.
HEAVY_PROMPT_TOKENS = 100_000  # Repeating this many prompt tokens takes as long.


@dataclass(frozen=True, slots=True)
class PreparedCall:
    job: Job
    reply: Reply
    stream: bool
    # If finishing the reply also stores it, that runs on this executor.
    storing: FairExecutor | None = None
    # This plans the request without a grammar, if its tools are strict only by default.
    fallback: "Callable[[], PreparedCall] | None" = None
    check: ReplyCheck | None = None  # The endpoint sets this once it has the grammar.


@dataclass(frozen=True, slots=True)
class GeneratingEndpoint:
    """This is a plain ASGI app, so that one `finally` covers a request up to its last byte."""

    executors: Executors
    planner: Planner[PreparedCall]
    keeps_streamed_output: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, executors = call_of(scope), self.executors
        prepared = await executors.plan(Request(scope, receive), self.planner, generates=True)
        prepared = await self._with_grammar(prepared, call)
        call.reply.id = prepared.reply.id
        generation = executors.backend.submit(prepared.job.requests, call, prepared.job.pixels)
        try:
            events = TokenEvents(executors.text, prepared.job, generation, call.reply)
            if prepared.stream:
                with EventStream(send, prepared.reply) as stream:
                    last = await self._stream(prepared, events, call, stream)
                    generation.close()
                    await stream.write(last, last=True)
                return
            whole = await self._collect(prepared, events, call)
        finally:
            generation.close()
        await Response(whole, media_type="application/json")(scope, receive, send)

    async def _with_grammar(self, prepared: PreparedCall, call: HttpCall) -> PreparedCall:
        executors, job, ignored = self.executors, prepared.job, call.planning.ignored
        if (task := job.grammar_task) is None:
            return prepared
        try:
            built = await executors.grammars.build(call, task)
        except ApiError as error:
            if prepared.fallback is None or error.code != "invalid_schema":
                raise
            prepared = await executors.plan_again(call, prepared.fallback)
            return await self._with_grammar(prepared, call)
        grammar = built.grammar
        ignored += [f"{task.param}.{name}" for name in grammar.unenforced_in_shape]
        ignored += [f"tools[].parameters.{name}" for name in grammar.unenforced_in_tools]
        thought = job.requests[0].grammar.thought if job.requests[0].grammar else None
        costs = built.trial_seconds, built.trial_bytes
        compiled = Grammar(grammar.source, executors.text.end_tokens, thought, *costs)
        job.requests[:] = [structs.replace(request, grammar=compiled) for request in job.requests]
        if not (grammar.answer_check or grammar.call_checks):
            return prepared
        check = ReplyCheck(executors.helpers, call.tenant, grammar, task.param)
        return replace(prepared, check=check)

    async def _stream(
        self, prepared: PreparedCall, events: TokenEvents, call: HttpCall, stream: EventStream
    ) -> bytes:
        """Streams the reply except for its closing bytes, which it returns."""
        reply, off_loop = prepared.reply, partial(self.executors.rendering.run, call.tenant)
        scored = prepared.job.requests[0].logprobs is not None
        kept = Accumulation(call.memory) if self.keeps_streamed_output or prepared.check else None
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
                        data = await stream.during(off_loop(partial(reply.render, batch)))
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
            if prepared.storing:
                return await stream.during(prepared.storing.run(call.tenant, closing))
            return closing()
        except ApiError as error:
            if not stream.has_begun:
                raise
            call.http.note_failure(error)
            return reply.failure(error)

    async def _collect(self, prepared: PreparedCall, events: TokenEvents, call: HttpCall) -> bytes:
        reply, off_loop = prepared.reply, partial(self.executors.rendering.run, call.tenant)
        kept = Accumulation(call.memory)
        await events.admit()
        while batch := await events.read():
            entries = _entries_of(batch)
            kept.add(entries)
            if prepared.check:
                await prepared.check.inspect(batch)
            if entries + _echoed_tokens(prepared.job, batch) > HEAVY_ENTRIES:
                await off_loop(partial(reply.collect, batch))
            else:
                reply.collect(batch)
        finish = partial(reply.whole, call.reply)
        if prepared.storing:  # A stored response must not be refused afterwards for its size.
            return await prepared.storing.run(call.tenant, finish)
        # Each choice may repeat its prompt, as text or as ids.
        repeated = call.reply.prompt_tokens * prepared.job.requests[0].choices
        is_heavy = kept.entries > HEAVY_ENTRIES or repeated > HEAVY_PROMPT_TOKENS
        whole = await off_loop(finish) if is_heavy else finish()
        if len(whole) > UNCOUNTED_BYTES:
            call.memory.hold(len(whole))
        return whole


def _echoed_tokens(job: Job, batch: list[TokenEvent]) -> int:
    return job.echoed_tokens and job.echoed_tokens * sum(event.first for event in batch)


def _entries_of(batch: list[TokenEvent]) -> int:
    """Counts the tokens and log-probabilities in a batch."""
    entries = len(batch)
    for event in batch:
        scores = event.prompt_scores or (event.score and [event.score])
        if scores:
            entries += len(scores) * (1 + len(next(iter(scores)).top))
    return entries
