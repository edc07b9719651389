"""Renders a chat with the operator's Jinja template, in transformers' sandbox."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, TypeVar

from jinja2 import Environment, meta, nodes

# No public function gives the Jinja environment, which we need to stop a slow template. That is why
# pyproject.toml pins transformers to one version.
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from appliance.front.text.chat import IMAGE_MARK, Chat, ChatMessage, TemplateValue, tool_description
from appliance.front.text.errors import AbandonedError, InputError
from appliance.front.text.tokenizer.markers import Aliases, any_of, random_digits
from appliance.front.text.tokenizer.tokenizer import Check, no_check

T = TypeVar("T")

MAX_CAUSE_CHARACTERS = 200
LOOKUPS_PER_CHECK = 512
# Some templates have other names for the variables that a request's reasoning effort sets.
SYNONYMS = {"enable_thinking": "thinking", "reasoning_effort": "reasoning_strength"}
# Gemma 4's first templates take a property with one of these names for a keyword, and drop it.
KEYWORD_NAMES = ("description", "type", "properties", "required", "nullable")
_SAMPLE = ChatMessage("user", "Sample question.")
_current_check: ContextVar[Check] = ContextVar("check", default=no_check)


class RenderError(Exception):
    """The template has refused a chat or failed on it."""


class Template:
    """A chat template whose output has aliases in place of markers, as `markers.py` explains."""

    def __init__(
        self,
        source: str,
        tool_source: str,
        named_tokens: Mapping[str, str],
        defaults: Mapping[str, TemplateValue],
        aliases: Aliases,
    ) -> None:
        self._aliases = aliases
        self._plain = (source, tool_source), {**named_tokens, **defaults}
        self._synonyms: dict[str, str] = {}
        self._sources = (aliases.to_aliases(source), aliases.to_aliases(tool_source))
        named = {name: aliases.to_aliases(text) for name, text in named_tokens.items()}
        self._variables = {**named, **defaults}
        self._composed: re.Pattern[str] | None = None
        # This is put into some inputs, and removed from the output.
        self._separator = random_digits()
        self.hides_keyword_names = False  # See KEYWORD_NAMES.
        # Some templates of vision models show a message only if its content is a list of parts.
        self._needs_parts = False
        if not self._shows_content():
            self._needs_parts = True
            self._needs_parts = self._shows_content()

    def _shows_content(self) -> bool:
        try:
            return _SAMPLE.content in self.render(Chat((_SAMPLE,)))
        except RenderError:
            return False

    def _inputs(self, chat: Chat) -> dict[str, Any]:
        return {
            "conversations": [[_message(m, as_parts=self._needs_parts) for m in chat.messages]],
            "tools": [tool_description(tool) for tool in chat.tools] or None,
            **chat.variables,
        }

    def trust(self, composed: Iterable[str]) -> None:
        """Names the markers that the template puts together itself, as in `'<|' + role + '|>'`."""
        self._composed = any_of(composed) if composed else None

    def learn_synonyms(self) -> None:
        """Passes variables under their `SYNONYMS` too, if the template reads those instead."""
        options = self.options()
        self._synonyms = {
            name: other
            for name, other in SYNONYMS.items()
            if other in options and name not in options
        }
        self._variables = self._with_synonyms(self._variables)

    def _with_synonyms(self, variables: dict[str, T]) -> dict[str, T]:
        known = self._synonyms.items()
        return {other: variables[name] for name, other in known if name in variables} | variables

    def value_of(self, variable: str, chat: Chat) -> TemplateValue | None:
        return chat.variables.get(variable, self._variables.get(variable))

    def options(self) -> set[str]:
        """Returns the variables that the template takes from its caller."""
        found = set()
        for source in self._plain[0]:
            environment = _compile_jinja_template(source).environment
            tree = environment.parse(source)
            written = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
            local = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "param"}
            optional = {  # A template may also assign to these, in order to give them a default.
                use.node.name
                for use in tree.find_all((nodes.Test, nodes.Filter))
                if use.name in ("defined", "undefined", "default")
                and isinstance(use.node, nodes.Name)
            }
            found |= meta.find_undeclared_variables(tree) - (written - (optional - local))
        return found

    def cuts_aliases(self, chat: Chat) -> bool:
        """Says whether the template cuts a marker, which would leak digits of the secret."""
        inputs = self._inputs(chat)
        plain = _render(chat, *self._plain, inputs)
        shown = self._aliases.reveal(_render(chat, self._sources, self._variables, inputs))
        return sum(map(str.isdigit, shown)) > sum(map(str.isdigit, plain))

    def render(self, chat: Chat, check: Check = no_check) -> str:
        """Raises RenderError, or the InputError or AbandonedError that `check` raises."""
        inputs = self._with_synonyms(self._inputs(chat))
        inputs = self._with_markers_split(inputs) if self._composed else inputs
        if self.hides_keyword_names:
            inputs["tools"] = self._with_names_hidden(inputs["tools"])
        try:
            text = _render(chat, self._sources, self._variables, inputs, check)
        except RenderError as error:
            # Every long number is removed, since it may be an alias that a filter has changed.
            cause = re.sub(r"[0-9]{8,}", "", self._aliases.reveal(str(error)))
            raise RenderError(cause[:MAX_CAUSE_CHARACTERS].partition("\n")[0]) from None
        if self._composed:
            text = self._aliases.to_aliases(text, self._composed)
        if self._composed or self.hides_keyword_names:
            text = text.replace(self._separator, "")
        if self._aliases.leaks(text):
            raise RenderError("it takes one of the model's markers apart")
        return text

    def _with_names_hidden(self, value: Any, *, has_names: bool = False) -> Any:
        """With `has_names`, the keys of `value` are the names of properties, and not keywords."""
        if isinstance(value, list):
            return [self._with_names_hidden(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key + self._separator * (has_names and key in KEYWORD_NAMES): self._with_names_hidden(
                item, has_names=key == "properties" and not has_names
            )
            for key, item in value.items()
        }

    def _with_markers_split(self, value: Any) -> Any:
        """Splits the composed markers in a request's text, so only the template's own remain."""
        if isinstance(value, str) and self._composed:
            return self._composed.sub(lambda found: self._separator.join(found[0]), value)
        if isinstance(value, list):
            return [self._with_markers_split(item) for item in value]
        if isinstance(value, dict):
            return {
                self._with_markers_split(key): self._with_markers_split(item)
                for key, item in value.items()
            }
        return value


def _render(
    chat: Chat,
    sources: tuple[str, str],
    variables: Mapping[str, TemplateValue],
    inputs: dict[str, Any],
    check: Check = no_check,
) -> str:
    source, previous = sources[bool(chat.tools)], _current_check.set(check)
    try:
        _instrument(_compile_jinja_template(source).environment)
        texts, _ = render_jinja_template(  # type: ignore[str-unpack]
            chat_template=source,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **{**variables, **inputs},
        )
    except (InputError, AbandonedError):
        raise
    except Exception as error:  # A template is a program, and may fail in any way.
        raise RenderError(str(error) or type(error).__name__) from None
    finally:
        _current_check.reset(previous)  # Otherwise the thread would keep its last request.
    return texts[0]


def _instrument(environment: Environment) -> None:
    """Makes the environment's lookups and calls run the rendering thread's check at intervals."""
    lookups = count(1)

    def counted(lookup: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
        if not next(lookups) % LOOKUPS_PER_CHECK:
            _current_check.get()()
        return lookup(*arguments, **keywords)

    for name in {"getattr", "getitem", "call"} - vars(environment).keys():
        setattr(environment, name, partial(counted, getattr(environment, name)))


def _message(message: ChatMessage, *, as_parts: bool) -> dict[str, Any]:
    """Returns a message for the template. Empty fields are left out, since templates test keys."""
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
    as_parts = as_parts or bool(IMAGE_MARK.search(message.content))
    content = _parts(message.content) if as_parts else message.content
    return {"role": message.role, "content": content, **present}


def _parts(content: str) -> list[dict[str, str]]:
    """Splits a message's text at its image marks, into the parts that transformers would pass."""
    pieces = IMAGE_MARK.split(content)  # Texts and the marks' indexes alternate.
    return [
        {"type": "image"} if i % 2 else {"type": "text", "text": piece}
        for i, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]
