"""The body of /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from appliance.front import limits
from appliance.front.api.decoding.body import Refused, Strict
from appliance.front.api.decoding.untyped import drop_nulls, objects_in
from appliance.front.api.schemas.common import (
    NO_MODERATION,
    REFUSED_EXTRAS,
    REFUSED_TEMPLATE,
    CacheOptions,
    ConversationBody,
    Detail,
    Function,
    Hint,
    JsonObjectFormat,
    Label,
    NamedSchema,
    Natural,
    Positive,
    TextFormat,
    ToolName,
    Verbosity,
)
from appliance.front.text.chat import Effort, Schema, Thoughts

LOGPROBS_INCLUDE = "message.output_text.logprobs"


class Typed(Strict, tag_field="type", kw_only=True, omit_defaults=True):
    pass


class InputText(Typed, tag="input_text"):
    text: str
    prompt_cache_breakpoint: CacheOptions | None = None
    cache_control: Hint | None = None


class InputImage(Typed, tag="input_image"):
    image_url: str | None = None
    file_id: Label | None = None  # There are no uploaded files, so this can only cause an error.
    detail: Detail | None = None
    prompt_cache_breakpoint: CacheOptions | None = None
    cache_control: Hint | None = None


class OutputText(Typed, tag="output_text"):
    text: str
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None
    cache_control: Hint | None = None


class Refusal(Typed, tag="refusal"):
    refusal: str


class ReasoningText(Typed, tag="reasoning_text"):
    text: str


class SummaryText(Typed, tag="summary_text"):
    text: str


Part = InputText | InputImage | OutputText | Refusal
Content = str | Annotated[list[Part], Meta(max_length=limits.MAX_PARTS)]


class Echoed(Typed, kw_only=True):
    id: Label | None = None
    status: Label | None = None
    cache_control: Hint | None = None


class MessageItem(Echoed, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Label | None = None


class ReasoningItem(Echoed, tag="reasoning"):
    content: Annotated[list[ReasoningText], Meta(max_length=limits.MAX_PARTS)] | None = None
    summary: Annotated[list[SummaryText], Meta(max_length=limits.MAX_PARTS)] | None = None
    encrypted_content: str | None = None


class DirectCaller(Typed, tag="direct"):
    pass


class AnyCallItem(Echoed):
    call_id: Label
    name: Label
    namespace: Label | None = None
    caller: DirectCaller | None = None
    is_async: Literal[False] | None = field(default=None, name="async")


class CallItem(AnyCallItem, tag="function_call"):
    arguments: str = ""
    parsed_arguments: Any = None


class CustomCallItem(AnyCallItem, tag="custom_tool_call"):
    input: str = ""


class ResultItem(Echoed, tag="function_call_output"):
    output: Content
    call_id: Label | None = None
    caller: DirectCaller | None = None
    name: Label | None = None
    namespace: Label | None = None


class CustomResultItem(ResultItem, tag="custom_tool_call_output"):
    pass


class ItemReference(Typed, tag="item_reference"):
    id: Label


Item = MessageItem | ReasoningItem | CallItem | CustomCallItem | ResultItem | CustomResultItem
Callers = Annotated[list[Literal["direct"]], Meta(max_length=1)]


class FlatFunctionTool(Function, tag="function", tag_field="type", kw_only=True):
    output_schema: Schema | None = None
    defer_loading: Literal[False] | None = None
    is_async: Literal[False] | None = field(default=None, name="async")
    allowed_callers: Callers | None = None


class InputFormat(Strict, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: Annotated[str, Meta(max_length=limits.MAX_SCHEMA_BYTES)] | None = None

    def __post_init__(self) -> None:
        if [self.syntax, self.definition].count(None) != (2 if self.type == "text" else 0):
            raise ValueError("a grammar has a syntax and a definition, and text has neither")


class CustomTool(Typed, tag="custom"):
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: Literal[False] | None = None
    is_async: Literal[False] | None = field(default=None, name="async")
    allowed_callers: Callers | None = None
    cache_control: Hint | None = None


class Namespace(Typed, tag="namespace"):
    name: ToolName
    tools: Annotated[list[FlatFunctionTool | CustomTool], Meta(max_length=limits.MAX_TOOLS)]
    description: str | None = None


AnyTool = FlatFunctionTool | CustomTool | Namespace
Tools = Annotated[list[AnyTool], Meta(max_length=limits.MAX_TOOLS)]


class NamedChoice(Typed, tag="function"):
    name: Label
    namespace: Label | None = None


class CustomChoice(NamedChoice, tag="custom"):
    pass


class AllowedFunction(FlatFunctionTool, tag="function", kw_only=True, omit_defaults=True):
    """An entry of `allowed_tools`. Clients give a tool's name here, or its whole definition."""

    namespace: Label | None = None


