"""Rewrites of a conversation, each for templates that would reject or drop a part of it."""

import hashlib
import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from appliance.front.text.chat import ChatMessage, Tool
from appliance.front.text.formats.base import ReasoningFormat, ToAliases, ToolFormat, joined
from appliance.front.text.formats.messages import MessageFormat

Messages = Sequence[ChatMessage]

SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def with_one_system_prompt(messages: Messages, *, keep_later: bool) -> list[ChatMessage]:
    """Joins the leading system messages. Later ones become user messages unless `keep_later`."""
    count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    rest = [
        replace(message, role="user") if message.role == "system" and not keep_later else message
        for message in messages[count:]
    ]
    if count == 0:
        return rest
    return [replace(messages[0], content=joined(*(m.content for m in messages[:count]))), *rest]


def with_system_in_user_turn(messages: Messages, *, last: bool) -> list[ChatMessage]:
    if messages[0].role != "system":
        return list(messages)
    system, *rest = messages
    turns = [i for i, message in enumerate(rest) if message.role == "user"]
    if not turns:
        return [replace(system, role="user"), *rest]
    at = turns[-1 if last else 0]
    rest[at] = replace(rest[at], content=joined(system.content, rest[at].content))
    return rest


def with_calls_as_text(
    messages: Messages, form: ToolFormat, to_aliases: ToAliases
) -> list[ChatMessage]:
    def written(message: ChatMessage) -> ChatMessage:
        text = "\n".join(filter(None, [message.content, form.write(message.calls, to_aliases)]))
        return replace(message, content=text, calls=())

    return [written(message) if message.calls else message for message in messages]


def with_results_as_text(messages: Messages, to_aliases: ToAliases) -> list[ChatMessage]:
    before, after = to_aliases("<tool_response>\n"), to_aliases("\n</tool_response>")
    result: list[ChatMessage] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            result.append(ChatMessage("user", "\n".join(before + m.content + after for m in run)))
        else:
            result += run
    return result


def with_tool_prompt(
    messages: Messages, tools: Sequence[Tool], form: ToolFormat, to_aliases: ToAliases
) -> list[ChatMessage]:
    """Adds the format's tool prompt to the system message, for a template that shows no tools."""
    result = list(messages)
    if not tools:
        return result
    own = result.pop(0).content if result[0].role == "system" else ""
    return [ChatMessage("system", form.with_tools(own, tools, to_aliases)), *result]


def with_thoughts_as_text(
    messages: Messages, markers: ReasoningFormat, to_aliases: ToAliases
) -> list[ChatMessage]:
    opener, closer = to_aliases(markers.opener), to_aliases(markers.closer)
    return [
        replace(m, content=opener + m.reasoning + closer + m.content, reasoning="")
        if m.reasoning
        else m
        for m in messages
    ]


def without_past_thoughts(messages: Messages) -> list[ChatMessage]:
    """Drops the reasoning from before the last user message."""
    turn = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    return [*(replace(message, reasoning="") for message in messages[:turn]), *messages[turn:]]


def unfinished_thought(message: ChatMessage, markers: ReasoningFormat) -> str | None:
    """Returns the text after the opener, if an assistant's message stops inside its reasoning."""
    if message.role != "assistant" or message.calls:
        return None
    if message.reasoning and not message.content:
        return ("\n" if markers.opener.endswith(("think>", "thought")) else "") + message.reasoning
    space, opener, thought = message.content.partition(markers.opener)
    return thought if opener and not space.strip() and markers.closer not in thought else None


def with_preambles_after_thoughts(
    messages: Messages, form: MessageFormat, to_aliases: ToAliases, *, always: bool
) -> list[ChatMessage]:
    """Appends the text before a call to its thought, as a message of its own.

    That is for a template which has no place for text between a thought and a call. With `always`,
    it has no place for such text even where there is no thought.
    """
    header = to_aliases(form.boundary + form.preamble_header)
    return [
        replace(m, content="", reasoning=m.reasoning + header + m.content)
        if m.calls and m.content and (m.reasoning or always)
        else m
        for m in messages
    ]


