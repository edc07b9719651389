"""Text completions, and the routes for tokens and models."""

import pytest

from tests.front.api.scripted import CONTEXT, Api, refusal, user
from tests.support.serving import NAME


def gathered(reply):
    choices = {}
    for choice in (choice for chunk in reply.events for choice in chunk["choices"]):
        whole = choices.setdefault(choice["index"], choice)
        if whole is not choice:
            whole["text"] += choice["text"]
            whole["token_ids"] += choice["token_ids"]
            whole["finish_reason"] = choice["finish_reason"]
            for key, values in (choice["logprobs"] or {}).items():
                whole["logprobs"][key] += values
    return list(choices.values())


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("max_tokens", [0, 3, 50])
@pytest.mark.parametrize("echo", [False, True])
def test_streamed_equals_whole(echo, max_tokens, step):
    api = Api().says(" é🍣 ENough END more")
    fields = {"prompt": ["One", "Two <s>"], "n": 2, "stop": "END", "logprobs": 2, "echo": echo}
    fields |= {"max_tokens": max_tokens, "return_token_ids": True}
    whole = api.complete(**fields).json["choices"]
    api.backend.step = step
    assert gathered(api.complete(**fields, stream=True)) == whole
    assert [choice["index"] for choice in whole] == [0, 1, 2, 3]
    assert [c["text"].startswith("Two <s>") for c in whole] == [False, False, echo, echo]


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_echo_scores_the_prompt_and_offsets_point_at_the_tokens(kind):
    api = Api(kind=kind).says(" the hall")
    (choice,) = api.complete(prompt="Hello the", echo=True, logprobs=1).json["choices"]
    logprobs, count = choice["logprobs"], len(api.request.prompt) + len(api.backend.script)
    assert choice["text"] == "Hello the the hall"
    assert logprobs["token_logprobs"] == [None] + [-0.5] * (count - 1)
    assert logprobs["top_logprobs"][:2] == [None, {logprobs["tokens"][1]: -0.5}]
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[2:-1]:
        assert choice["text"].startswith(token, offset)


def test_a_part_of_a_character_has_a_label_of_its_own():
    api = Api()
    api.backend.script = api.model.spell("🍣")
    tokens = api.complete(logprobs=0).json["choices"][0]["logprobs"]["tokens"]
    assert tokens == ["bytes:\\xf0", "bytes:\\x9f", "bytes:\\x8d", "bytes:\\xa3"]


def test_prompts_are_raw_text_or_tokens():
    api = Api(kind="metaspace")
    reference = api.model.reference
    api.complete(prompt="a<|im_end|>")
    assert (api.request.prompt, api.request.max_tokens) == (reference.encode("a<|im_end|>").ids, 16)
    api.complete(prompt="a", add_special_tokens=False)
    assert api.request.prompt == reference.encode("a", add_special_tokens=False).ids
    usage = api.complete(prompt=[[1, 2], [3]]).json["usage"]
    assert [request.prompt for request in api.backend.requests] == [[1, 2], [3]]
    assert usage["prompt_tokens"] == 3
    assert len({request.sampling.seed for request in api.backend.requests}) == 2


def test_markup_in_a_completion_is_just_text():
    text = "<think>a</think><tool_call>"
    assert Api().says(text).complete().json["choices"][0]["text"] == text


def test_the_default_length_gives_way_to_the_context():
    api = Api()
    api.complete(prompt=[1] * (CONTEXT - 3))
    assert api.request.max_tokens == 3
    assert api.complete(prompt=[1] * CONTEXT, max_tokens=0).status == 200


@pytest.mark.parametrize("count", [CONTEXT, 5000])
def test_an_overflow_is_worded_as_frameworks_expect(count):
    error = refusal(Api().complete(prompt=[1] * count, stream=True))
    assert error["code"] == "context_length_exceeded"
    assert error["message"] == (
        f"This model's maximum context length is {CONTEXT} tokens; "
        f"the prompt is too long ({count} tokens)."
    )


def test_tokenize_counts_what_chat_sends_and_detokenize_reads_it():
    api = Api(kind="legacy")
    tools = [{"type": "function", "function": {"name": "wait"}}]
    fields = {"messages": user("Hi"), "tools": tools, "add_special_tokens": True}
    api.chat(**fields)
    reply = api.post("/tokenize", **fields, return_token_strs=True).json
    assert reply["tokens"] == api.request.prompt
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), CONTEXT)
    assert reply["token_strs"][:2] == ["<s>", "<|im_start|>"]
    assert api.send("POST", "/detokenize", {"tokens": reply["tokens"]}).json == {
        "prompt": api.prompt
    }


def test_tokenize_counts_past_the_context():
    assert Api().send("POST", "/tokenize", {"prompt": "x" * 70_000}).json["count"] == 70_000


def test_models_lists_every_name_and_no_path():
    api = Api()
    assert [model.id for model in api.sdk.models.list()] == [NAME, "team/alias"]
    card = api.send("GET", "/v1/models/team/alias").json
    assert card.keys() == {"id", "object", "created", "owned_by", "max_model_len"}
    assert card["max_model_len"] == CONTEXT
    assert api.send("GET", "/v1/models/other").json["error"]["code"] == "model_not_found"
    assert api.complete(model="team/alias").json["model"] == "team/alias"
    assert api.complete(model="other").status == 404
