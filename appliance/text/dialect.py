"""Finds out what a chat template does, by rendering sample conversations with it."""

from msgspec import Struct, json
from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.text.chat import Chat, Expectation, Message, Tool, ToolCall
from appliance.text.formats.base import ReasoningFormat, ToolFormat
from appliance.text.formats.gemma4 import Gemma4
from appliance.text.formats.json_calls import Hermes, Llama3, Mistral, MistralArgs
from appliance.text.formats.qwen_xml import QwenXml
from appliance.text.markers import Aliases
from appliance.text.parser import ReplyParser
from appliance.text.template import RenderError, Template

TOOL_FORMATS = (Hermes(), QwenXml(), Gemma4(), Mistral(), MistralArgs(), Llama3())
REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
)

SYSTEM = Message("system", "Sample rules.")
USER = Message("user", "Sample question.")
ANSWER = Message("assistant", "Sample answer.")
PURPOSE, ARGUMENT = "Sample purpose.", "specimen"
TOOL = Tool(
    "sample_tool",
    PURPOSE,
    {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
)
REFERRING = replace(
    TOOL,
    parameters={
        "type": "object",
        "properties": {"word": {"$ref": "#/$defs/word"}},
        "$defs": {"word": {"type": "string", "description": ARGUMENT}},
    },
)
CALL = ToolCall("sample123", TOOL.name, {"word": ARGUMENT})
CALLING = Message("assistant", calls=(CALL,))
RESULT = Message("tool", "Sample result.", call_id=CALL.id, name=TOOL.name)


class Dialect(Struct, frozen=True):
    tools: ToolFormat
    native_tools: bool  # else the built-in tool prompt is used
    parallel_calls: bool  # whether one message may have several
    whole_schemas: bool  # whether a tool's references and alternatives are rendered
    reasoning: ReasoningFormat | None
    first_system: bool  # whether a leading system message is rendered
    lasting_system: bool  # and that also when the last message is not the user's
    later_system: bool
    user_first: bool  # whether something is dropped unless the user speaks first
    generation_prompts: tuple[str, ...]  # the longest first


def find_dialect(template: Template, source: str, aliases: Aliases, tool_format: str) -> Dialect:
    try:
        template.render(Chat((USER,)))
    except RenderError as error:
        raise ConfigError(f"the chat template fails on a single user message: {error}") from None

    def render(*messages: Message, tools: bool = False) -> str:
        return _try(template, Chat(messages, (TOOL,) if tools else ()))

    def drops(part: str, text: str) -> bool:
        return bool(text) and part not in text

    samples = [render(SYSTEM, USER), render(USER, ANSWER, USER)]
    samples += [render(USER, CALLING, RESULT, tools=True)]
    template.trust(aliases.bare_markers("\n".join(samples)))

    tools = _native_format(template, aliases, tool_format)
    both = replace(CALLING, calls=(CALL, replace(CALL, id="sample456", name="other_tool")))
    unasked = render(CALLING, RESULT, tools=True)
    return Dialect(
        tools=tools or Hermes(),
        native_tools=tools is not None,
        parallel_calls="other_tool" in render(USER, both, tools=True),
        whole_schemas=not drops(ARGUMENT, _try(template, Chat((USER,), (REFERRING,)))),
        reasoning=next((form for form in REASONING_FORMATS if form.closer in source), None),
        first_system=SYSTEM.content in render(SYSTEM, USER),
        lasting_system=SYSTEM.content in render(SYSTEM, USER, ANSWER),
        later_system=SYSTEM.content in render(USER, ANSWER, SYSTEM, USER),
        user_first=drops(SYSTEM.content, render(SYSTEM))
        or (tools is not None and any(drops(part, unasked) for part in (ARGUMENT, PURPOSE))),
        generation_prompts=_generation_prompts(template),
    )


def _try(template: Template, chat: Chat) -> str:
    try:
        return template.render(chat)
    except RenderError:
        return ""


def _native_format(template: Template, aliases: Aliases, wanted: str) -> ToolFormat | None:
    """The format whose parser reads back the call that the template writes."""
    if wanted == "builtin":
        return None
    asking = Chat((USER,), (TOOL,), add_generation_prompt=False)
    shows_tools = PURPOSE in _try(template, asking)
    text = aliases.reveal(_try(template, replace(asking, messages=(USER, CALLING, RESULT))))
    turn = text.partition(USER.content)[2].partition(RESULT.content)[0]
    candidates = [form for form in TOOL_FORMATS if wanted in ("auto", form.name)]
    if shows_tools:
        for form in candidates:
            if _reads_back(form, turn[max(turn.find("{"), 0) :] if form.bare else turn):
                return form
    if wanted == "auto" or (wanted == "hermes" and not shows_tools):
        return None
    if not shows_tools:
        raise ConfigError(
            f"model.tool_format is {wanted!r}, but the chat template renders no tools; "
            'use "auto", or set model.chat_template'
        )
    return candidates[0]


def _reads_back(form: ToolFormat, text: str) -> bool:
    parser = ReplyParser(Expectation(tools=(TOOL,)), form, None)
    pieces = parser.push(text) + parser.finish()
    call = [piece.text for piece in pieces if piece.kind in ("call", "arguments")]
    arguments = json.encode(CALL.arguments).decode()
    return call[:1] == [CALL.name] and "".join("".join(call[1:]).split()) == arguments


def _generation_prompts(template: Template) -> tuple[str, ...]:
    found = set()
    for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        chat = Chat((USER,), variables=dict(variables))
        without = _try(template, replace(chat, add_generation_prompt=False))
        if without and (whole := _try(template, chat)).startswith(without):
            found.add(whole.removeprefix(without))
    return tuple(sorted(found, key=len, reverse=True))
