"""The body of /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from appliance.front import limits
from appliance.front.api.decoding.body import Refused, Strict
from appliance.front.api.decoding.untyped import drop_nulls, objects_in
from appliance.front.api.schemas.common import (
    NO_MODERATION,
    REFUSED_EXTRAS,
    REFUSED_TEMPLATE,
    Alternatives,
    CacheOptions,
    Choices,
    ConversationBody,
    Detail,
    Function,
    Hint,
    Label,
    Natural,
    Positive,
    ResponseFormat,
    Verbosity,
)
from appliance.front.text.chat import Effort


class TextPart(Strict, tag="text", tag_field="type"):
    text: str
    id: Label | None = None
    annotations: list[Any] | None = None
    prompt_cache_breakpoint: CacheOptions | None = None
    cache_control: Hint | None = None


class RefusalPart(Strict, tag="refusal", tag_field="type"):
    refusal: str


class ImageUrl(Strict):
    url: str
    detail: Detail | None = None


class ImagePart(Strict, tag="image_url", tag_field="type"):
    image_url: ImageUrl | str
    prompt_cache_breakpoint: CacheOptions | None = None
    cache_control: Hint | None = None


Content = (
    str | Annotated[list[TextPart | RefusalPart | ImagePart], Meta(max_length=limits.MAX_PARTS)]
)


class CalledFunction(Strict):
    name: Label
    arguments: str = ""
    parsed_arguments: Any = None


class EchoedCall(Strict):
    id: Label
    function: CalledFunction
    type: Literal["function"] = "function"
    index: Natural | None = None
    cache_control: Hint | None = None


class Turn(Strict, tag_field="role", kw_only=True):
    name: Label | None = None
    id: Label | None = None
    cache_control: Hint | None = None


class SystemMessage(Turn, tag="system"):
    content: Content


class DeveloperMessage(Turn, tag="developer"):
    content: Content


class UserMessage(Turn, tag="user"):
    content: Content


class ToolMessage(Turn, tag="tool"):
    tool_call_id: Label
    content: Content = ""


class AssistantMessage(Turn, tag="assistant"):
    content: Content = ""
    tool_calls: Annotated[list[EchoedCall], Meta(max_length=limits.MAX_PARTS)] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    annotations: list[Any] | None = None
    parsed: Any = None
    provider_specific_fields: dict[str, Any] | None = None


OTHER_ROLES_FIELDS = (*AssistantMessage.__struct_fields__, "tool_call_id", "function_call", "audio")
AnyMessage = SystemMessage | DeveloperMessage | UserMessage | ToolMessage | AssistantMessage
Messages = Annotated[list[AnyMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]


class FunctionTool(Strict, tag="function", tag_field="type"):
    function: Function
    cache_control: Hint | None = None


Tools = Annotated[list[FunctionTool], Meta(max_length=limits.MAX_TOOLS)]


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedChoice(Strict, tag="allowed_tools", tag_field="type"):
    allowed_tools: AllowedTools


class Prediction(Strict, tag="content", tag_field="type"):
    content: str | Annotated[list[TextPart | RefusalPart], Meta(max_length=limits.MAX_PARTS)]


class ChatBody(ConversationBody, kw_only=True):
    messages: Messages
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Choices | None = None
    logprobs: bool | None = None
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedChoice | None = None
    reasoning_effort: Effort | None = None
    prediction: Prediction | None = None
    verbosity: Verbosity | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    return_token_ids: bool | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        "audio": Refused("this server writes only text"),
        "modalities": Refused("this server writes only text", ([], ["text"])),
        "web_search_options": Refused("there are no hosted tools", is_hosted_tool=True),
        "moderation": NO_MODERATION,
        "functions": Refused("use tools", ([],)),
        "function_call": Refused("use tool_choice", ("none", "auto")),
        "echo": Refused("use echo on /v1/completions", (False,)),
        **REFUSED_TEMPLATE,
        **REFUSED_EXTRAS,
    }

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> None:
        super().normalize(fields)
        normalize_messages(fields.get("messages"))


def normalize_messages(messages: object) -> None:
    for message in objects_in(messages):
        if message.get("role") in ("assistant", "tool"):
            # Every new release of an SDK echoes some new member of a reply as null.
            drop_nulls(message, "content", "tool_calls", "function")
        else:  # A client with one class for all roles sends the other roles' fields as null.
            drop_nulls(message.get("content"))
            for key in OTHER_ROLES_FIELDS:
                if message.get(key) is None:
                    message.pop(key, None)
