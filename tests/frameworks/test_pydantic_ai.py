"""pydantic-ai, over both of its APIs."""

import asyncio

import pytest
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.frameworks.shop import FOLLOW_UP, QUESTION, Shelf, stock_tool
from tests.support.serving import NAME

SETTINGS = {"temperature": 0, "max_tokens": 200, "parallel_tool_calls": False}


@pytest.mark.parametrize("output", [Shelf, NativeOutput(Shelf)], ids=["by-tool", "native"])
@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
def test_a_tool_loop_and_then_streamed_structured_output(address, api, output):
    asked = []

    def look_first(context):
        return SETTINGS | {"tool_choice": "auto" if asked else "required"}

    async def converse():
        model = api(NAME, provider=OpenAIProvider(**address))
        first = await Agent(model, tools=[stock_tool(asked)], model_settings=look_first).run(
            QUESTION
        )
        agent = Agent(model, output_type=output, model_settings=SETTINGS)
        async with agent.run_stream(FOLLOW_UP, message_history=first.all_messages()) as second:
            return first.output, await second.get_output()

    text, shelf = asyncio.run(converse())
    assert asked
    assert text
    assert isinstance(shelf, Shelf)
