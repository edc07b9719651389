"""The OpenAI SDK's tool loop in every mode, the Vercel AI SDK, and guidellm."""

import json
import os
from pathlib import Path

import pytest

from tests.agents.conftest import CLIENTS
from tests.support.serving import KEY, NAME

WEATHER = {
    "name": "weather",
    "description": "The weather in a city now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
# Without this, the model often follows its thought about a result with another call.
SYSTEM = {
    "role": "system",
    "content": "You are a helpful assistant. After thinking, always write your answer to the user.",
}
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = "17 C and foggy"
THOUGHT_TOKENS = 40  # Without a limit it reasons for minutes on a small CPU.

every_mode = pytest.mark.parametrize(
    ("stream", "effort"), [(s, effort) for effort in ("none", "low") for s in (False, True)]
)


@every_mode
def test_a_tool_loop_over_chat(server, stream, effort):
    def turn(messages):
        completions = server.sdk.with_options(timeout=1200).chat.completions
        ask = {
            "model": NAME,
            "messages": messages,
            "tools": [{"type": "function", "function": WEATHER}],
            "temperature": 0,
            "max_tokens": 300,
            "reasoning_effort": effort,
            "extra_body": {"thinking_token_budget": THOUGHT_TOKENS},
        }
        if not stream:
            return completions.create(**ask).choices[0]
        with completions.stream(**ask) as events:
            return events.get_final_completion().choices[0]

    first = turn([SYSTEM, QUESTION])
    assert first.finish_reason == "tool_calls", first
    (call,) = first.message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert bool(getattr(first.message, "reasoning", "").strip()) == (effort != "none")
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = turn([SYSTEM, QUESTION, first.message, result])
    assert second.finish_reason == "stop", second
    assert "17" in second.message.content


@every_mode
def test_a_tool_loop_over_responses(server, stream, effort):
    def turn(**more):
        responses = server.sdk.with_options(timeout=1200).responses
        ask = {
            "model": NAME,
            "tools": [{"type": "function", **WEATHER}],
            "temperature": 0,
            "max_output_tokens": 300,
            "reasoning": {"effort": effort},
            "extra_body": {"thinking_token_budget": THOUGHT_TOKENS},
        }
        if not stream:
            return responses.create(**ask, **more)
        with responses.stream(**ask, **more) as events:
            return events.get_final_response()

    first = turn(input=[SYSTEM, QUESTION])
    call = first.output[-1]
    assert (first.status, call.type) == ("completed", "function_call"), first
    assert json.loads(call.arguments) == {"city": "Oslo"}
    assert (first.output[0].type == "reasoning") == (effort != "none")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = turn(input=[result], previous_response_id=first.id)
    assert (second.status, second.output[-1].type) == ("completed", "message"), second
    assert "17" in second.output_text


def test_the_vercel_sdk_shows_the_reasoning(server, run_client):
    script = """
        import { createOpenAI } from "@ai-sdk/openai";
        import { generateText, streamText } from "ai";
        const openai = createOpenAI();
        const ask = {
          model: openai.responses(process.env.MODEL), prompt: "What is 2 + 2?", maxOutputTokens: 12,
          providerOptions: { openai: { forceReasoning: true, reasoningEffort: "low" } },
        };
        const whole = (await generateText(ask)).reasoningText;
        console.log(JSON.stringify([whole, await streamText(ask).reasoningText]));
    """
    (run_client.project / "node_modules").symlink_to(Path(CLIENTS, "node_modules"))
    address = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY, "MODEL": NAME}
    printed = run_client("node", "--input-type=module", "--eval", script, **address)
    whole, streamed = json.loads(printed.splitlines()[-1])
    assert whole.strip()
    assert streamed.strip()


def test_guidellm_completes_a_run(server, run_client):
    tokenizer = Path(CLIENTS, "model")
    report = run_client.project / "report.json"
    run_client(
        *("guidellm", "run", "--disable-progress"),
        f"--backend=kind=openai_http,target={server.url},model={NAME},api_key={KEY}",
        f"--tokenizer=kind=huggingface_auto,model={tokenizer}",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--profile=kind=concurrent,streams=4",
        "--constraint=kind=max_requests,count=8",
        f"--output=kind=json,path={report}",
        HF_HUB_OFFLINE=os.environ["HF_HUB_OFFLINE"],
    )
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (8, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 8
