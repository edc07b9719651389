"""The types for a conversation and for the pieces of a reply, which all three APIs share."""

import re
from typing import Any, Literal, get_args

from msgspec import Struct

from appliance.spec.image_processors import ImageLayout

Schema = dict[str, Any]  # This is a JSON schema.
TemplateValue = str | bool | int | float
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# If a model replies in a series of messages, its prompt ends before a header or inside a body.
Place = Literal["plain", "header", "body"]
# A prompt shows the past reasoning that its template chooses, the current turn's, or all of it.
Thoughts = Literal["auto", "current_turn", "all_turns"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
# A mark stands for an image in a message's text, so it stays in place however messages are joined
# or moved. It has lone surrogates around it, which no decoded JSON string can hold.
IMAGE_MARK = re.compile("\ud800([0-9]+)\ud801")


def image_mark(index: int) -> str:
    """Returns the mark of an entry of `Chat.images`."""
    return f"\ud800{index}\ud801"


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]
    arguments_text: str = ""  # This is the client's JSON text of the arguments, if it sent that.


class ChatMessage(Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # A tool's result has the id of the call that it answers.
    name: str = ""


class Tool(Struct, frozen=True):
    name: str
    description: str | None
    parameters: Schema
    strict: bool = False
    enforced: bool = False  # The tool is not marked strict, but gets a grammar if that is possible.


def tool_description(tool: Tool) -> dict[str, Any]:
    described = {} if tool.description is None else {"description": tool.description}
    function = {"name": tool.name, **described, "parameters": tool.parameters}
    return {"type": "function", "function": function}


class Chat(Struct, frozen=True):
    """The input of the chat template."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[Tool, ...] = ()
    variables: dict[str, TemplateValue] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thoughts: Thoughts = "auto"
    images: tuple[ImageLayout, ...] = ()


class OutputShape(Struct, frozen=True):
    """The format that a reply's text must match. Exactly one of the first four fields is set."""

    schema: Schema | None = None
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None  # This is the client's own grammar, in GBNF or Lark.
    lenient: bool = False  # A schema keyword that cannot be enforced may be dropped.


class Expectation(Struct, frozen=True):
    """Describes what a reply may contain. The grammar and the parser both follow it."""

    # With "open" the prompt ends inside the reasoning, and with "optional" the reply may open it.
    reasoning: Literal["none", "optional", "open"] = "none"
    tools: tuple[Tool, ...] = ()  # These tools may be called.
    must_call: bool = False
    one_call: bool = False
    narrowed: bool = False  # The prompt shows more tools than may be called.
    shape: OutputShape | None = None
    place: Place = "plain"
    bounded: bool = False  # A later message of the reply may not begin more reasoning.
    is_chat: bool = False  # Reasoning markers are parsed even if `reasoning` is "none".


class Piece(Struct, frozen=True, gc=False):
    """A piece of a reply. A call is its name, its arguments in pieces, and an empty "call_end".

    A "late_thought" says that all "text" so far has turned out to be reasoning. It is
    empty. A stream has sent the text by then, so only a whole reply can act on it.
    """

    kind: Literal["reasoning", "text", "call", "arguments", "call_end", "late_thought"]
    text: str
    end: int = 0  # For "text", this counts the characters generated so far, with markup.
