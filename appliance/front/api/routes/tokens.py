"""POST /tokenize and /detokenize"""

from msgspec import json

from appliance.front.api.decoding.body import invalid
from appliance.front.api.jobs.jobs import Preprocessor
from appliance.front.api.routes.chat import chat_of
from appliance.front.api.schemas.tokens import DetokenizeBody, TokenizeBody
from appliance.front.text.errors import TooLongError

CHAT_FIELDS = ("tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")


def tokenize(raw: bytes, preprocessor: Preprocessor) -> bytes:
    body = preprocessor.decode(raw, TokenizeBody)
    preprocessor.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise invalid("prompt", "give either prompt or messages")
    param, limit = "messages" if body.prompt is None else "prompt", preprocessor.max_total
    too_long = invalid(param, f"at most {limit} tokens are counted", code="context_length_exceeded")
    try:
        if body.prompt is None:
            framed = bool(body.add_special_tokens)
            tokens = preprocessor.render(
                chat_of(body, preprocessor), limit, param, framed=framed
            ).tokens
        elif stray := [name for name in CHAT_FIELDS if getattr(body, name)]:
            raise invalid(stray[0], "this goes with messages, not with prompt")
        else:
            tokens = preprocessor.encode(
                body.prompt, limit, framed=body.add_special_tokens is not False
            )
    except TooLongError:
        raise too_long from None
    if len(tokens) > limit:
        raise too_long
    name = preprocessor.text.tokenizer.name
    return json.encode(
        {
            "count": len(tokens),
            "max_model_len": preprocessor.max_context,
            "tokens": tokens,
            "token_strs": [name(token) for token in tokens] if body.return_token_strs else None,
        }
    )


def detokenize(raw: bytes, preprocessor: Preprocessor) -> bytes:
    body = preprocessor.decode(raw, DetokenizeBody)
    preprocessor.check_model(body.model)
    if len(body.tokens) > preprocessor.max_total:
        raise invalid("tokens", f"give at most {preprocessor.max_total} tokens")
    preprocessor.check_tokens(body.tokens, "tokens")
    return json.encode({"prompt": preprocessor.text.tokenizer.decode(body.tokens)})