class AllowedCustom(CustomTool, tag="custom"):
    namespace: Label | None = None


class AllowedNamespace(Typed, tag="namespace"):
    name: Label
    tools: list[Any] | None = None
    description: str | None = None


Chosen = NamedChoice | AllowedFunction | AllowedCustom | AllowedNamespace


class FlatAllowedChoice(Strict, tag="allowed_tools", tag_field="type"):
    tools: Annotated[
        list[AllowedFunction | AllowedCustom | AllowedNamespace], Meta(max_length=limits.MAX_TOOLS)
    ]
    mode: Literal["none", "auto", "required"] = "auto"


ToolChoice = Literal["none", "auto", "required"] | NamedChoice | CustomChoice | FlatAllowedChoice


class SchemaFormat(NamedSchema, tag="json_schema", tag_field="type"):
    pass


class TextOptions(Strict):
    format: TextFormat | JsonObjectFormat | SchemaFormat | None = None
    verbosity: Verbosity | None = None


Summary = Literal["auto", "concise", "detailed"]


class ReasoningOptions(Strict):
    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None
    context: Thoughts | None = None
    mode: Literal["standard"] | None = None


class ResponseBody(ConversationBody, kw_only=True):
    input: (
        str | Annotated[list[Item | ItemReference], Meta(max_length=limits.MAX_MESSAGES)] | None
    ) = None
    instructions: str | None = None
    previous_response_id: Label | None = None
    max_output_tokens: Positive | None = None
    max_tool_calls: Natural | None = None
    text: TextOptions | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[Label], Meta(max_length=64)] | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        "prompt_logprobs": Refused("use it on /v1/chat/completions or /v1/completions"),
        "max_tokens": Refused("use max_output_tokens"),
        "conversation": Refused("use previous_response_id, or send the whole input"),
        "prompt": Refused("there are no stored prompts; use instructions"),
        "background": Refused("use stream", (False,)),
        "background_options": Refused("use stream", ({},)),
        "truncation": Refused("shorten the input; /tokenize counts tokens", ("disabled",)),
        "context_management": Refused("shorten the input; /tokenize counts tokens", ([],)),
        "moderation": NO_MODERATION,
        "access_programs": Refused("there are none here", ({}, {"cyber": "standard"})),
        "image": Refused("this server writes only text", ({},)),
        "storage_routing": Refused("responses are stored where they were made", ({},)),
        **REFUSED_TEMPLATE,
        **REFUSED_EXTRAS,
    }

    @property
    def item_count(self) -> int:
        return 1 if isinstance(self.input, str) else len(self.input or ())

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> None:
        super().normalize(fields)
        drop_nulls(fields.get("reasoning"))  # Clients send back what a response has repeated.
        choice = fields.get("tool_choice")
        for tools in (fields.get("tools"), isinstance(choice, dict) and choice.get("tools")):
            for tool in objects_in(tools):
                tool.setdefault("type", "function")
                drop_nulls(tool.get("tools"))
        for item in objects_in(fields.get("input")):
            drop_nulls(item, "content", "summary", "output")
            item.setdefault("type", "item_reference" if item.keys() == {"id"} else "message")
        if isinstance(text := fields.get("text"), dict):
            drop_nulls(text.get("format"))