def with_thoughts_marked(
    messages: Messages, markers: ReasoningFormat, to_aliases: ToAliases, *, opened: bool
) -> list[ChatMessage]:
    """Lets the template recognize reasoning that a client has sent back inside the content.

    With `opened`, prompts end inside the reasoning, so such reasoning may lack its opener.
    """

    def marked(message: ChatMessage) -> ChatMessage:
        thought, closer, answer = message.content.partition(markers.closer)
        space, opener, inside = thought.partition(markers.opener)
        if not closer or (space.strip() if opener else not opened):
            return message
        return replace(
            message, content=space + to_aliases(opener) + inside + to_aliases(closer) + answer
        )

    return [marked(m) if m.role == "assistant" and not m.reasoning else m for m in messages]


def with_results_named(messages: Messages) -> list[ChatMessage]:
    """Gives each result its tool's name. One that follows no call becomes the user's text."""
    result = []
    names: dict[str, str] = {}
    for message in messages:
        if message.role != "tool":
            names = {call.id: call.name for call in message.calls}
            result.append(message)
        elif names:
            name = names.get(message.call_id) or message.name or "unknown"
            result.append(replace(message, name=name))
        else:
            result.append(ChatMessage("user", message.content))
    return result


def with_user_first(messages: Messages) -> list[ChatMessage]:
    at = int(messages[0].role == "system")
    if at < len(messages) and messages[at].role == "user":
        return list(messages)
    return [*messages[:at], ChatMessage("user"), *messages[at:]]


def with_short_ids(messages: Messages) -> list[ChatMessage]:
    def short(call_id: str) -> str:
        if SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    return [
        replace(
            message,
            calls=tuple(replace(call, id=short(call.id)) for call in message.calls),
            call_id=short(message.call_id) if message.role == "tool" else "",
        )
        for message in messages
    ]


def with_single_calls(messages: Messages) -> list[ChatMessage]:
    """Turns parallel calls into a sequence of calls, each before its result."""
    result: list[ChatMessage] = []
    waiting: deque[ChatMessage] = deque()
    for message in _with_results_in_order(messages):
        if message.role == "tool":
            if waiting:
                result.append(waiting.popleft())
        else:
            result += waiting
            waiting = deque(ChatMessage("assistant", calls=(call,)) for call in message.calls)
            if waiting:
                waiting[0] = replace(message, calls=message.calls[:1])
                continue
        result.append(message)
    return [*result, *waiting]


def _with_results_in_order(messages: Messages) -> list[ChatMessage]:
    """Sorts results into the order of their calls, since clients send them as they finish."""
    result: list[ChatMessage] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        calls = result[-1].calls if is_result and result else ()
        ranks = {call.id: rank for rank, call in enumerate(calls)}
        result += sorted(run, key=lambda message: ranks.get(message.call_id, len(ranks)))
    return result


def with_no_empty_answer(messages: Messages) -> list[ChatMessage]:
    return [
        replace(m, content=" ") if m.role == "assistant" and not (m.content or m.calls) else m
        for m in messages
    ]


def with_alternating_turns(messages: Messages) -> list[ChatMessage]:
    """Makes user and assistant alternate, from the user on. Calls and results do not count."""
    runs: list[list[ChatMessage]] = []  # The messages of each run are joined into one.
    speaker = None
    for message in with_user_first(messages):
        is_turn = message.role in ("user", "assistant") and not message.calls
        if is_turn and message.role == speaker:
            if runs[-1][-1].role == speaker and not runs[-1][-1].calls:
                runs[-1].append(message)
                continue
            runs.append([ChatMessage("assistant" if speaker == "user" else "user")])
        runs.append([message])
        speaker = message.role if is_turn else speaker
    return [replace(run[-1], content=joined(*(m.content for m in run))) for run in runs]
