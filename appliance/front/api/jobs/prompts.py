"""Tokenizes a request's text or chat, and reports what is wrong with it as an API error."""

from msgspec.structs import replace

from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.schemas.common import Variables
from appliance.front.tenant_cache import CacheScope
from appliance.front.text.chat import Chat, Effort, TemplateValue
from appliance.front.text.errors import InputError
from appliance.front.text.prompt.prompt_builder import ChatPrompt


def template_variables(
    context: RequestContext, stated: Variables | None, effort: Effort | None
) -> dict[str, TemplateValue]:
    variables = {name: value for name, value in (stated or {}).items() if value is not None}
    for name in sorted(variables.keys() - context.text.variables):
        param = f"chat_template_kwargs.{name}"
        if not context.is_lenient:
            known = ", ".join(sorted(context.text.variables))
            raise invalid(param, f"the only variables are {known} ({leniency.ADVICE})")
        context.ignored.append(param)
        del variables[name]
    if not isinstance(variables.get("enable_thinking", False), bool):
        raise invalid("chat_template_kwargs.enable_thinking", "must be true or false")
    if effort is None:
        return variables
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables


def encode_text(context: RequestContext, text: str, limit: int, *, add_special: bool) -> list[int]:
    """Adds the tokenizer's special tokens if `add_special`. Raises TooLongError."""
    tokens = context.text.tokenizer.encode(text, limit, context.abandoned.check)
    return context.text.tokenizer.frame(tokens) if add_special else tokens


def encode_chat(
    context: RequestContext,
    chat: Chat,
    limit: int,
    param: str,
    scope: CacheScope,
    *,
    add_special: bool,
) -> ChatPrompt:
    """Adds the tokenizer's special tokens if `add_special`. Raises TooLongError."""
    builder, tokenizer = context.text.prompt_builder, context.text.tokenizer
    if builder is None:
        advice = "use /v1/completions, or have the operator set model.chat_template"
        raise invalid(param, f"this model has no chat template; {advice}")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid("continue_final_message", "add_generation_prompt must then be false")
    check = context.abandoned.check
    try:
        prompt = builder.prompt(context.images.attach_to(chat), limit, check, scope)
    except InputError as error:
        raise invalid(param, str(error)) from None
    opening, shared_length = len(tokenizer.opening) if add_special else 0, None
    if not context.engine.resumes_anywhere:
        shared_length = opening + builder.shared_length(chat, prompt.tokens, check, scope)
    return replace(
        prompt,
        tokens=tokenizer.frame(prompt.tokens) if add_special else prompt.tokens,
        stable_length=opening + prompt.stable_length,
        shared_length=shared_length,
        tiles=tuple(replace(tile, start=opening + tile.start) for tile in prompt.tiles),
    )
