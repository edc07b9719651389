"""Chats become the prompts that transformers makes, whatever clients put in them."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from appliance.errors import ConfigError
from appliance.front.text.chat import Chat, ChatMessage, Tool, ToolCall, tool_description
from appliance.front.text.errors import InputError
from appliance.front.text.grammar.json_schema.unfolding import unfolded
from tests.front.text.models import TEMPLATES, examples, sample
from tests.front.text.prompt.samples import TOOL, USER, load


def prompt(model, *messages, **options):
    return model.text.prompt_builder.prompt(Chat(messages, **options), 100_000)


def shown(model, *messages, **options):
    return model.text.tokenizer.decode(prompt(model, *messages, **options).tokens)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "metaspace", "legacy"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_tokens_are_those_of_transformers(template, kind):
    model = sample(template, kind)
    reference = PreTrainedTokenizerFast(
        tokenizer_object=model.reference, bos_token="<s>", eos_token="</s>"
    )
    turns = [("user", " the <table> café"), ("assistant", "Hello 🍣"), ("user", "Well?\n")]
    tools = () if TEMPLATES[template] == "builtin" else (TOOL,)
    expected = reference.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        tools=[tool_description(tool) for tool in tools] or None,
        chat_template=(model.folder / "chat_template.jinja").read_text(),
        add_generation_prompt=True,
    )
    assert (
        prompt(model, *(ChatMessage(*t) for t in turns), tools=tools).tokens
        == expected["input_ids"]
    )


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_marker_text_stays_text_wherever_it_is(template, kind):
    model = sample(template, kind)
    markers = model.text.tokenizer.markers

    def markers_with(text, key):
        schema = {"type": "object", "properties": {text: {"type": "string", key: text}}, key: text}
        call = ToolCall("call_1", text, {text: text})
        tokens = prompt(
            model,
            ChatMessage("system", text),
            ChatMessage("user", text, name=text),
            ChatMessage("assistant", text, text, (call,)),
            ChatMessage("tool", text, call_id="call_1"),
            tools=(Tool("look", text, schema),),
            variables={"reasoning_effort": text},
        ).tokens
        return Counter(token for token in tokens if token in markers.values())

    # Some templates put brackets around keys, or cut "/think" out of the system prompt.
    hostile = "".join(markers).replace("</think>", "") + "<|im_/no_thinkend|>"
    assert markers_with(hostile, "|im_end|") == markers_with("plain /no_think", "key")
    assert markers_with("a</think>b", "think") == markers_with("a/think", "key")
    assert "".join(markers) in shown(model, ChatMessage("user", "".join(markers)))


def conversations():
    def numbered(kinds):
        messages = []
        for i, kind in enumerate(kinds):
            if kind != "calls":
                messages.append(
                    ChatMessage(kind, f"text{i}.", call_id="unknown" * (kind == "tool"))
                )
                continue
            calls = tuple(ToolCall(f"call_{i}{n}", "look", {"at": f"place{i}{n}."}) for n in "ab")
            messages.append(ChatMessage("assistant", calls=calls))
            messages += [
                ChatMessage("tool", f"result{call.id}.", call_id=call.id) for call in calls
            ]
        return messages

    kinds = st.sampled_from(["system", "user", "assistant", "calls", "tool"])
    return st.lists(kinds, min_size=1, max_size=6).map(numbered)


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
@examples(40)
@given(conversations())
def test_any_order_of_roles_renders_and_loses_nothing(template, messages):
    text = shown(sample(template), *messages, tools=(TOOL,))
    said = [message.content for message in messages]
    said += [call.arguments["at"] for message in messages for call in message.calls]
    assert [part for part in [*said, "Looks."] if part not in text] == []


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_stable_part_is_all_but_the_generation_prompt(template, thinking):
    model, variables = sample(template), {"enable_thinking": thinking}
    whole = prompt(model, USER, variables=variables)
    without = prompt(model, USER, variables=variables, add_generation_prompt=False)
    assert whole.tokens[: whole.stable_length] == without.tokens


@pytest.mark.parametrize(
    ("template", "thinking", "state"),
    [
        ("hermes", True, "optional"),
        ("hermes", False, "none"),
        ("qwen_xml", True, "open"),
        ("qwen_xml", False, "none"),
        ("gemma4", True, "optional"),
        ("gemma4", False, "none"),
        ("llama3", True, "none"),
        ("Qwen3.5-4B", True, "open"),
        ("Qwen-Qwen3-0.6B", False, "none"),
        ("google-gemma-4-31B-it", True, "optional"),
    ],
)
def test_the_prompts_end_says_where_the_reply_starts(template, thinking, state):
    assert (
        prompt(sample(template), USER, variables={"enable_thinking": thinking}).reasoning == state
    )


def test_a_final_message_can_be_continued():
    options = {"add_generation_prompt": False, "continue_final_message": True}
    text = shown(sample(), USER, ChatMessage("assistant", "It is"), **options)
    assert text.endswith("<|im_start|>assistant\nIt is")


def test_a_templates_refusal_is_quoted_with_its_markers(tmp_path):
    source = "{{ raise_exception('no <s> here') if messages[0].content == 'Hello' }}"
    source += "{{ messages[0].content }}"
    text = load(tmp_path, files={"chat_template.jinja": source})
    with pytest.raises(InputError, match="no <s> here"):
        text.prompt_builder.prompt(Chat((USER,)), 100)


def test_defaults_come_from_the_checkpoint_and_the_operator(tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "eos_token_id": 7}
    files = {"generation_config.json": generation}
    text = load(tmp_path, files=files, template_defaults={"enable_thinking": False})
    sampling = text.generation.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 1)
    assert text.end_tokens == (7, text.tokenizer.markers["</s>"])
    assert text.prompt_builder.prompt(Chat((USER,)), 100).reasoning == "none"
    asked = Chat((USER,), variables={"enable_thinking": True})
    assert text.prompt_builder.prompt(asked, 100).reasoning == "optional"


def test_settings_of_the_checkpoint_that_have_no_effect_are_a_warning(tmp_path):
    generation = {"num_beams": 1, "bad_words_ids": [[7]], "min_length": 0, "typical_p": 0.9}
    text = load(tmp_path, files={"generation_config.json": generation})
    assert dict(text.describe_formats())["warning"].endswith(": typical_p, bad_words_ids")


def test_a_named_template_for_tools_is_used_for_them(tmp_path):
    for_tools = (sample().folder / "chat_template.jinja").read_text()
    named = [
        {"name": "default", "template": "{{ messages[-1].content }}!"},
        {"name": "tool_use", "template": for_tools},
    ]
    text = load(tmp_path, None, {"tokenizer_config.json": {"chat_template": named}})
    assert text.prompt_builder.dialect.native_tools
    assert text.tokenizer.decode(text.prompt_builder.prompt(Chat((USER,)), 100).tokens) == "Hello!"


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_model_is_shown_nested_optional_and_recursive_parameters(template):
    node = {"label": {"enum": ["quince"]}, "below": {"$ref": "#/$defs/Node"}}
    properties = {
        "tree": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
        "marks": {"type": ["array", "null"], "items": {"allOf": [{"$ref": "#/$defs/Mark"}]}},
        "kind": {"const": "damson"},
    }
    definitions = {"Node": {"type": "object", "properties": node}, "Mark": {"const": "medlar"}}
    tool = Tool("plant", "", {"type": "object", "properties": properties, "$defs": definitions})
    text = shown(sample(template, "bytes"), USER, tools=(tool,))
    assert [word for word in ("below", "quince", "medlar", "damson") if word not in text] == []


def test_references_unfold_in_place_and_within_a_bound():
    def unfold(schema):
        return unfolded((Tool("t", None, schema),))[0].parameters["properties"]

    word = {"type": "string", "description": "Theirs."}
    optional = {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}], "description": "Ours."}
    union, broken = {"type": ["string", "integer"]}, {"$ref": "#/nowhere"}
    assert unfold(
        {"properties": {"a": optional, "b": union, "c": broken}, "$defs": {"word": word}}
    ) == {"a": {**word, "description": "Ours.", "nullable": True}, "b": union, "c": broken}

    doubling = {
        str(level): {"properties": {key: {"$ref": f"#/$defs/{level + 1}"} for key in "abcd"}}
        for level in range(30)
    }
    with pytest.raises(InputError, match="unfold to more than"):
        unfold({"$ref": "#/$defs/0", "$defs": doubling})


def test_the_operator_may_choose_the_built_in_prompt(tmp_path):
    text = load(tmp_path, "qwen_xml", tool_format="builtin")
    tokens = text.prompt_builder.prompt(Chat((USER,), (TOOL,)), 10_000).tokens
    assert "You can call these functions" in text.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"files": {"tokenizer.json": "{"}}, "tokenizer.json"),
        ({"files": {"generation_config.json": "[]"}}, "generation_config.json"),
        ({"files": {"generation_config.json": {"top_p": 7}}}, "top_p"),
        ({"files": {"generation_config.json": {"eos_token_id": "2"}}}, "eos_token_id"),
        ({"files": {"generation_config.json": {"suppress_tokens": 7}}}, "suppress_tokens"),
        ({"files": {"generation_config.json": {"suppress_tokens": [*range(999)]}}}, "every token"),
        ({"files": {"tokenizer_config.json": {"added_tokens_decoder": {"a": 1}}}}, "added_tokens"),
        ({"files": {"chat_template.jinja": "{% if %}"}}, "chat template"),
        ({"files": {"chat_template.jinja": "{{ ''.__class__.__mro__ }}"}}, "chat template"),
        ({"chat_template": "/absent/chat.jinja"}, "/absent/chat.jinja"),
        ({"template_defaults": {"messages": "x"}}, "template_defaults"),
        ({"template": "plain", "tool_format": "gemma4"}, "tool_format"),
    ],
)
def test_what_cannot_be_served_is_named_at_the_start(tmp_path, options, named):
    with pytest.raises(ConfigError, match=named):
        load(tmp_path, **options)
