"""Writes a conversation for gpt-oss as the `openai-harmony` library does.

The model's published template differs from the format that it was trained on. It quotes each
result as a JSON string, leaves `<|constrain|>` out of calls, and turns preambles into reasoning.
So the template writes only the system and developer messages, and the rest is written here.
"""

from collections.abc import Iterator, Sequence

from appliance.front.text.chat import Chat, ChatMessage
from appliance.front.text.formats.base import ToAliases, prompt_json
from appliance.front.text.formats.messages import BODY, START, Harmony

END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
USER = "<|start|>user" + BODY


class HarmonyWriter:
    def __init__(self, to_aliases: ToAliases) -> None:
        self._end, self._call_end, self._return = map(to_aliases, (END, CALL, RETURN))
        self._start = to_aliases(START)
        self._user = to_aliases(USER)
        self._developer = to_aliases(f"<|start|>developer{BODY}# Instructions\n\n")
        self._thought = to_aliases(START + Harmony.reasoning.opener)
        self._preamble = to_aliases(START + Harmony.preamble_header)
        self._answer = to_aliases(START + Harmony.answer_headers[0])
        self._call = to_aliases(
            f"{START} to=functions.{{}}<|channel|>commentary <|constrain|>json{BODY}"
        )
        self._result = to_aliases(
            f"<|start|>functions.{{}} to=assistant<|channel|>commentary{BODY}"
        )

    def opening(self, rendered: str, chat: Chat) -> str:
        """Returns the system and developer messages of a rendering that has one user message."""
        opening = rendered.rpartition(self._user)[0]
        padded_end = "\n\n" + self._end  # The template leaves this room for tools.
        has_instructions = chat.messages[0].role == "system" and chat.messages[0].content
        if has_instructions and opening.endswith(chat.messages[0].content + padded_end):
            return opening.removesuffix(padded_end) + self._end
        return opening

    def history(self, messages: Sequence[ChatMessage], chat: Chat) -> str:
        """Writes `messages`, and then the ending that `chat` asks for.

        The model's thoughts are kept only since its last answer, unless `chat` asks for all.
        """
        is_answer = _answers(messages)
        ends_in_answer = bool(messages) and is_answer[-1] and not chat.add_generation_prompt
        past = len(messages) - ends_in_answer
        last_answer = max((i for i in range(past) if is_answer[i]), default=-1)
        parts: list[str] = []
        for i, message in enumerate(messages):
            if message.reasoning and (chat.thoughts == "all_turns" or i > last_answer):
                parts += (self._thought, message.reasoning, self._end)
            parts += self._written(message, is_answer=is_answer[i])
        if chat.add_generation_prompt:
            parts.append(self._start)
        elif chat.continue_final_message:
            parts = parts[:-1]
        elif ends_in_answer:
            parts[-1] = self._return
        return "".join(parts)

    def _written(self, message: ChatMessage, *, is_answer: bool) -> Iterator[str]:
        if message.role == "tool":
            yield from (self._result.format(message.name), message.content, self._end)
        elif message.role != "assistant":
            header = self._user if message.role == "user" else self._developer
            yield from (header, message.content, self._end)
        elif is_answer or message.content:
            yield from (self._answer if is_answer else self._preamble, message.content, self._end)
        for call in message.calls:
            arguments = call.arguments_text.strip() or prompt_json(call.arguments)
            yield from (self._call.format(call.name), arguments, self._call_end)


def _answers(messages: Sequence[ChatMessage]) -> list[bool]:
    """Tells which messages are final answers. Text is a preamble if its turn goes on to a call."""
    found, calls_follow = [], False
    for message in reversed(messages):
        calls_follow = message.role == "assistant" and (calls_follow or bool(message.calls))
        found.append(message.role == "assistant" and not calls_follow)
    return found[::-1]
