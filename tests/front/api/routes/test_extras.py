"""The fields that vLLM and the Open Responses specification add."""

import pytest

from tests.front.api.scripted import Api, refusal, user

THOUGHTFUL = "<think>\nHm.\n</think>\n\nYes."


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_every_chunk_can_carry_the_usage_so_far(route):
    api = Api()
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [e["usage"] for e in getattr(api, route)(stream=True, stream_options=options).events]
    counts = [usage["completion_tokens"] for usage in usages]
    assert (counts[0], counts[-2:]) == (1, [len(api.backend.script)] * 2)
    assert counts == sorted(counts)
    assert {u["total_tokens"] - u["completion_tokens"] for u in usages} == {len(api.request.prompt)}


def test_reasoning_can_be_hidden_and_is_still_counted():
    api = Api().says(THOUGHTFUL)
    shown, hidden = (api.chat(include_reasoning=choice).json for choice in (True, False))
    assert "reasoning" not in hidden["choices"][0]["message"]
    assert hidden["choices"][0]["message"]["content"] == "Yes."
    assert hidden["usage"] == shown["usage"]
    assert hidden["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert [item["type"] for item in api.respond(include_reasoning=False).json["output"]] == [
        "message"
    ]


@pytest.mark.parametrize(("template", "opens"), [("hermes", True), ("qwen_xml", False)])
def test_a_thinking_budget_reaches_the_engine_with_the_markers(template, opens):
    api = Api(template)
    markers = api.model.text.tokenizer.markers
    api.chat(thinking_token_budget=7)
    thought = api.request.grammar.thought
    assert (thought.max_tokens, thought.closer) == (7, (markers["</think>"],))
    assert thought.opener == (markers["<think>"],) * opens
    for fields in [
        {"thinking_token_budget": -1},
        {"thinking_token_budget": 7, "reasoning_effort": "none"},
    ]:
        api.chat(**fields)
        assert api.request.grammar is None


def test_prompt_logprobs_have_their_own_count_of_alternatives():
    api = Api()
    reply = api.chat(prompt_logprobs=2).json
    first, *rest = reply["prompt_logprobs"]
    assert (first, reply["choices"][0]["logprobs"]) == (None, None)
    for token, entries in zip(api.request.prompt[1:], rest, strict=True):
        assert [(key, it["rank"], it["logprob"]) for key, it in entries.items()] == [
            (str(token), 1, -0.5),
            (str(token + 1), 2, -1.5),
        ]
    (choice,) = api.complete(prompt="Hello there", prompt_logprobs=0, logprobs=3).json["choices"]
    assert {len(entries) for entries in choice["prompt_logprobs"][1:]} == {1}
    (choice,) = api.chat(prompt_logprobs=3, logprobs=True, top_logprobs=1).json["choices"]
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {1}
    assert refusal(api.chat(prompt_logprobs=1, stream=True))["param"] == "prompt_logprobs"


@pytest.mark.parametrize(
    ("summary", "kind"), [(None, "reasoning_text"), ("auto", "reasoning_summary_text")]
)
def test_reasoning_is_streamed_once_and_comes_back_as_a_summary(summary, kind):
    api = Api().says(THOUGHTFUL)
    events = api.respond(stream=True, reasoning={"summary": summary}).events
    told = [e for e in events if e["type"].startswith("response.reasoning") and "delta" in e]
    assert {e["type"] for e in told} == {f"response.{kind}.delta"}
    deltas = [e["delta"] for e in told]
    thought, answer = events[-1]["response"]["output"]
    assert (
        "".join(deltas) == thought["summary"][0]["text"] == thought["content"][0]["text"] == "Hm."
    )
    api.respond(input=[*user("Hi"), thought | {"content": None}, answer, *user("And?")])
    assert "<think>\nHm.\n</think>" in api.prompt


def test_a_thought_with_no_opener_is_reasoning_in_a_whole_reply_and_no_stream_has_its_marker():
    api = Api().says("Hm.\n</think>\n\nBlue.")
    whole = api.chat().json
    message = whole["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Blue.")
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert [item["content"][0]["text"] for item in api.respond().json["output"]] == ["Hm.", "Blue."]
    hidden = api.chat(include_reasoning=False).json["choices"][0]["message"]
    assert (hidden.get("reasoning"), hidden["content"]) == (None, "Blue.")
    (item,) = api.respond(include_reasoning=False).json["output"]
    assert item["content"][0]["text"] == "Blue."
    deltas = [chunk["choices"][0]["delta"] for chunk in api.chat(stream=True).events]
    assert "".join(delta.get("content", "") for delta in deltas) == "Hm.\n\nBlue."
    (item,) = api.respond(stream=True).events[-1]["response"]["output"]
    assert item["content"][0]["text"] == "Hm.\n\nBlue."


@pytest.mark.parametrize(
    ("template", "context", "effective", "is_shown"),
    [
        ("hermes", "auto", "auto", True),
        ("hermes", "current_turn", "current_turn", False),
        ("harmony", "auto", "auto", False),
        ("harmony", "all_turns", "all_turns", True),
        ("gemma4", "all_turns", "current_turn", False),  # This template renders no reasoning.
    ],
)
def test_reasoning_context_chooses_the_past_thoughts(template, context, effective, is_shown):
    api, thought = Api(template), {"type": "reasoning_text", "text": "Earlier."}
    past = [{"type": "reasoning", "content": [thought]}, {"role": "assistant", "content": "Yes."}]
    reply = api.respond(input=[*user("Hi"), *past, *user("And?")], reasoning={"context": context})
    assert (reply.json["reasoning"]["context"], "Earlier." in api.prompt) == (effective, is_shown)
    assert api.call.planning.ignored == ["reasoning.context"] * (context != effective)


def test_prewarming_reads_the_same_prompt_and_generates_nothing():
    api, fields = Api(), {"tools": [{"type": "function", "name": "look"}]}
    api.respond(**fields)
    prompt = api.request.prompt
    whole = api.respond(**fields, prompt_cache_options={"prewarm": True}).json
    assert (api.request.prompt, api.request.max_tokens) == (prompt, 0)
    assert (whole["status"], whole["output"], whole["usage"]["output_tokens"]) == (
        "completed",
        [],
        0,
    )
    (choice,) = api.chat(prompt_cache_options={"prewarm": True}).json["choices"]
    assert (choice["message"]["content"], api.request.max_tokens) == ("", 0)


def test_a_response_has_the_fields_that_open_responses_requires():
    form = {"type": "json_schema", "schema": {"type": "object"}}
    response = Api().respond(presence_penalty=0.5, text={"format": form}).json
    assert (response["presence_penalty"], response["frequency_penalty"]) == (0.5, 0)
    assert response["text"]["format"] == form | {
        "name": "response",
        "description": None,
        "strict": False,
    }


def test_no_offset_passes_the_end_of_a_text_that_a_stop_string_cut():
    api = Api()
    api.backend.script = api.model.spell("ab ENd END.")
    (choice,) = api.complete(stop="END", logprobs=0).json["choices"]
    assert choice["text"] == "ab ENd "
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 3, 4, 5, 6, 7, 7, 7]


def test_prompt_tokens_times_n_are_limited_on_chat_too(monkeypatch):
    monkeypatch.setattr("appliance.front.limits.MAX_TOKENS", 1)
    assert "times n" in refusal(Api().chat(messages=user("word " * 100), n=64))["message"]
