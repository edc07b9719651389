"""Finds out what a chat template does, by rendering sample conversations with it."""

from collections.abc import Container
from contextlib import suppress
from itertools import product

from msgspec import Struct, json
from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.front.text.chat import (
    EFFORTS,
    Chat,
    ChatMessage,
    Expectation,
    TemplateValue,
    Tool,
    ToolCall,
)
from appliance.front.text.formats.base import ReasoningFormat, ToolFormat
from appliance.front.text.formats.json_calls import Hermes
from appliance.front.text.formats.known import (
    HERMES,
    MESSAGE_FORMATS,
    REASONING_FORMATS,
    THINK,
    TOOL_FORMATS,
)
from appliance.front.text.formats.messages import START, MessageFormat
from appliance.front.text.formats.tagged import TaggedFormat
from appliance.front.text.parsing.parser import ReplyParser
from appliance.front.text.prompt.template import RenderError, Template
from appliance.front.text.tokenizer.markers import Aliases

SYSTEM = ChatMessage("system", "Sample rules.")
USER = ChatMessage("user", "Sample question.")
ANSWER = ChatMessage("assistant", "Sample answer.")
PURPOSE, ARGUMENT, THOUGHT = "Sample purpose.", "specimen", "Sample thought."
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
KEYWORD_NAMED = replace(
    TOOL, parameters={"properties": {"type": {"type": "string", "description": ARGUMENT}}}
)
CALL = ToolCall("sample123", TOOL.name, {"word": ARGUMENT})
CALLING = ChatMessage("assistant", calls=(CALL,))
RESULT = ChatMessage("tool", "Sample result.", call_id=CALL.id, name=TOOL.name)
# These variables tell various templates to keep the reasoning of earlier turns.
KEEP_THOUGHTS: dict[str, TemplateValue] = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}
# Phi-4-mini-reasoning uses <think> tags that its template lacks, so these words identify it.
SILENT_THINKER = "an AI math expert developed by Microsoft"
GEMMA_THINKING_CUE = "<|think|>"


class Dialect(Struct, frozen=True):
    tools: ToolFormat
    builtin_reason: str | None  # This says why the built-in tool prompt is used, if it is.
    shows_tools: bool  # If not, the tools are added to the system prompt.
    needs_descriptions: bool  # The template fails on a tool without a description.
    renders_calls: bool  # If not, past calls are written into the assistant's text.
    renders_results: bool  # If not, tool results are written into a user's message.
    renders_preambles: bool  # A preamble is the text of a message that has calls.
    renders_thoughts: bool
    parallel_calls: bool  # One message may have several calls.
    whole_schemas: bool  # The template renders a schema's references and alternatives.
    reasoning: ReasoningFormat | None
    thinking_switch: bool  # `enable_thinking` changes the prompt.
    thinking_cue: str  # If this is not empty, the model reasons only if its prompt has it.
    keeps_thoughts: bool  # `KEEP_THOUGHTS` makes it show the reasoning of earlier turns.
    opens_thought: bool  # A prompt may end inside the reasoning.
    # This maps each effort that it refuses to the nearest one that it takes.
    efforts: dict[str, str]
    first_system: bool  # The template renders a leading system message.
    lasting_system: bool  # It does so even if the last message is not the user's.
    later_system: bool
    user_first: bool  # The template drops something unless the user speaks first.
    empty_answers: bool  # An assistant's message may be empty.
    generation_prompts: tuple[str, ...]  # The longest comes first.

    @property
    def native_tools(self) -> bool:
        return self.builtin_reason is None


