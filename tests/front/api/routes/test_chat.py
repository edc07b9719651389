"""Chat completions: what reaches the engine, and what the SDK makes of the reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from appliance.wire import Output, Sampling, Score, Start
from tests.front.api.scripted import CACHED, CONTEXT, Api, refusal, user
from tests.front.text.models import examples
from tests.support.serving import NAME

LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": function} for function in (LOOK, {"name": "wait"})]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "é  🍣"}}\n</tool_call>'
RICH = f"<think>\nHm, <b>.\n</think>\n\nI look. STO\n{CALL}\n{CALL} STOP"


def gathered(reply):
    """Assembles a stream's choices as a client would."""
    choices = {}
    for chunk in reply.events:
        ChatCompletionChunk.model_validate(chunk)
        for choice in chunk["choices"]:
            whole = choices.setdefault(choice["index"], blank())
            assert whole["finish"] is None
            add(whole, choice, choice["delta"])
    assert list(choices) == sorted(choices)
    return list(choices.values())


def folded(reply):
    ChatCompletion.model_validate(reply.json)
    return [add(blank(), choice, choice["message"]) for choice in reply.json["choices"]]


def blank():
    texts = {"role": "", "content": "", "reasoning": ""}
    return texts | {"calls": [], "logprobs": [], "tokens": [], "finish": None}


def add(whole, choice, delta):
    for key in ("role", "content", "reasoning"):
        whole[key] += delta.get(key) or ""
    for call in delta.get("tool_calls", ()):
        if "id" in call:
            assert call["type"] == "function"
            whole["calls"].append([call["function"]["name"], ""])
        whole["calls"][call.get("index", -1)][1] += call["function"]["arguments"]
    whole["logprobs"] += (choice["logprobs"] or {}).get("content", [])
    whole["tokens"] += choice.get("token_ids", [])
    whole["finish"] = choice["finish_reason"]
    return whole


