"""A conversation as every API states it, and the parts that a reply is made of."""

import re
from typing import Any, Literal, get_args

from msgspec import Struct

from appliance.spec.vision.processors import ImageLayout

Schema = dict[str, Any]  # a JSON schema
TemplateValue = str | bool | int | float
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Where a prompt ends, if replies are a series of messages: before a header, or inside a body.
Place = Literal["plain", "header", "body"]
# Which past thoughts a prompt shows: as the model likes, those since the last user message, or all.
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
    arguments_text: str = ""  # the arguments as the client sent them, if it sent them as JSON text


class ChatMessage(Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool's result answers
    name: str = ""


class Tool(Struct, frozen=True):
    name: str
    description: str | None
    parameters: Schema
    strict: bool = False
    enforced: bool = False  # it is not strict, but a grammar holds it to its schema where it can


def tool_description(tool: Tool) -> dict[str, Any]:
    described = {} if tool.description is None else {"description": tool.description}
    function = {"name": tool.name, **described, "parameters": tool.parameters}
    return {"type": "function", "function": function}


class Chat(Struct, frozen=True):
    """What the chat template is given."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[Tool, ...] = ()
    variables: dict[str, TemplateValue] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thoughts: Thoughts = "auto"
    images: tuple[ImageLayout, ...] = ()


class OutputShape(Struct, frozen=True):
    """What the reply's text has to match. Exactly one of the first four fields is set."""

    schema: Schema | None = None
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None  # the client's own, in GBNF or Lark
    lenient: bool = False  # a keyword of the schema that cannot be enforced may be dropped


class Expectation(Struct, frozen=True):
    """What a reply may hold. The grammar and the parser both follow it."""

    # "open": the prompt ends inside the reasoning. "optional": the reply may begin with some.
    reasoning: Literal["none", "optional", "open"] = "none"
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    one_call: bool = False
    narrowed: bool = False  # the prompt shows more tools than may be called
    shape: OutputShape | None = None
    place: Place = "plain"
    bounded: bool = False  # a further message may not begin another thought
    is_chat: bool = False  # the markers of a thought are markup, even if `reasoning` is "none"


class Piece(Struct, frozen=True, gc=False):
    """A piece of a reply. A call is its name, its arguments in pieces, and an empty "call_end".

    A "late_thought" says that all "text" so far has turned out to be reasoning. It is
    empty. A stream has sent the text by then, so only a whole reply can act on it.
    """

    kind: Literal["reasoning", "text", "call", "arguments", "call_end", "late_thought"]
    text: str
    end: int = 0  # of "text" only: the characters generated up to its end, markup included
