"""openai-agents, over both of its APIs."""

import asyncio

import agents
import openai
import pytest

from tests.frameworks.shop import FOLLOW_UP, QUESTION, Shelf, stock_tool
from tests.support.serving import NAME

agents.set_tracing_disabled(True)


async def run(agent, items, *, streamed):
    if not streamed:
        return await agents.Runner.run(agent, items)
    result = agents.Runner.run_streamed(agent, items)
    assert [event async for event in result.stream_events()]
    return result


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_a_tool_loop_and_then_structured_output(address, api, streamed):
    asked = []
    settings = agents.ModelSettings(
        temperature=0, max_tokens=200, parallel_tool_calls=False, include_usage=True
    )

    async def converse():
        async with openai.AsyncOpenAI(**address) as client:
            clerk = agents.Agent("clerk", model=api(NAME, client), model_settings=settings)
            looking = clerk.clone(
                tools=[agents.function_tool(stock_tool(asked))],
                model_settings=settings.resolve(agents.ModelSettings(tool_choice="required")),
            )
            first = await run(looking, QUESTION, streamed=streamed)
            items = [*first.to_input_list(), {"role": "user", "content": FOLLOW_UP}]
            return first, await run(clerk.clone(output_type=Shelf), items, streamed=streamed)

    first, second = asyncio.run(converse())
    assert asked
    assert isinstance(first.final_output, str)
    assert isinstance(second.final_output, Shelf)
    assert second.context_wrapper.usage.input_tokens > 0