@pytest.mark.slow
@examples(60)
@given(st.data())
def test_streamed_equals_whole_for_every_cut(data):
    api = Api()
    # Any mix of whole tokens and single bytes spells the same reply.
    places = sorted(data.draw(st.lists(st.integers(0, len(RICH)), max_size=4)))
    parts = [RICH[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
    ways = st.sampled_from([api.model.encode, api.model.spell])
    api.backend.script = [token for part in parts for token in data.draw(ways)(part)]
    fields = {
        "tools": data.draw(st.sampled_from([TOOLS, None])),
        "stop": data.draw(st.sampled_from([None, "STOP", ["é ", "zz"], "Hm,"])),
        "max_tokens": data.draw(st.integers(1, 250)),
        "n": data.draw(st.integers(1, 3)),
        "logprobs": data.draw(st.booleans()),
        "return_token_ids": True,
    }
    whole = api.chat(**fields)
    api.backend.step = data.draw(st.integers(1, 9))
    streamed = api.chat(**fields, stream=True, stream_options={"include_usage": True})
    assert gathered(streamed) == folded(whole)
    assert (streamed.events[-1]["choices"], streamed.events[-1]["usage"]) == (
        [],
        whole.json["usage"],
    )
    assert streamed.text.endswith("data: [DONE]\n\n")


def test_the_sdk_gathers_reasoning_text_calls_and_logprobs():
    api = Api().says(RICH.removesuffix(" STOP"))
    ask = {"model": NAME, "messages": user("Hi"), "tools": TOOLS, "n": 3, "logprobs": True}
    with api.sdk.chat.completions.stream(**ask) as stream:
        choices = stream.get_final_completion().choices
    for choice in choices:
        message = choice.message
        assert (message.role, message.reasoning) == ("assistant", "Hm, <b>.")
        assert (message.content, choice.finish_reason) == ("I look. STO", "tool_calls")
        assert [call.function.arguments for call in message.tool_calls] == ['{"at": "é  🍣"}'] * 2
        assert len(choice.logprobs.content) == len(api.backend.script)
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 6


@pytest.mark.parametrize(("said", "content"), [(CALL, None), ("", ""), ("<think>a", "")])
def test_content_is_null_only_beside_calls_whole_or_streamed(said, content):
    chat, ask = Api().says(said).sdk.chat.completions, {"model": NAME, "messages": user("Hi")}
    with chat.stream(**ask, tools=TOOLS) as stream:
        assert stream.get_final_completion().choices[0].message.content == content
    assert chat.create(**ask, tools=TOOLS).choices[0].message.content == content


def test_chunks_of_text_alone_are_like_any_other():
    """Text-only chunks are filled into a template, and chunks with token ids are not."""
    api = Api().says('<think>a\0"%b</think>c\0 "é\\ %d\n')
    for send in (api.chat, api.complete):
        plain, full = (send(stream=True, n=2, return_token_ids=ids).events for ids in (False, True))
        said = [choice for chunk in plain for choice in chunk["choices"]]
        expected = [
            {name: value for name, value in choice.items() if not name.endswith("token_ids")}
            for chunk in full
            for choice in chunk["choices"]
        ]
        assert len(said) > 10
        assert said == [
            c for c in expected if c.get("delta") or c.get("text") or c["finish_reason"]
        ]
        assert all(chunk.keys() == plain[0].keys() for chunk in plain)


def test_the_role_goes_with_the_first_token():
    first = Api().chat(stream=True).events[0]["choices"][0]["delta"]
    assert first["role"] == "assistant"
    assert first["content"]


def test_a_stream_gives_the_prompts_token_ids_once():
    api = Api()
    first, *rest = api.chat(stream=True, n=2, logprobs=True, return_token_ids=True).events
    assert first["prompt_token_ids"] == api.request.prompt
    assert not any("prompt_token_ids" in chunk for chunk in rest)


def test_usage_counts_up_to_the_stop_and_a_prompt_once():
    api = Api()
    api.backend.script, api.backend.step = api.model.spell("<think>ab</think>c.defgh"), 5
    usage = api.chat(stop=".", n=2).json["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(api.request.prompt), 2 * 19)
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 2 * len(">ab</think>")
    assert usage["prompt_tokens_details"]["cached_tokens"] == CACHED
    assert sorted(api.backend.generation.stopped) == [0, 1]
    assert (api.call.reply.completion_tokens, api.call.reply.cached_tokens) == (38, CACHED)


def test_every_control_reaches_the_engine():
    api = Api()
    sampling = {"seed": -7, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.1}
    others = {"min_tokens": 2, "cache_salt": "salt", "priority": -3}
    limits = {"max_tokens": 5, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 4}
    ends = {"ignore_eos": True, "stop_token_ids": [5]}
    api.chat(key="second", logit_bias={"9": -100}, **sampling, **others, **limits, **ends)
    request = api.request
    assert request.sampling == Sampling(**sampling, logit_bias={9: -100})
    assert {name: getattr(request, name) for name in others} == others
    assert (request.max_tokens, request.logprobs, request.stop_tokens) == (9, 4, (5,))
    assert request.owner == "second"
    ending = api.model.text.tokenizer.decode(request.prompt[request.stable_length :])
    assert ending == "<|im_start|>assistant\n"


def test_defaults_fill_the_context_with_a_fresh_seed():
    api = Api()
    seeds = {api.chat() and api.request.sampling.seed for _ in range(3)}
    assert len(seeds) == 3
    assert len(api.request.prompt) + api.request.max_tokens == CONTEXT
    assert api.request.stop_tokens == api.model.text.end_tokens


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({}, "ab.c"),
        ({"skip_special_tokens": False}, "a<s>b.c"),
        ({"stop": "."}, "ab"),
        ({"stop": ".", "include_stop_str_in_output": True}, "ab."),
        ({"stop_token_ids": ["."]}, "ab"),
        ({"stop_token_ids": ["."], "include_stop_str_in_output": True}, "ab."),
    ],
)
def test_what_the_text_keeps(fields, content):
    api = Api().says("a<s>b.c")
    if "stop_token_ids" in fields:
        fields = fields | {"stop_token_ids": api.model.spell(".")}
    assert api.chat(**fields).json["choices"][0]["message"]["content"] == content


def test_sentence_piece_starts_a_message_without_its_space_and_continues_with_it():
    api = Api(kind="metaspace").says(" the end")
    assert api.chat().json["choices"][0]["message"]["content"] == "the end"
    messages = [*user("Hi"), {"role": "assistant", "content": "It is"}]
    continued = api.chat(messages=messages, continue_final_message=True)
    assert continued.json["choices"][0]["message"]["content"] == " the end"
    assert api.prompt.endswith("It is")


def test_logprobs_are_finite_and_carry_bytes():
    api = Api()
    (token, _) = api.model.spell("é")
    scores = [Score(float("-inf"), [(token, float("nan"))])]
    api.backend.edit = lambda _: [[Output(0, [token], scores, Start(0, 0), "length")]]
    (entry,) = api.chat(logprobs=True, top_logprobs=1).json["choices"][0]["logprobs"]["content"]
    alternative = {"token": "\ufffd", "logprob": -9999, "bytes": [0xC3]}
    assert entry == alternative | {"top_logprobs": [alternative]}


@pytest.mark.parametrize(
    ("fields", "closed"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, True),
        ({"reasoning_effort": "high"}, False),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, True),
    ],
)
def test_reasoning_controls_reach_the_template(fields, closed):
    api = Api()
    api.chat(**fields)
    assert ("<think></think>" in api.prompt) == closed


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


