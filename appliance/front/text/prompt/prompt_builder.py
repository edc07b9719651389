"""Turns a chat into the tokens of a prompt."""

import time
from itertools import takewhile
from operator import eq
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from appliance.front.tenant_cache import CacheScope
from appliance.front.text.chat import IMAGE_MARK, Chat, ChatMessage, Place
from appliance.front.text.errors import InputError, TooLongError
from appliance.front.text.formats.messages import BODY, START, Harmony, MessageFormat
from appliance.front.text.grammar.json_schema.unfolding import unfolded
from appliance.front.text.prompt import history
from appliance.front.text.prompt.dialect import KEEP_THOUGHTS, Dialect
from appliance.front.text.prompt.harmony import HarmonyWriter
from appliance.front.text.prompt.images import ImageWriter, TilePlace
from appliance.front.text.prompt.template import RenderError, Template
from appliance.front.text.tokenizer.markers import Aliases
from appliance.front.text.tokenizer.tokenizer import Check, no_check

TAIL_CHARACTERS = 512
# Rendering may take this much processor time. Some templates take quadratic time.
MAX_RENDER_SECONDS = 3
MAX_HINT_SECONDS = 1  # This is the same limit for the extra rendering in `shared_length`.


class ChatPrompt(Struct, frozen=True):
    tokens: list[int]
    stable_length: int  # This counts the tokens before the generation prompt.
    reasoning: Literal["none", "optional", "open"]
    place: Place = "plain"
    tiles: tuple[TilePlace, ...] = ()
    shared_length: int | None = None  # See `PromptBuilder.shared_length`.

    @property
    def may_think_again(self) -> bool:
        """Says whether a header is still to come, since any header can begin more reasoning."""
        return self.place == "header" or (self.place == "body" and self.reasoning == "open")


