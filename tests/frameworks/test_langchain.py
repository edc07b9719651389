"""LangChain, over both of its APIs."""

import functools
import operator

import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.frameworks.shop import FOLLOW_UP, QUESTION, Shelf, stock_tool
from tests.support.serving import NAME


@pytest.fixture(params=["chat", "responses"])
def model(address, request):
    responses = request.param == "responses"
    return ChatOpenAI(
        model=NAME, temperature=0, max_tokens=80, use_responses_api=responses, **address
    )


def test_a_streamed_tool_call_continues_in_an_agent(model):
    asked = []
    stock = tool(stock_tool(asked))
    forced = model.bind_tools([stock], tool_choice="required", parallel_tool_calls=False)
    turn = functools.reduce(operator.add, forced.stream(QUESTION))
    (call,) = turn.tool_calls
    history = [HumanMessage(QUESTION), turn, stock.invoke(call), HumanMessage(FOLLOW_UP)]
    last = create_agent(model, [stock]).invoke({"messages": history})["messages"][-1]
    assert asked[0] in ("bolt", "nut")
    assert last.text
    assert last.usage_metadata["input_tokens"] > 0


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(model, method):
    assert isinstance(model.with_structured_output(Shelf, method=method).invoke(QUESTION), Shelf)


def test_an_overflow_is_recognised(model):
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 5000)
