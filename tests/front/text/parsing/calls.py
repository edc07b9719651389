"""Sample tools, and helpers that write calls to them and read them back."""

import json

from appliance.front.text.chat import Chat, ChatMessage, Tool, ToolCall

NOTE = Tool(
    "take-note",
    "Takes a note.",
    {
        "type": "object",
        "properties": {
            "body": {"type": "string"},
            "count": {"type": "integer"},
            "done": {"type": "boolean"},
            "extra": {"$ref": "#/$defs/extra"},
            "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"type": "string"}},
            "weight": {"type": "number"},
        },
        "$defs": {"extra": {"type": "object"}},
    },
    strict=True,
)
PING = Tool("ping", "Pings.", {"type": "object", "properties": {}}, strict=True)
TOOLS = (NOTE, PING)
ARGUMENTS = {
    "body": '  two\n"lines" \\ {é}, 12\n',
    "count": -3,
    "done": False,
    "extra": {"a": [1, {"b": None}], "c": "x"},
    "owner": None,
    "tags": ["007", ""],
    "weight": 2.5,
}
QUESTION = ChatMessage("user", "Go on.")


def written(model, *calls):
    """Returns the tokens that the template writes for a turn with these (name, arguments)."""
    prompt_builder, markers = model.text.prompt_builder, model.text.tokenizer.markers
    turn = ChatMessage(
        "assistant", calls=tuple(ToolCall(f"call_{i}", *c) for i, c in enumerate(calls))
    )
    chat = Chat((QUESTION, turn, ChatMessage("tool", "Done.", call_id="call_0")), TOOLS)
    tokens = prompt_builder.prompt(chat, 100_000).tokens
    text = model.text.tokenizer.decode(tokens).partition(QUESTION.content)[2]
    form = prompt_builder.dialect.tools
    text = text[text.index('{"name"' if form.bare else form.opener) :]
    ends = [name for name, token in markers.items() if token in model.text.end_tokens]
    ends += ["<end_of_turn>", "<|tool_response>"]
    return model.encode(text[: min(text.index(end) for end in ends if end in text)])


def calls_of(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply["calls"]]
