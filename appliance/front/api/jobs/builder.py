"""Builds the job for a chat or for the prompts of a completion."""

import dataclasses
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from appliance.front import limits
from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.expectations import is_strict, shape_of
from appliance.front.api.jobs.grammars import GrammarTask
from appliance.front.api.jobs.job import GenerationParams, Job
from appliance.front.api.jobs.output_limits import output_limits
from appliance.front.api.jobs.prompts import encode_chat, encode_text
from appliance.front.api.schemas.common import ConversationBody, GenerationBody
from appliance.front.api.schemas.completions import CompletionBody
from appliance.front.text.chat import Chat
from appliance.front.text.errors import TooLongError
from appliance.front.text.formats.reply_grammar import needs_grammar
from appliance.front.text.generation_config import SAMPLING_DEFAULTS
from appliance.front.text.output_stream import OutputOptions
from appliance.front.text.stops import StringMatcher
from appliance.wire import Grammar, Request, Sampling

SAMPLING_FIELDS = (*SAMPLING_DEFAULTS, "presence_penalty", "frequency_penalty")


def chat_job(
    context: RequestContext, body: ConversationBody, chat: Chat, params: GenerationParams
) -> Job:
    text, param, limit = context.text, params.prompt_param, context.engine.max_context
    if not params.expected.tools:  # A model that is shown tools will call them.
        chat = replace(chat, tools=())
    add_special, scope = bool(body.add_special_tokens), context.cache_scope(body.cache_salt)
    try:
        prompt = encode_chat(context, chat, limit, param, scope, add_special=add_special)
    except TooLongError as error:
        raise context.too_long(error.tokens, param, estimated=True) from None
    expected = replace(params.expected, reasoning=prompt.reasoning, place=prompt.place)
    if expected.must_call and not body.parallel_tool_calls and not text.knows_tools:
        # A model that was not trained to end its turn after calls repeats them to the limit.
        expected = replace(expected, one_call=True)
    budget = None if body.thinking_token_budget == -1 else body.thinking_token_budget
    if text.prompt_builder and text.prompt_builder.must_suppress_thinking(chat):
        budget = 0
    if budget is not None and prompt.may_think_again:
        expected = replace(expected, bounded=True)
    job = _job(
        context,
        body,
        [prompt.tokens],
        dataclasses.replace(params, expected=expected),
        starts_text=not chat.continue_final_message,
        show_reasoning=body.include_reasoning is not False,
    )
    thought = text.thought_budget(expected, budget)
    job.requests[0] = replace(
        job.requests[0],
        grammar=Grammar("", text.end_tokens, thought) if thought else None,
        stable_length=prompt.stable_length,
        shared_length=prompt.shared_length,
        images=context.images.place(prompt.tiles),
    )
    return dataclasses.replace(job, pixels=context.image_loader.pixels) if prompt.tiles else job


def completion_job(
    context: RequestContext,
    body: CompletionBody,
    prompts: Sequence[str | list[int]],
    params: GenerationParams,
) -> Job:
    encoded, total = [], 0
    limit, add_special = context.engine.max_context, body.add_special_tokens is not False
    for prompt in prompts:
        try:
            if isinstance(prompt, str):
                prompt = encode_text(context, prompt, limit, add_special=add_special)
        except TooLongError as error:
            raise context.too_long(error.tokens, params.prompt_param, estimated=True) from None
        if len(prompt) > limit:
            raise context.too_long(len(prompt), params.prompt_param)
        total += len(prompt)
        _check_total(context, total, params)
        encoded.append(prompt)
    job = _job(context, body, encoded, params)
    # Token ids were counted as values of the body, and from here on they count as a prompt.
    ids = sum(len(prompt) - 1 for prompt in prompts if isinstance(prompt, list))
    context.call.memory.hold(-ids * limits.PROMPT_TOKEN_BYTES)
    if not body.echo:
        return job
    spelling = context.text.tokenizer.token_bytes
    size_bytes = sum(len(spelling[token]) for tokens in encoded for token in tokens)
    context.call.memory.hold(size_bytes * params.choices)  # Each choice has a copy of the text.
    return dataclasses.replace(job, echoed_tokens=max(map(len, encoded)))


