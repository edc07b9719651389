"""POST /v1/chat/completions"""

from collections.abc import Callable
from functools import partial

from appliance.front.api.decoding.body import invalid
from appliance.front.api.endpoint import PreparedCall
from appliance.front.api.jobs import conversation, expectations
from appliance.front.api.jobs.builder import chat_job
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.job import GenerationParams
from appliance.front.api.jobs.prompts import template_variables
from appliance.front.api.replies.chat import ChatReply
from appliance.front.api.schemas.chat import AllowedChoice, ChatBody, FunctionTool
from appliance.front.api.schemas.tokens import TokenizeBody
from appliance.front.text.chat import Chat


def prepare_chat(raw: bytes, context: RequestContext) -> Callable[[], PreparedCall]:
    body = context.decode(raw, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "logprobs must be true as well")
    chat = chat_of(body, context)
    context.images.look_up(context.cache_scope(body.cache_salt))
    return partial(_plan, body, chat, context)


def _plan(body: ChatBody, chat: Chat, context: RequestContext) -> PreparedCall:
    mode, names = _tool_choice(body)
    newer_limit = body.max_completion_tokens is not None
    limit = body.max_completion_tokens if newer_limit else body.max_tokens
    params = GenerationParams(
        prompt_param="messages",
        max_tokens=0 if body.only_prewarms else limit,
        max_tokens_param="max_completion_tokens" if newer_limit else "max_tokens",
        choices=body.n or 1,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        expected=expectations.expectation(chat.tools, mode, names, body.parallel_tool_calls),
        output_format=body.response_format,
    )
    job = chat_job(context, body, chat, params)
    return PreparedCall(job, ChatReply(body, job, context.text.tokenizer), bool(body.stream))


def chat_of(body: ChatBody | TokenizeBody, context: RequestContext) -> Chat:
    continues = bool(body.continue_final_message)
    stated = body.add_generation_prompt
    effort = body.reasoning_effort if isinstance(body, ChatBody) else None
    return Chat(
        conversation.from_messages(body.messages or (), context.images),
        expectations.tools_of([tool.function for tool in body.tools or ()]),
        template_variables(context, body.chat_template_kwargs, effort),
        add_generation_prompt=not continues if stated is None else stated,
        continue_final_message=continues,
    )


def _tool_choice(body: ChatBody) -> tuple[expectations.Mode, list[str] | None]:
    choice = body.tool_choice
    if isinstance(choice, FunctionTool):
        return "named", [choice.function.name]
    if isinstance(choice, AllowedChoice):
        allowed = choice.allowed_tools
        return allowed.mode, [tool.function.name for tool in allowed.tools]
    return choice or "auto", None
