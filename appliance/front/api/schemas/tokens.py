"""The bodies of /tokenize and /detokenize."""

from collections.abc import Mapping
from typing import Any, ClassVar

from appliance.front.api.decoding.body import Refused, RequestBody
from appliance.front.api.decoding.untyped import drop_nulls
from appliance.front.api.schemas.chat import Messages, Tools, normalize_messages
from appliance.front.api.schemas.common import REFUSED_TEMPLATE, Natural, Variables


class TokenizeBody(RequestBody, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Variables | None = None
    return_token_strs: bool | None = None

    refused: ClassVar[Mapping[str, Refused]] = REFUSED_TEMPLATE

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> None:
        normalize_messages(fields.get("messages"))
        drop_nulls(fields.get("tools"))


class DetokenizeBody(RequestBody, kw_only=True):
    tokens: list[Natural]