def find_dialect(template: Template, source: str, aliases: Aliases, tool_format: str) -> Dialect:
    try:
        template.render(Chat((USER,)))
    except RenderError as error:
        raise ConfigError(f"the chat template fails on a single user message: {error}") from None

    def render(*messages: ChatMessage, tools: bool = False) -> str:
        return _try(template, Chat(messages, (TOOL,) if tools else ()))

    def drops(part: str, text: str) -> bool:
        return bool(text) and part not in text

    template.learn_synonyms()
    _refuse_cut_aliases(template)
    samples = [render(SYSTEM, USER), render(USER, ANSWER, USER)]
    samples += [render(USER, CALLING, RESULT, tools=True)]
    template.trust(aliases.bare_markers("\n".join(samples)))

    template.hides_keyword_names = drops(ARGUMENT, _try(template, Chat((USER,), (KEYWORD_NAMED,))))

    framing = _message_format(aliases.reveal(samples[1]), tool_format)
    try:
        tools = framing or _native_format(template, source, aliases, tool_format)
        builtin_reason = None
    except _NoFormatError as error:
        tools, builtin_reason = HERMES, str(error)
    renders_calls = builtin_reason is None and ARGUMENT in samples[-1]
    asker = CALLING if renders_calls else ANSWER
    answered = render(USER, asker, RESULT, tools=True)
    # Hermes wraps each result in tags, without which a model takes it for the user's words.
    as_users = render(USER, asker, ChatMessage("user", RESULT.content), tools=True)
    lacks_tags = isinstance(tools, Hermes) and answered == as_users
    both = replace(CALLING, calls=(CALL, replace(CALL, id="sample456", name="other_tool")))
    unasked = render(CALLING, RESULT, tools=True)
    preambled = replace(CALLING, content=ANSWER.content)
    thoughtful = replace(asker, reasoning=THOUGHT)
    reasoning = framing.reasoning if framing else _reasoning_format(source)
    thinking, not_thinking = (
        aliases.reveal(_try(template, Chat((USER,), variables={"enable_thinking": switch})))
        for switch in (True, False)
    )
    cues = (reasoning.opener, GEMMA_THINKING_CUE) if reasoning else ()
    earlier = Chat((USER, replace(ANSWER, reasoning=THOUGHT), USER), variables=KEEP_THOUGHTS)
    return Dialect(
        tools=tools,
        builtin_reason=builtin_reason,
        shows_tools=builtin_reason is None and PURPOSE in render(USER, tools=True),
        needs_descriptions=not _try(template, Chat((USER,), (replace(TOOL, description=None),))),
        renders_calls=renders_calls,
        renders_preambles=ANSWER.content in render(USER, preambled, RESULT, tools=True),
        renders_thoughts=THOUGHT in render(USER, thoughtful, RESULT, tools=True),
        renders_results=builtin_reason is None and RESULT.content in answered and not lacks_tags,
        parallel_calls=not renders_calls or "other_tool" in render(USER, both, tools=True),
        whole_schemas=not drops(ARGUMENT, _try(template, Chat((USER,), (REFERRING,)))),
        reasoning=reasoning,
        thinking_switch=thinking != not_thinking,
        thinking_cue=next((cue for cue in cues if cue in thinking and cue not in not_thinking), ""),
        keeps_thoughts=THOUGHT in _try(template, earlier),
        opens_thought=reasoning is not None and thinking.rstrip().endswith(reasoning.opener),
        efforts=_nearest_efforts(template, framing.efforts if framing else EFFORTS),
        first_system=SYSTEM.content in render(SYSTEM, USER),
        lasting_system=SYSTEM.content in render(SYSTEM, USER, ANSWER),
        later_system=SYSTEM.content in render(USER, ANSWER, SYSTEM, USER),
        user_first=drops(SYSTEM.content, render(SYSTEM))
        or (renders_calls and any(drops(part, unasked) for part in (ARGUMENT, PURPOSE))),
        empty_answers=bool(render(USER, ChatMessage("assistant"), USER)),
        generation_prompts=_generation_prompts(template),
    )