@pytest.mark.parametrize(
    ("choice", "shown", "enforced"),
    [
        ("auto", True, None),
        ("none", False, None),
        ("required", True, {"look", "wait"}),
        (named("wait"), True, {"wait"}),
        (allowed("auto", "wait"), True, {"wait"}),
        (allowed("required", "look"), True, {"look"}),
    ],
)
def test_tool_choice_decides_the_prompt_and_the_grammar(choice, shown, enforced):
    api = Api()
    api.chat(tools=TOOLS, tool_choice=choice)
    assert ('"look"' in api.prompt) == shown
    grammar = api.request.grammar
    assert (grammar and {n for n in ("look", "wait") if n in grammar.source}) == enforced


def test_a_required_call_wins_over_an_output_schema():
    api = Api()
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "the-answer"}}}
    api.chat(tools=TOOLS, response_format=form)
    assert "the-answer" in api.request.grammar.source
    assert "look" in api.request.grammar.source
    api.chat(tools=TOOLS, response_format=form, tool_choice="required")
    assert "the-answer" not in api.request.grammar.source


def test_without_parallel_calls_the_first_ends_the_generation():
    api = Api().says(f"{CALL}\n{CALL}")
    (choice,) = api.chat(tools=TOOLS, parallel_tool_calls=False).json["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["message"]["content"]) == (1, None)
    assert api.backend.generation.stopped == [0]


@pytest.mark.parametrize(
    ("template", "parallel", "calls"), [("plain", None, 1), ("plain", True, 2), ("hermes", None, 2)]
)
def test_the_built_in_format_makes_one_required_call_unless_asked(template, parallel, calls):
    api = Api(template).says(f"{CALL}\n{CALL}")
    reply = api.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel)
    assert len(reply.json["choices"][0]["message"]["tool_calls"]) == calls


@pytest.mark.slow
@pytest.mark.parametrize("said", [CALL, f"{CALL}\n{CALL}", f"<think>a</think>\n{CALL}"])
def test_a_call_cut_short_leaves_no_markup_where_json_is_expected(said):
    api = Api()
    api.backend.script = api.model.spell(said)
    for limit in range(1, len(api.backend.script)):
        reply = api.chat(tools=TOOLS, response_format={"type": "json_object"}, max_tokens=limit)
        (choice,) = reply.json["choices"]
        assert (choice["message"]["content"] or "", choice["finish_reason"]) == ("", "length")


def test_a_call_that_was_cut_short_can_be_sent_back():
    api = Api().says(CALL)
    (choice,) = api.chat(tools=TOOLS, max_tokens=len(api.backend.script) - 8).json["choices"]
    assert choice["finish_reason"] == "length"
    result = {
        "role": "tool",
        "tool_call_id": choice["message"]["tool_calls"][0]["id"],
        "content": "",
    }
    assert api.chat(messages=[*user("Hi"), choice["message"], result], tools=TOOLS).status == 200


def test_unknown_nulls_are_ignored_in_echoed_history_only():
    api = Api()
    echoed = {"role": "assistant", "content": None, "next_release": None}
    assert api.chat(messages=[*user("a"), echoed, *user("b")]).status == 200
    assert refusal(api.chat(messages=[echoed | {"next_release": 1}]))["param"] == (
        "messages[0].next_release"
    )
    assert api.chat(messages=[{"role": "user", "content": "a", "tool_calls": None}]).status == 200
    assert refusal(api.chat(next_release=None))["param"] == "next_release"


def test_a_model_without_a_template_still_completes():
    api = Api(template=None)
    assert "model.chat_template" in refusal(api.chat())["message"]
    assert api.complete().status == 200
