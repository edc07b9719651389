"""Harmony and Muse through the routes: whole and streamed replies, and the turns that follow."""

import pytest

from tests.front.api.scripted import Api, user
from tests.front.text.parsing.messages import (
    ANALYSIS,
    FINAL,
    HARMONY,
    MUSE,
    N3,
    NEXT,
    PREAMBLE,
    REPLIES,
)
from tests.support.serving import NAME

SAVE = {"name": "save", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}


def serving(template):
    api = Api(template)
    api.backend.context = 1 << 15
    return api.says(REPLIES["harmony" if template in HARMONY else "muse"])


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_a_tool_loop_on_chat(template):
    api = serving(template)
    ask = {"model": NAME, "tools": [{"type": "function", "function": SAVE}]}
    choice = api.sdk.chat.completions.create(messages=user("Go."), **ask).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "So.")
    assert (call.function.name, call.function.arguments) == ("save", N3)
    assert choice.finish_reason == "tool_calls"
    ends = map(api.model.text.tokenizer.name, api.request.stop_tokens)
    assert set(ends) >= ({"<|return|>", "<|call|>"} if template in HARMONY else {"<|eot|>"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "Saved."}
    messages = [*user("Go."), choice.message, result]
    chunks = list(api.sdk.chat.completions.create(messages=messages, stream=True, **ask))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "So."
    assert all(f"<|message|>{text}<|e" in api.prompt for text in ("Hm.", "So."))


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_a_tool_loop_on_responses(template):
    api, tools = serving(template), [{"type": "function", **SAVE}]
    first = api.respond(tools=tools).json
    assert [item["type"] for item in first["output"]] == ["reasoning", "message", "function_call"]
    result = {
        "type": "function_call_output",
        "call_id": first["output"][2]["call_id"],
        "output": "1",
    }
    second = api.respond(tools=tools, previous_response_id=first["id"], input=[result])
    assert second.status == 200, second.text
    assert all(f"<|message|>{text}<|e" in api.prompt for text in ("Hm.", "So."))


def test_a_thought_after_text_is_an_item_of_its_own_and_logprobs_are_the_texts():
    api = Api("harmony").says(f"{PREAMBLE}So.{NEXT}{ANALYSIS}Hm.{NEXT}{FINAL}Yes.")
    output = api.respond(include=["message.output_text.logprobs"]).json["output"]
    assert [item["type"] for item in output] == ["message", "reasoning", "message"]
    scored = [entry["token"] for item in output[::2] for entry in item["content"][0]["logprobs"]]
    assert "".join(scored) == "So.Yes."


def test_only_a_budget_or_no_thought_beside_tools_needs_a_grammar():
    api, tools = serving("harmony"), [{"type": "function", "function": SAVE}]
    for fields, needed in [
        ({"tools": tools}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "none", "tools": tools}, True),
        ({"thinking_token_budget": 5}, True),
    ]:
        assert api.chat(**fields).status == 200
        assert bool(api.request.grammar and api.request.grammar.source) == needed, fields


def test_a_completion_is_not_parsed():
    api = Api("harmony").says(FINAL + "Yes.")
    assert api.complete(max_tokens=50).json["choices"][0]["text"] == "finalYes."
