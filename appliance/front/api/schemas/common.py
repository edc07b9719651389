"""The fields that several routes share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, json

from appliance import wire
from appliance.front import limits
from appliance.front.api.decoding.body import Refused, RequestBody, Strict, invalid
from appliance.front.api.decoding.untyped import drop_nulls
from appliance.front.text.chat import Schema, Tool

Label = Annotated[str, Meta(max_length=limits.MAX_LABEL_CHARACTERS)]
ToolName = Annotated[
    str, Meta(pattern=r"^[A-Za-z0-9_.:/-]+\Z", max_length=limits.MAX_TOOL_NAME_CHARACTERS)
]
Natural = wire.Natural
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Choices = Annotated[int, Meta(ge=1, le=wire.MAX_CHOICES)]
Alternatives = Annotated[int, Meta(ge=0, le=wire.MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]
Hint = dict[str, Any]  # Clients are known to send such objects, and they have no effect.
Detail = Literal["auto", "low", "high", "original"]
Verbosity = Literal["low", "medium", "high"]
Variables = Annotated[
    dict[Label, Label | bool | Annotated[int, Meta(ge=-(2**53), le=2**53)] | float | None],
    Meta(max_length=64),
]

_GUIDED = Refused("use structured_outputs with json, regex, choice or grammar")
REFUSED_EXTRAS = {
    **{f"guided_{name}": _GUIDED for name in ("json", "regex", "choice", "grammar")},
    "guided_decoding_backend": _GUIDED,
    "guided_whitespace_pattern": _GUIDED,
    "use_beam_search": Refused("there is no beam search; use n", (False,)),
    "length_penalty": Refused("there is no beam search", (1,)),
    "early_stopping": Refused("there is no beam search", (False,)),
    "spaces_between_special_tokens": Refused("tokens are decoded as they are", (True,)),
    "return_tokens_as_token_ids": Refused("use return_token_ids", (False,)),
    "documents": Refused("put them in a message", ([],)),
    "logits_processors": Refused("use logit_bias or structured_outputs", ([],)),
    "mm_processor_kwargs": Refused("use an image's detail", ({},)),
    "kv_transfer_params": Refused("the cache is this server's own", ({},)),
    "vllm_xargs": Refused("there are no plugins", ({},)),
    "bad_words": Refused("use logit_bias", ([],)),
    "allowed_token_ids": Refused("use logit_bias or structured_outputs"),
    "truncate_prompt_tokens": Refused("shorten the prompt; /tokenize counts its tokens"),
}
REFUSED_TEMPLATE = {"chat_template": Refused("only the operator sets model.chat_template")}
NO_MODERATION = Refused("this server does not moderate")


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(Strict):
    json: Schema | str | None = None
    regex: Annotated[str, Meta(max_length=limits.MAX_REGEX_CHARACTERS)] | None = None
    choice: (
        Annotated[list[Label], Meta(min_length=1, max_length=limits.MAX_OUTPUT_CHOICES)] | None
    ) = None
    grammar: Annotated[str, Meta(max_length=limits.MAX_SCHEMA_BYTES)] | None = None
    json_object: bool | None = None
    disable_additional_properties: bool | None = None  # An object's own setting takes precedence.


class TextFormat(Strict, tag="text", tag_field="type"):
    pass


class JsonObjectFormat(Strict, tag="json_object", tag_field="type"):
    pass


class NamedSchema(Strict):
    name: Label | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None  # This turns leniency off. A schema is enforced either way.


class JsonSchemaFormat(Strict, tag="json_schema", tag_field="type"):
    json_schema: NamedSchema


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat


class Function(Strict, kw_only=True):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    cache_control: Hint | None = None

    def tool(self, param: str) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        if parameters.get("type", "object") != "object":
            raise invalid(f"{param}.parameters", 'its type must be "object"')
        bounded = bounded_schema(parameters, f"{param}.parameters")
        return Tool(self.name, self.description, bounded, bool(self.strict))


class CacheOptions(Strict):
    mode: Label | None = None
    ttl: Label | None = None
    comparison_response_id: Label | None = None
    prewarm: bool | None = None


class GenerationBody(RequestBody, kw_only=True):
    """The fields that chat, completions and Responses all accept."""

    model: Label
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOPS)] | None = None
    logit_bias: (
        Annotated[
            dict[Label, Annotated[float, Meta(ge=-100, le=100)]],
            Meta(max_length=wire.MAX_LOGIT_BIASES),
        ]
        | None
    ) = None
    user: Label | None = None

    # These fields have vLLM's names.
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    min_tokens: Natural | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[Natural], Meta(max_length=limits.MAX_STOP_IDS)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: Label | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    structured_outputs: StructuredOutputs | None = None
    request_id: Label | None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> None:
        # A client with one class for all variants of these sends the unused members as null.
        for name in ("structured_outputs", "response_format", "tools", "tool_choice"):
            drop_nulls(fields.get(name))


class ConversationBody(GenerationBody, kw_only=True):
    """The further fields that chat and Responses both accept."""

    parallel_tool_calls: bool | None = None
    top_logprobs: Alternatives | None = None
    store: bool | None = None
    metadata: Annotated[dict[Label, Label], Meta(max_length=64)] | None = None
    safety_identifier: Label | None = None
    service_tier: Label | None = None
    prompt_cache_key: Label | None = None
    prompt_cache_retention: Label | None = None
    prompt_cache_options: CacheOptions | None = None
    cache_control: Hint | None = None
    client_metadata: Hint | None = None
    chat_template_kwargs: Variables | None = None
    # -1 means no limit.
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    include_reasoning: bool | None = None

    @property
    def only_prewarms(self) -> bool:
        """Says whether the request only fills the prefix cache, and generates nothing."""
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)


def bounded_schema(schema: dict[str, Any], param: str) -> Schema:
    if len(json.encode(schema)) > limits.MAX_SCHEMA_BYTES:
        raise invalid(param, f"a schema may have at most {limits.MAX_SCHEMA_BYTES} bytes")
    return schema
