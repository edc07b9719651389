"""Turns a chat into the tokens of a prompt."""

import time
from itertools import takewhile
from operator import eq
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.text import history
from appliance.text.chat import Chat, ChatMessage, Place
from appliance.text.dialect import Dialect
from appliance.text.errors import InputError, TooLongError
from appliance.text.formats.messages import BODY, START, MessageFormat
from appliance.text.json_schema.unfolding import unfolded
from appliance.text.markers import Aliases
from appliance.text.template import RenderError, Template
from appliance.text.token_cache import Scope
from appliance.text.tokenizer import Check, no_check

TAIL_CHARACTERS = 512
# Processor time for a chat's prompt. Some templates take time by the square of the messages.
MAX_RENDER_SECONDS = 3


class ChatPrompt(Struct, frozen=True):
    tokens: list[int]
    stable_length: int  # the tokens before the generation prompt
    reasoning: Literal["none", "optional", "open"]
    place: Place = "plain"

    @property
    def may_think_again(self) -> bool:
        """Whether a header is to come before the answer: any can begin another thought."""
        return self.place == "header" or (self.place == "body" and self.reasoning == "open")


class PromptBuilder:
    def __init__(self, template: Template, dialect: Dialect, aliases: Aliases) -> None:
        self.dialect = dialect
        self._template = template
        self._aliases = aliases
        self._endings = {
            text: len(aliases.encode(text, len(text))) for text in dialect.generation_prompts
        }

    def prompt(
        self, chat: Chat, limit: int, check: Check = no_check, scope: Scope | None = None
    ) -> ChatPrompt:
        """Raises InputError, TooLongError far past `limit` tokens, and what `check` raises.

        With a scope, only what is new in it is tokenized.
        """
        text = self._render(self._adapted(chat), check)
        ending = next((count for end, count in self._endings.items() if text.endswith(end)), 0)
        reasoning = self._reasoning(chat, text)
        if reasoning != "none" and (closing := self._past_the_thought(chat, text)):
            closing = self._aliases.disguise(closing)
            text, reasoning = text + closing, "none"
            ending += len(self._aliases.encode(closing, len(closing)))
        if scope is None:
            tokens = self._aliases.encode(text, limit, check)
        else:
            tokens = self._aliases.encode_in_pieces(text, limit, scope, check)
        return ChatPrompt(tokens, max(len(tokens) - ending, 0), reasoning, self._place(chat, text))

    def shared_length(self, chat: Chat, tokens: list[int], check: Check, scope: Scope) -> int:
        """How many of a chat's tokens its system prompt and tools settle, whatever a user says."""
        system = tuple(takewhile(lambda message: message.role == "system", chat.messages))
        if not (system or chat.tools):
            return 0
        opening = Chat((*system, ChatMessage("user", "?")), chat.tools, chat.variables)
        try:
            other = self.prompt(opening, len(tokens), check, scope).tokens
        except (InputError, TooLongError):  # the chat itself has rendered, and this is only a hint
            return 0
        return sum(takewhile(bool, map(eq, tokens, other)))

    def thinks_unasked(self, chat: Chat) -> bool:
        """Whether the request wants no reasoning, and the template has no switch for that."""
        unwanted = self._template.value_of("enable_thinking", chat) is False
        return unwanted and not self.dialect.thinking_switch

    def _past_the_thought(self, chat: Chat, text: str) -> str:
        """What to add to a prompt so that the model does no thinking, if none is wanted."""
        form, markers = self.dialect.tools, self.dialect.reasoning
        if markers is None or not self.thinks_unasked(chat):
            return ""
        tail = self._tail(text)
        is_open = tail.endswith(markers.opener)
        if not isinstance(form, MessageFormat):
            return f"\n{markers.closer}\n\n" if is_open else ""
        if is_open:
            return form.boundary
        if not tail.endswith(START):
            return ""
        return markers.opener + form.boundary if chat.tools else form.answer_headers[0]

    def _adapted(self, chat: Chat) -> Chat:
        """Makes the changes without which the template would fail or drop something."""
        dialect, disguise = self.dialect, self._aliases.disguise
        if effort := dialect.efforts.get(str(chat.variables.get("reasoning_effort"))):
            chat = replace(chat, variables=chat.variables | {"reasoning_effort": effort})
        messages = history.with_one_system_prompt(chat.messages, keep_later=dialect.later_system)
        messages = self._with_thoughts(messages)
        if dialect.renders_results:
            messages = history.with_results_named(messages)
        else:
            messages = history.with_results_as_text(messages, disguise)
        if not dialect.renders_calls:
            messages = history.with_calls_as_text(messages, dialect.tools, disguise)
        if not dialect.parallel_calls:
            messages = history.with_single_calls(messages)
        if dialect.tools.short_ids:
            messages = history.with_short_ids(messages)
        if not dialect.shows_tools:
            messages = history.with_tool_prompt(messages, chat.tools, dialect.tools, disguise)
            chat = replace(chat, tools=())
        elif not dialect.whole_schemas:
            chat = replace(chat, tools=unfolded(chat.tools))
        if dialect.needs_descriptions:
            described = (replace(tool, description=tool.description or "") for tool in chat.tools)
            chat = replace(chat, tools=tuple(described))
        if dialect.user_first:
            messages = history.with_user_first(messages)
        if not dialect.first_system:
            messages = history.with_system_in_user_turn(messages, last=False)
        elif not dialect.lasting_system and messages[-1].role != "user":
            messages = history.with_system_in_user_turn(messages, last=True)
        return replace(chat, messages=tuple(messages))

    def _with_thoughts(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        dialect, markers, disguise = self.dialect, self.dialect.reasoning, self._aliases.disguise
        if isinstance(dialect.tools, MessageFormat):
            always = not dialect.renders_preambles
            return history.with_preambles_after_thoughts(
                messages, dialect.tools, disguise, always=always
            )
        if markers is None:
            return messages
        opened = dialect.opens_thought
        messages = history.with_thoughts_marked(messages, markers, disguise, opened=opened)
        if markers.in_content and not dialect.renders_thoughts:
            return history.with_thoughts_as_text(messages, markers, disguise)
        return messages

    def _render(self, chat: Chat, check: Check) -> str:
        deadline = time.thread_time() + MAX_RENDER_SECONDS

        def check_time() -> None:
            check()
            if time.thread_time() > deadline:
                raise InputError(
                    f"the model's chat template takes more than {MAX_RENDER_SECONDS} seconds for "
                    f"these {len(chat.messages)} messages; send fewer",
                    "messages",
                )

        try:
            return self._template.render(chat, check_time)
        except RenderError:
            orderly = history.with_alternating_turns(chat.messages)
        if not self.dialect.empty_answers:
            orderly = history.with_no_empty_answer(orderly)
        try:
            return self._template.render(replace(chat, messages=tuple(orderly)), check_time)
        except RenderError as error:
            what = "these messages and tools" if chat.tools else "these messages"
            message = f"the model's chat template cannot render {what}: {error}"
            raise InputError(message, "messages") from None

    def _reasoning(self, chat: Chat, text: str) -> Literal["none", "optional", "open"]:
        markers = self.dialect.reasoning
        if markers is None or chat.continue_final_message:
            return "none"
        tail = self._tail(text)
        if tail.endswith(markers.opener):
            return "open"
        if isinstance(self.dialect.tools, MessageFormat):
            return "none" if tail.endswith(BODY) else "optional"
        return "none" if tail.endswith(markers.closer) else "optional"

    def _place(self, chat: Chat, text: str) -> Place:
        if not isinstance(self.dialect.tools, MessageFormat):
            return "plain"
        is_inside = chat.continue_final_message or self._tail(text).endswith(BODY)
        return "body" if is_inside else "header"

    def _tail(self, text: str) -> str:
        return self._aliases.reveal(text[-TAIL_CHARACTERS:]).rstrip()