def _job(
    context: RequestContext,
    body: GenerationBody,
    prompts: list[list[int]],
    params: GenerationParams,
    *,
    starts_text: bool = False,
    show_reasoning: bool = True,
) -> Job:
    text, form, lenient = context.text, params.output_format, context.is_lenient
    shape, param = shape_of(form, params.format_param, body.structured_outputs, lenient=lenient)
    expected = replace(params.expected, shape=None if params.expected.must_call else shape)
    requests = _requests(context, body, prompts, params)
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    if "" in stops:
        raise invalid("stop", "a stop string cannot be empty")
    decoding = OutputOptions(
        expected=expected,
        hidden=text.hidden_tokens(expected, show_special=body.skip_special_tokens is False),
        # A constrained text must match its grammar byte for byte, so it keeps its first space.
        starts_text=starts_text and expected.shape is None,
        stops=StringMatcher(stops) if stops else None,
        stop_tokens=frozenset(requests[0].stop_tokens),
        keep_stop=bool(body.include_stop_str_in_output),
        min_tokens=requests[0].min_tokens,
        show_reasoning=show_reasoning,
    )
    task = None
    if needs_grammar(expected):
        scope = context.cache_scope(body.cache_salt)
        task = GrammarTask(text, expected, scope, param, strict_shape=is_strict(form))
        context.call.memory.hold(len(task.build.expected))
    return Job(requests, decoding, params.logprobs, task)


def _requests(
    context: RequestContext,
    body: GenerationBody,
    prompts: list[list[int]],
    params: GenerationParams,
) -> list[Request]:
    if body.stream and params.prompt_logprobs is not None:
        raise invalid("prompt_logprobs", "not with stream", code="unsupported_parameter")
    for prompt in prompts:
        if not prompt:
            raise invalid(params.prompt_param, "a prompt needs at least one token")
        context.check_token_ids(prompt, params.prompt_param)
    lengths = output_limits(context, prompts, params)
    tokens, sequences = sum(map(len, prompts)), len(prompts) * params.choices
    _check_total(context, tokens, params)
    held_bytes = tokens * limits.PROMPT_TOKEN_BYTES + sequences * limits.SEQUENCE_BYTES
    context.call.memory.hold_tokens(held_bytes)
    if (body.min_tokens or 0) > min(lengths):
        raise invalid("min_tokens", f"at most {min(lengths)} tokens can be generated")
    context.check_token_ids(body.stop_token_ids or (), "stop_token_ids")
    end_tokens = () if body.ignore_eos else context.text.end_tokens
    stop_tokens = tuple(dict.fromkeys([*end_tokens, *(body.stop_token_ids or ())]))
    sampling = _sampling(context, body)
    return [
        Request(
            id=0,
            prompt=prompt,
            max_tokens=length,
            sampling=replace(
                sampling, seed=secrets.randbits(63) if body.seed is None else body.seed
            ),
            choices=params.choices,
            stop_tokens=stop_tokens,
            min_tokens=body.min_tokens or 0,
            logprobs=params.alternatives,
            score_prompt=params.scores_prompt,
            owner=context.call.tenant.name,
            cache_salt=body.cache_salt or "",
            priority=body.priority or 0,
            suppressed_first=context.text.generation.suppressed_first,
        )
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def _sampling(context: RequestContext, body: GenerationBody) -> Sampling:
    stated = {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
    if stated.get("top_k") == -1:
        stated["top_k"] = 0
    biases = {}
    for key, bias in (body.logit_bias or {}).items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise invalid("logit_bias", f"the key {key[:40]!r} is not a token id")
        biases[int(key)] = bias
    context.check_token_ids(list(biases), "logit_bias")
    return replace(context.text.generation.sampling, logit_bias=biases, **stated)


def _check_total(context: RequestContext, prompt_tokens: int, params: GenerationParams) -> None:
    if prompt_tokens * params.choices > context.max_total_tokens:
        problem = f"the prompts times n may have at most {context.max_total_tokens} tokens"
        raise invalid(params.prompt_param, problem)
