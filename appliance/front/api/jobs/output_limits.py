"""Decides how many tokens each of a request's prompts may generate."""

from appliance.front import limits
from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.job import GenerationParams
from appliance.front.errors import ApiError


def output_limits(
    context: RequestContext, prompts: list[list[int]], params: GenerationParams
) -> list[int]:
    """Applies the context length, the tenant's policy and the limits on a reply's size."""
    longest, max_context = max(map(len, prompts)), context.engine.max_context
    if longest + (params.max_tokens != 0) > max_context:
        raise context.too_long(longest, params.prompt_param)
    wanted, cap = params.max_tokens, context.call.tenant.policy.max_output_tokens or max_context
    if wanted is not None and wanted > min(max_context - longest, cap):
        if not context.is_lenient:
            raise _limit_too_high(params, longest, max_context, cap)
        context.ignored.append(params.max_tokens_param)
        wanted = None

    sequences = len(prompts) * params.choices
    share = context.max_total_tokens // sequences
    if params.alternatives is not None:
        scored = sum(map(len, prompts)) * params.choices if params.scores_prompt else 0
        spare = limits.MAX_LOGPROBS // (1 + params.alternatives) - scored
        if spare < (0 if wanted == 0 else sequences):
            problem = f"a reply may hold at most {limits.MAX_LOGPROBS} log-probabilities"
            raise invalid("prompt_logprobs" if params.logprobs is None else "logprobs", problem)
        share = min(share, spare // sequences)
    if wanted is None:
        most = min(share, cap, params.max_tokens or params.default_tokens)
        return [min(max_context - len(prompt), most) for prompt in prompts]
    if wanted > share:
        problem = f"with this n, these prompts and logprobs it may be at most {share}"
        raise invalid(params.max_tokens_param, problem)
    return [wanted] * len(prompts)


def _limit_too_high(params: GenerationParams, prompt: int, max_context: int, cap: int) -> ApiError:
    param, room = params.max_tokens_param, max_context - prompt
    advice = "a key whose policy is lenient would get that many"
    if cap < room:
        return invalid(param, f"this key's policy allows at most {cap} ({advice})")
    message = (
        f"This model's maximum context length is {max_context} tokens, and {param} = "
        f"{params.max_tokens} does not fit beside the prompt's {prompt}. "
        f"Ask for at most {room} tokens ({advice})."
    )
    return ApiError(400, message, code="context_length_exceeded", param=param)