class PromptBuilder:
    def __init__(
        self, template: Template, dialect: Dialect, aliases: Aliases, images: ImageWriter | None
    ) -> None:
        self._images = images
        self.dialect = dialect
        self._template = template
        self._aliases = aliases
        is_harmony = isinstance(dialect.tools, Harmony)
        self._harmony = HarmonyWriter(aliases.to_aliases) if is_harmony else None
        self._endings = {
            text: len(aliases.encode(text, len(text))) for text in dialect.generation_prompts
        }

    def prompt(
        self,
        chat: Chat,
        limit: int,
        check: Check = no_check,
        scope: CacheScope | None = None,
        seconds: float = MAX_RENDER_SECONDS,
    ) -> ChatPrompt:
        """Raises InputError, what `check` raises, or TooLongError if it is far above `limit`.

        With a `scope`, the text that this scope has sent before is not tokenized again.
        """
        render_check = _with_deadline(check, chat, seconds)
        chat, thought = self._without_unfinished_thought(chat)
        text, image_order = self._text_of(self._adapted(chat), limit, render_check)
        ending = next((count for end, count in self._endings.items() if text.endswith(end)), 0)
        reasoning, added = self._reasoning(chat, text), ""
        if thought is not None:
            reasoning, added = "open", self._thought_continuation(text, thought)
        elif reasoning != "none" and (closing := self._thought_suppression(chat, text)):
            reasoning, added = "none", self._aliases.to_aliases(closing)
        if added:
            text += added
            ending += len(self._aliases.encode(added, max(limit, TAIL_CHARACTERS), check))
        place = self._place(chat, text, is_thinking=thought is not None)
        if scope is None:
            tokens = self._aliases.encode(text, limit, check)
        else:
            tokens = self._aliases.encode_in_pieces(text, limit, scope, check)
        tiles: tuple[TilePlace, ...] = ()
        if self._images and image_order:
            tokens, tiles = self._images.expand_tokens(tokens, image_order, chat.images)
        return ChatPrompt(tokens, max(len(tokens) - ending, 0), reasoning, place, tiles)

    def _text_of(self, chat: Chat, limit: int, check: Check) -> tuple[str, list[int]]:
        """Returns the prompt's text, and the indexes of its images in their order there."""
        if not (self._images and chat.images):
            return self._render(chat, check), []
        order = [int(index) for m in chat.messages for index in IMAGE_MARK.findall(m.content)]
        layouts = [chat.images[index] for index in order]
        if (tokens := sum(layout.tokens for layout in layouts)) > limit:
            raise TooLongError(tokens)
        chat = replace(chat, messages=self._images.with_result_images(chat.messages))
        return self._images.expand_text(self._render(chat, check), layouts), order

    def shared_length(self, chat: Chat, tokens: list[int], check: Check, scope: CacheScope) -> int:
        """Counts the leading tokens that depend only on the chat's system prompt and tools."""
        system = tuple(takewhile(lambda message: message.role == "system", chat.messages))
        if not (system or chat.tools):
            return 0
        opening = Chat((*system, ChatMessage("user", "?")), chat.tools, chat.variables)
        try:
            other = self.prompt(opening, len(tokens), check, scope, MAX_HINT_SECONDS).tokens
        except (InputError, TooLongError):  # The result is only a hint, so the request goes on.
            return 0
        return sum(takewhile(bool, map(eq, tokens, other)))

    @property
    def can_keep_thoughts(self) -> bool:
        """Says whether a prompt can show the reasoning of earlier turns, if there is any."""
        markers = self.dialect.reasoning
        return bool(
            not markers or markers.in_content or self._harmony or self.dialect.keeps_thoughts
        )

    def must_suppress_thinking(self, chat: Chat) -> bool:
        """Says whether the request wants no reasoning, but the template has no switch for it."""
        unwanted = self._template.value_of("enable_thinking", chat) is False
        return unwanted and not self.dialect.thinking_switch

    def _without_unfinished_thought(self, chat: Chat) -> tuple[Chat, str | None]:
        """Removes a prefill that ends inside its reasoning, since templates would close that."""
        markers = self.dialect.reasoning
        if not (markers and chat.continue_final_message):
            return chat, None
        if (thought := history.unfinished_thought(chat.messages[-1], markers)) is None:
            return chat, None
        asked = replace(
            chat,
            messages=chat.messages[:-1] or (ChatMessage("user"),),
            variables=chat.variables | {"enable_thinking": True},
            add_generation_prompt=True,
            continue_final_message=False,
        )
        return asked, thought

    def _thought_continuation(self, text: str, thought: str) -> str:
        """Returns what to add to a generation prompt so that the model continues `thought`."""
        opener = self.dialect.reasoning.opener if self.dialect.reasoning else ""
        if not self._tail(text).endswith(opener):
            return self._aliases.to_aliases(opener) + thought
        return thought.removeprefix("\n") if text.endswith("\n") else thought

    def _thought_suppression(self, chat: Chat, text: str) -> str:
        """Returns what to add to a prompt so that the model skips unwanted reasoning."""
        form, markers = self.dialect.tools, self.dialect.reasoning
        if markers is None or not self.must_suppress_thinking(chat):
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
        """Rewrites the chat wherever the template would otherwise fail or drop something."""
        dialect, to_aliases = self.dialect, self._aliases.to_aliases
        if effort := dialect.efforts.get(str(chat.variables.get("reasoning_effort"))):
            chat = replace(chat, variables=chat.variables | {"reasoning_effort": effort})
        keep_later = dialect.later_system or self._harmony is not None
        messages = history.with_one_system_prompt(chat.messages, keep_later=keep_later)
        if chat.thoughts == "current_turn":
            messages = history.without_past_thoughts(messages)
        elif chat.thoughts == "all_turns":
            chat = replace(chat, variables=KEEP_THOUGHTS | chat.variables)
        messages = self._with_thoughts(messages)
        if dialect.renders_results:
            messages = history.with_results_named(messages)
        else:
            messages = history.with_results_as_text(messages, to_aliases)
        if not dialect.renders_calls:
            messages = history.with_calls_as_text(messages, dialect.tools, to_aliases)
        if not dialect.parallel_calls:
            messages = history.with_single_calls(messages)
        if dialect.tools.short_ids:
            messages = history.with_short_ids(messages)
        if not dialect.shows_tools:
            messages = history.with_tool_prompt(messages, chat.tools, dialect.tools, to_aliases)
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
        dialect, markers, to_aliases = (
            self.dialect,
            self.dialect.reasoning,
            self._aliases.to_aliases,
        )
        if self._harmony:
            return messages
        if isinstance(dialect.tools, MessageFormat):
            always = not dialect.renders_preambles
            return history.with_preambles_after_thoughts(
                messages, dialect.tools, to_aliases, always=always
            )
        if markers is None:
            return messages
        opened = dialect.opens_thought
        messages = history.with_thoughts_marked(messages, markers, to_aliases, opened=opened)
        if markers.in_content and not dialect.renders_thoughts:
            return history.with_thoughts_as_text(messages, markers, to_aliases)
        return messages

    def _render(self, chat: Chat, check: Check) -> str:
        if self._harmony is None:
            return self._render_template(chat, check)
        system = chat.messages[: chat.messages[0].role == "system"]
        first = Chat((*system, ChatMessage("user")), chat.tools, chat.variables)
        opening = self._harmony.opening(self._render_template(first, check), first)
        return opening + self._harmony.history(chat.messages[len(system) :], chat)

    def _render_template(self, chat: Chat, check: Check) -> str:
        try:
            return self._template.render(chat, check)
        except RenderError:
            orderly = history.with_alternating_turns(chat.messages)
        if not self.dialect.empty_answers:
            orderly = history.with_no_empty_answer(orderly)
        try:
            return self._template.render(replace(chat, messages=tuple(orderly)), check)
        except RenderError as error:
            what = "these messages and tools" if chat.tools else "these messages"
            message = f"the model's chat template cannot render {what}: {error}"
            raise InputError(message) from None

    def _reasoning(self, chat: Chat, text: str) -> Literal["none", "optional", "open"]:
        markers = self.dialect.reasoning
        if markers is None or chat.continue_final_message:
            return "none"
        tail = self._tail(text)
        if tail.endswith(markers.opener):
            return "open"
        if isinstance(self.dialect.tools, MessageFormat):
            return "none" if tail.endswith(BODY) else "optional"
        # If the prompt does not enable reasoning, a grammar must not leave room for it either.
        cue = self.dialect.thinking_cue
        is_told = cue in text or self._aliases.to_aliases(cue) in text
        return "optional" if is_told and not tail.endswith(markers.closer) else "none"

    def _place(self, chat: Chat, text: str, *, is_thinking: bool) -> Place:
        if not isinstance(self.dialect.tools, MessageFormat):
            return "plain"
        is_inside = is_thinking or chat.continue_final_message or self._tail(text).endswith(BODY)
        return "body" if is_inside else "header"

    def _tail(self, text: str) -> str:
        return self._aliases.reveal(text[-TAIL_CHARACTERS:]).rstrip()


def _with_deadline(check: Check, chat: Chat, seconds: float) -> Check:
    deadline = time.thread_time() + seconds

    def check_time() -> None:
        check()
        if time.thread_time() > deadline:
            raise InputError(
                f"the model's chat template takes more than {seconds} seconds for "
                f"these {len(chat.messages)} messages; send fewer"
            )

    return check_time
