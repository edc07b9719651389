"""POST /tokenize and /detokenize"""

from collections.abc import Callable
from functools import partial

from msgspec import json

from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.context import RequestContext
from appliance.front.api.jobs.prompts import encode_chat, encode_text
from appliance.front.api.routes.chat import chat_of
from appliance.front.api.schemas.tokens import DetokenizeBody, TokenizeBody
from appliance.front.text.chat import Chat
from appliance.front.text.errors import TooLongError

CHAT_FIELDS = ("tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")


def tokenize(raw: bytes, context: RequestContext) -> Callable[[], bytes]:
    body = context.decode(raw, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "give either prompt or messages")
    if body.prompt is None:
        chat = chat_of(body, context)
        context.images.look_up(context.cache_scope())
        return partial(_tokenize, body, chat, context)
    if stray := [name for name in CHAT_FIELDS if getattr(body, name)]:
        raise invalid(stray[0], "this goes with messages, not with prompt")
    return partial(_tokenize, body, body.prompt, context)


def _tokenize(body: TokenizeBody, prompt: Chat | str, context: RequestContext) -> bytes:
    param, limit = "prompt" if isinstance(prompt, str) else "messages", context.max_total_tokens
    too_long = invalid(param, f"at most {limit} tokens are counted", code="context_length_exceeded")
    try:
        if isinstance(prompt, str):
            tokens = encode_text(
                context, prompt, limit, add_special=body.add_special_tokens is not False
            )
        else:
            scope, add_special = context.cache_scope(), bool(body.add_special_tokens)
            tokens = encode_chat(
                context, prompt, limit, param, scope, add_special=add_special
            ).tokens
    except TooLongError:
        raise too_long from None
    if len(tokens) > limit:
        raise too_long
    name = context.text.tokenizer.name
    return json.encode(
        {
            "count": len(tokens),
            "max_model_len": context.engine.max_context,
            "tokens": tokens,
            "token_strs": [name(token) for token in tokens] if body.return_token_strs else None,
        }
    )


def detokenize(raw: bytes, context: RequestContext) -> Callable[[], bytes]:
    body = context.decode(raw, DetokenizeBody)
    if len(body.tokens) > context.max_total_tokens:
        raise invalid("tokens", f"give at most {context.max_total_tokens} tokens")
    context.check_token_ids(body.tokens, "tokens")
    return lambda: json.encode({"prompt": context.text.tokenizer.decode(body.tokens)})
