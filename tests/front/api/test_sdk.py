"""The openai package against a running server with a real model, as a new user would try it."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.front.api.scripted import user
from tests.support.serving import NAME

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated"),  # The SDK warns about /v1/completions.
]

QUESTION = "What is the capital of France?"
ASK = {"model": NAME, "temperature": 0}


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    unit: Literal["C", "F"]


def test_create_and_stream_agree(small_server):
    chat, ask = small_server.sdk.chat.completions, ASK | {"max_tokens": 12}
    whole = chat.create(messages=user(QUESTION), **ask).choices[0].message.content
    with chat.stream(messages=user(QUESTION), **ask) as stream:
        assert stream.get_final_completion().choices[0].message.content == whole
    assert "Paris" in whole

    completions = small_server.sdk.completions
    chunks = completions.create(prompt="Once", stream=True, **ask)
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text
    assert completions.create(prompt="Once", **ask).choices[0].text == text


def test_parse_helpers(small_server):
    sdk, text = small_server.sdk, "The weather in Oslo."
    chat = sdk.chat.completions.parse(messages=user(text), response_format=Weather, **ASK)
    with sdk.responses.stream(input=text, text_format=Weather, **ASK) as stream:
        assert stream.get_final_response().output_parsed == chat.choices[0].message.parsed
    assert sdk.responses.parse(input=text, text_format=Weather, **ASK).output_parsed.unit in "CF"


def test_a_tool_loop_on_chat(small_server):
    chat, messages = small_server.sdk.chat.completions, user("The weather in Oslo?")
    ask = ASK | {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with chat.stream(messages=messages, tool_choice="required", **ask) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "snow"}]
    assert chat.create(
        messages=messages, max_tokens=4, **ask
    ).usage.prompt_tokens_details.cached_tokens


def test_a_tool_loop_on_responses(small_server):
    responses = small_server.sdk.responses
    tools = [{"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}]
    choice = {"type": "function", "name": "weather"}
    first = responses.create(input="The weather in Oslo?", tools=tools, tool_choice=choice, **ASK)
    (call,) = first.output
    Weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "snow"}
    second = responses.create(
        input=[result], previous_response_id=first.id, tools=tools, max_output_tokens=4, **ASK
    )
    assert second.usage.input_tokens > first.usage.total_tokens
    assert responses.retrieve(first.id) == first


def test_regex_and_choice(small_server):
    def text(**shape):
        reply = small_server.chat("Pick.", temperature=1, structured_outputs=shape, n=3)
        return {choice["message"]["content"] for choice in reply.json["choices"]}

    assert text(choice=["red", "green"]) <= {"red", "green"}
    assert all(value.isdigit() and len(value) == 3 for value in text(regex=r"\d{3}"))


def test_a_grammar_that_does_not_compile_is_a_400_also_for_a_stream(small_server):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        small_server.sdk.completions.create(
            prompt="Hi", stream=True, extra_body={"structured_outputs": {"regex": "(a"}}, **ASK
        )
