"""Turns a chat into the tokens of a prompt."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.text import history
from appliance.text.chat import Chat
from appliance.text.dialect import Dialect
from appliance.text.errors import InputError
from appliance.text.markers import Aliases
from appliance.text.template import RenderError, Template
from appliance.text.unfolding import unfolded

TAIL_CHARACTERS = 256


class ChatPrompt(Struct, frozen=True):
    tokens: list[int]
    stable_length: int  # the tokens before the generation prompt
    reasoning: Literal["none", "optional", "open"]


class Prompter:
    def __init__(self, template: Template, dialect: Dialect, aliases: Aliases) -> None:
        self.dialect = dialect
        self._template = template
        self._aliases = aliases
        self._endings = {
            text: len(aliases.encode(text, len(text))) for text in dialect.generation_prompts
        }

    def prompt(self, chat: Chat, limit: int) -> ChatPrompt:
        """Raises InputError, or TooLongError far past `limit` tokens."""
        text = self._render(self._adapted(chat))
        tokens = self._aliases.encode(text, limit)
        ending = next((count for end, count in self._endings.items() if text.endswith(end)), 0)
        return ChatPrompt(tokens, max(len(tokens) - ending, 0), self._reasoning(chat, text))

    def _adapted(self, chat: Chat) -> Chat:
        """Makes the changes without which the template would fail or drop something."""
        dialect, disguise = self.dialect, self._aliases.disguise
        messages = history.with_one_system_prompt(chat.messages, keep_later=dialect.later_system)
        if dialect.native_tools:
            messages = history.with_results_named(messages)
            if not dialect.parallel_calls:
                messages = history.with_single_calls(messages)
            if dialect.tools.short_ids:
                messages = history.with_short_ids(messages)
            if not dialect.whole_schemas:
                chat = replace(chat, tools=unfolded(chat.tools))
        else:
            messages = history.with_tools_as_text(messages, chat.tools, disguise)
            chat = replace(chat, tools=())
        if dialect.user_first:
            messages = history.with_user_first(messages)
        if not dialect.first_system:
            messages = history.with_system_in_user_turn(messages, last=False)
        elif not dialect.lasting_system and messages[-1].role != "user":
            messages = history.with_system_in_user_turn(messages, last=True)
        return replace(chat, messages=tuple(messages))

    def _render(self, chat: Chat) -> str:
        try:
            return self._template.render(chat)
        except RenderError:
            orderly = tuple(history.with_alternating_turns(chat.messages))
        try:
            return self._template.render(replace(chat, messages=orderly))
        except RenderError as error:
            what = "these messages and tools" if chat.tools else "these messages"
            message = f"the model's chat template cannot render {what}: {error}"
            raise InputError(message, "messages") from None

    def _reasoning(self, chat: Chat, text: str) -> Literal["none", "optional", "open"]:
        markers = self.dialect.reasoning
        if markers is None or chat.continue_final_message:
            return "none"
        tail = self._aliases.reveal(text[-TAIL_CHARACTERS:]).rstrip()
        if tail.endswith(markers.opener):
            return "open"
        return "none" if tail.endswith(markers.closer) else "optional"