def _message_format(conversation: str, wanted: str) -> MessageFormat | None:
    """Returns the message format of a rendered answer, if it has one, such as gpt-oss's."""
    for form in MESSAGE_FORMATS:
        is_used = START + form.answer_headers[0] + ANSWER.content in conversation
        if wanted == form.name or (is_used and wanted == "auto"):
            return form
        if is_used:
            raise ConfigError(
                f"model.tool_format is {wanted!r}, but the chat template frames whole replies as "
                f'{form.name!r}; use "auto"'
            )
    return None


def _reasoning_format(source: str) -> ReasoningFormat | None:
    for form in REASONING_FORMATS:
        if all(marker in source for marker in (form.closer, *(form.answer_tags or ()))):
            return form
    return THINK if SILENT_THINKER in source else None


def _refuse_cut_aliases(template: Template) -> None:
    turns = [(USER,), (SYSTEM, USER, ANSWER, USER), (USER, CALLING, RESULT, ANSWER)]
    for messages, tools, thinks in product(turns, [(), (TOOL,)], [True, False]):
        with suppress(RenderError):
            if template.cuts_aliases(Chat(messages, tools, {"enable_thinking": thinks})):
                raise ConfigError(
                    "the chat template takes one of the model's markers apart, so markers cannot "
                    "be kept from users' text; set model.chat_template to another"
                )


def _nearest_efforts(template: Template, known: Container[str]) -> dict[str, str]:
    def takes(effort: str) -> bool:
        chat = Chat((USER,), (), {"reasoning_effort": effort, "enable_thinking": effort != "none"})
        return bool(_try(template, chat))

    taken = [rank for rank, effort in enumerate(EFFORTS) if effort in known and takes(effort)]
    thinking = [rank for rank in taken if rank] or taken
    return {
        effort: EFFORTS[min(thinking, key=lambda other: (abs(other - rank), -other))]
        for rank, effort in enumerate(EFFORTS)
        if taken and rank not in taken
    }


def _try(template: Template, chat: Chat) -> str:
    try:
        return template.render(chat)
    except RenderError:
        return ""


class _NoFormatError(Exception):
    """The template's own tool prompt cannot be used. The message says why."""


def _native_format(template: Template, source: str, aliases: Aliases, wanted: str) -> ToolFormat:
    """Finds the format that parses the template's calls, or that its tool prompt asks for."""
    if wanted == "builtin":
        raise _NoFormatError("model.tool_format asks for it")
    asking = Chat((USER,), (TOOL,), add_generation_prompt=False)
    prompt = aliases.reveal(_try(template, asking))
    candidates = [form for form in TOOL_FORMATS if wanted in ("auto", form.name)]
    if PURPOSE not in prompt:
        for form in candidates:
            is_cued = all(cue in source for cue in form.source_cues)
            if form.source_cues and (is_cued or wanted == form.name):
                return form
        if wanted in ("auto", "hermes"):
            raise _NoFormatError("the chat template shows no tools")
        raise ConfigError(
            f"model.tool_format is {wanted!r}, but the chat template renders no tools; "
            'use "auto", or set model.chat_template'
        )
    text = aliases.reveal(_try(template, replace(asking, messages=(USER, CALLING, RESULT))))
    turn = text.partition(USER.content)[2].partition(RESULT.content)[0]
    asked_for = [form for form in candidates if all(cue in prompt + turn for cue in form.cues)]
    for form in asked_for + candidates:
        if _reads_back(form, turn[max(turn.find("{"), 0) :] if form.bare else turn):
            return form
    if wanted != "auto" or (asked_for and ARGUMENT not in turn):
        return (asked_for or candidates)[0]
    if ARGUMENT in turn:
        raise _NoFormatError("the chat template writes calls in a format that is not implemented")
    raise _NoFormatError(
        "the chat template does not show how to call a tool; set model.tool_format"
    )


def _reads_back(form: ToolFormat, text: str) -> bool:
    if isinstance(form, TaggedFormat) and form.tags.before_key not in text:
        return False  # This format's parser also tolerates JSON, so parsing would prove nothing.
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
