"""POST /v1/completions"""

from collections.abc import Callable
from functools import partial
from typing import cast

from appliance.front import limits
from appliance.front.api.decoding.body import invalid
from appliance.front.api.endpoint import PreparedCall
from appliance.front.api.jobs.builder import completion_job
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.job import GenerationParams
from appliance.front.api.replies.completions import CompletionReply
from appliance.front.api.schemas.completions import CompletionBody
from appliance.front.text.chat import Expectation

DEFAULT_TOKENS = 16


def prepare_completion(raw: bytes, context: RequestContext) -> Callable[[], PreparedCall]:
    return partial(_plan, context.decode(raw, CompletionBody), context)


def _plan(body: CompletionBody, context: RequestContext) -> PreparedCall:
    prompts, choices = _prompts(body), body.n or 1
    if (body.best_of or 1) > choices:
        raise invalid("best_of", "not supported above n", code="unsupported_parameter")
    if len(prompts) * choices > limits.MAX_SEQUENCES:
        raise invalid("prompt", f"the prompts times n may be at most {limits.MAX_SEQUENCES}")
    params = GenerationParams(
        prompt_param="prompt",
        max_tokens=body.max_tokens,
        default_tokens=DEFAULT_TOKENS,
        max_tokens_param="max_tokens",
        choices=choices,
        logprobs=body.logprobs,
        prompt_logprobs=body.prompt_logprobs,
        score_prompt=bool(body.echo) and body.logprobs is not None,
        expected=Expectation(),
        output_format=body.response_format,
    )
    job = completion_job(context, body, prompts, params)
    reply = CompletionReply(body, prompts, job, context.text.tokenizer)
    return PreparedCall(job, reply, bool(body.stream))


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise invalid("prompt", "give text, token ids, or a list of either")
    return cast(list[str | list[int]], body.prompt)
