"""Renders a chat with the operator's Jinja template, in transformers' sandbox."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from appliance.text.chat import Chat, Message, TemplateValue, Tool
from appliance.text.markers import Aliases, any_of

MAX_CAUSE_CHARACTERS = 200


class RenderError(Exception):
    """The template has refused a chat or failed on it."""


class Template:
    """Its output has aliases where the template wrote markers: see `appliance.text.markers`."""

    def __init__(
        self,
        source: str,
        tool_source: str,
        named_tokens: Mapping[str, str],
        defaults: Mapping[str, TemplateValue],
        aliases: Aliases,
    ) -> None:
        self._aliases = aliases
        self._sources = (aliases.disguise(source), aliases.disguise(tool_source))
        named = {name: aliases.disguise(text) for name, text in named_tokens.items()}
        self._variables = {**named, **defaults}
        self._composed: re.Pattern[str] | None = None

    def trust(self, composed: Iterable[str]) -> None:
        """Names the markers that the template puts together itself, as in `'<|' + role + '|>'`."""
        self._composed = any_of(composed) if composed else None

    def render(self, chat: Chat) -> str:
        inputs = {
            "conversations": [[_message(message) for message in chat.messages]],
            "tools": [tool_description(tool) for tool in chat.tools] or None,
            **chat.variables,
        }
        try:
            rendered = render_jinja_template(
                chat_template=self._sources[bool(chat.tools)],
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **{**self._variables, **(self._broken(inputs) if self._composed else inputs)},
            )
        except Exception as error:  # a template is a program, and may fail in any way
            cause = self._aliases.reveal(str(error))[:MAX_CAUSE_CHARACTERS].partition("\n")[0]
            raise RenderError(cause or type(error).__name__) from None
        text = rendered[0][0]  # the first conversation of (texts, positions)
        if self._composed:
            text = self._aliases.disguise(text, self._composed).replace(self._break, "")
        return text

    @property
    def _break(self) -> str:
        return f"({self._aliases.secret})"

    def _broken(self, value: Any) -> Any:
        """Breaks up composed markers in the request: any left in the output are trusted."""
        if isinstance(value, str) and self._composed:
            return self._composed.sub(lambda found: self._break.join(found[0]), value)
        if isinstance(value, list):
            return [self._broken(item) for item in value]
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        return value


def tool_description(tool: Tool) -> dict[str, Any]:
    described = {} if tool.description is None else {"description": tool.description}
    function = {"name": tool.name, **described, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _message(message: Message) -> dict[str, Any]:
    """Templates test for keys, so what is empty is left out."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}
