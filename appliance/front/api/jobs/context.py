"""Describes the server and the request's sender to the code that plans a request."""

from collections.abc import Sequence
from dataclasses import dataclass

from appliance.front import limits
from appliance.front.api.decoding.body import B, decode, invalid
from appliance.front.api.images.loader import ImageLoader
from appliance.front.api.images.request_images import RequestImages
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.tenant_cache import CacheScope
from appliance.front.text.errors import Abandonment
from appliance.front.text.model import TextModel
from appliance.wire import Ready


@dataclass(frozen=True, slots=True)
class RequestContext:
    """Belongs to one HTTP request, and is used on the planning threads."""

    text: TextModel
    model_names: Sequence[str]
    engine: Ready
    call: HttpCall
    images: RequestImages
    image_loader: ImageLoader
    abandoned: Abandonment

    @property
    def is_lenient(self) -> bool:
        return self.call.tenant.policy.lenient

    @property
    def ignored(self) -> list[str]:
        """The field names for the reply's X-Ignored header."""
        return self.call.planning.ignored

    @property
    def max_total_tokens(self) -> int:
        """The limit on all of a request's prompts together, and likewise on its outputs."""
        return max(limits.MAX_TOKENS, self.engine.max_context)

    def decode(self, raw: bytes, kind: type[B]) -> B:
        """Decodes the body, and checks that it names a model that is served here."""
        body = decode(raw, kind, self.ignored if self.is_lenient else None, self.call.memory.hold)
        if body.model is not None and body.model not in self.model_names:
            raise unknown_model(body.model, self.model_names)
        return body

    def cache_scope(self, salt: str | None = None) -> CacheScope:
        return CacheScope(self.call.tenant.name, salt or "", self.call.tenant.share)

    def check_token_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self.text.tokenizer.vocab_size
        if tokens and max(tokens) >= size:
            raise invalid(param, f"token {max(tokens)} is not among the model's {size} tokens")

    def too_long(self, tokens: int, param: str, *, estimated: bool = False) -> ApiError:
        # LangChain and litellm recognise an overflow by these words.
        message = (
            f"This model's maximum context length is {self.engine.max_context} tokens; "
            f"the prompt is too long ({tokens} tokens)."
        )
        message += " That count is an estimate." if estimated else ""
        return ApiError(400, message, code="context_length_exceeded", param=param)


def unknown_model(name: str, names: Sequence[str]) -> ApiError:
    message = f"The model {name[:100]!r} is not served here. Use one of: {', '.join(names)}."
    return ApiError(404, message, code="model_not_found", param="model")
