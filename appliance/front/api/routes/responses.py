"""POST /v1/responses"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from appliance.front.api.decoding.body import invalid
from appliance.front.api.endpoint import PreparedCall
from appliance.front.api.jobs import conversation, expectations
from appliance.front.api.jobs.builder import chat_job
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.job import GenerationParams
from appliance.front.api.jobs.prompts import template_variables
from appliance.front.api.jobs.strict_tools import strict_by_default
from appliance.front.api.jobs.tool_set import ToolSet
from appliance.front.api.replies.responses import ResponseReply
from appliance.front.api.routes.stored import StoredResponses
from appliance.front.api.schemas.responses import (
    LOGPROBS_INCLUDE,
    FlatAllowedChoice,
    Item,
    NamedChoice,
    ResponseBody,
)
from appliance.front.text.chat import Chat, ChatMessage, Thoughts, Tool


def prepare_response(
    stored: StoredResponses, raw: bytes, context: RequestContext
) -> Callable[[], PreparedCall]:
    body = context.decode(raw, ResponseBody)
    items = stored.items(body, context)
    messages = conversation.from_items(items, len(items) - body.item_count, context.images)
    context.images.look_up(context.cache_scope(body.cache_salt))
    if body.instructions:
        messages = (ChatMessage("system", body.instructions), *messages)
    if not messages:
        raise invalid("input", "give a text or at least one item")
    effort = body.reasoning.effort if body.reasoning else None
    tool_set = ToolSet(body.tools or ())
    context.ignored.extend(tool_set.unenforced)
    chat = Chat(
        messages,
        tool_set.tools,
        template_variables(context, body.chat_template_kwargs, effort),
        thoughts=_thoughts(body, context),
    )
    enforced = set(strict_by_default(body.tools or ()))
    return partial(_plan, stored, body, items, chat, tool_set, context, enforced)


def _plan(
    stored: StoredResponses,
    body: ResponseBody,
    items: list[Item],
    chat: Chat,
    tool_set: ToolSet,
    context: RequestContext,
    enforced: set[str],
) -> PreparedCall:
    """Plans the job. The `enforced` tools get a grammar, which is dropped if it is refused."""
    tools = tuple(replace(tool, enforced=tool.name in enforced) for tool in chat.tools)
    job = chat_job(context, body, chat, _params(body, tools, tool_set))
    save = stored.saver(body, context.call.tenant.name, items)
    unenforced = partial(_plan, stored, body, items, chat, tool_set, context, set())
    return PreparedCall(
        job,
        ResponseReply(body, job, tool_set, context.text.tokenizer, save, chat.thoughts),
        bool(body.stream),
        stored.executor if save else None,
        fallback=unenforced if enforced else None,
    )


def _params(body: ResponseBody, tools: tuple[Tool, ...], tool_set: ToolSet) -> GenerationParams:
    mode, names = _tool_choice(body, tool_set)
    scored = LOGPROBS_INCLUDE in (body.include or ()) or bool(body.top_logprobs)
    return GenerationParams(
        prompt_param="input",
        max_tokens=0 if body.only_prewarms else body.max_output_tokens,
        max_tokens_param="max_output_tokens",
        logprobs=(body.top_logprobs or 0) if scored else None,
        expected=expectations.expectation(tools, mode, names, body.parallel_tool_calls),
        output_format=body.text.format if body.text else None,
        format_param="text.format",
    )


def _thoughts(body: ResponseBody, context: RequestContext) -> Thoughts:
    """Returns the effective `reasoning.context`. Some templates always drop earlier reasoning."""
    wanted = (body.reasoning and body.reasoning.context) or "auto"
    builder = context.text.prompt_builder
    if wanted == "all_turns" and builder and not builder.can_keep_thoughts:
        context.ignored.append("reasoning.context")
        return "current_turn"
    return wanted


def _tool_choice(
    body: ResponseBody, tool_set: ToolSet
) -> tuple[expectations.Mode, list[str] | None]:
    choice = body.tool_choice
    if isinstance(choice, NamedChoice):
        return "named", tool_set.names(choice)
    if isinstance(choice, FlatAllowedChoice):
        return choice.mode, [name for tool in choice.tools for name in tool_set.names(tool)]
    return choice or "auto", None
