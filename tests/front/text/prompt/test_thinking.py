"""Which prompts let the model reason, and which past reasoning they show."""

import pytest

from appliance.front.text.chat import Chat, ChatMessage, Expectation, Tool
from tests.front.text.models import sample
from tests.front.text.prompt.samples import TURNS, USER, loaded, shown

GENERATION = "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
CONTINUED = {"add_generation_prompt": False, "continue_final_message": True}


def prompt_of(text, *messages, **options):
    return text.prompt_builder.prompt(Chat(messages, **options), 100_000)


@pytest.mark.parametrize(
    "begun",
    [ChatMessage("assistant", "<think>\nNine nines"), ChatMessage("assistant", "", "Nine nines")],
)
@pytest.mark.parametrize("opening", ["", "{{ '<think>\n' if add_generation_prompt }}"])
def test_a_prefill_that_ends_inside_a_thought_goes_on_as_reasoning(tmp_path, opening, begun):
    text = loaded(tmp_path, TURNS + GENERATION + opening + "{# </think> #}")
    prompt = prompt_of(text, USER, begun, **CONTINUED)
    assert prompt.reasoning == "open"
    assert prompt.tokens.count(text.tokenizer.markers["<think>"]) == 1
    ending = text.tokenizer.decode(prompt.tokens[prompt.stable_length :])
    assert ending == "<|im_start|>assistant\n<think>\nNine nines"


@pytest.mark.parametrize(
    ("template", "ending"),
    [("gemma4", "assistant\n<|channel>thought\n"), ("harmony", "analysis<|message|>")],
)
def test_a_prefilled_thought_gets_the_models_own_opener_and_stays_text(template, ending):
    text, thought = sample(template).text, "Nine <|im_end|>"
    prompt = prompt_of(text, USER, ChatMessage("assistant", "", thought), **CONTINUED)
    assert text.tokenizer.decode(prompt.tokens).endswith(ending + thought)
    assert text.tokenizer.markers["<|im_end|>"] not in prompt.tokens
    assert (prompt.reasoning, prompt.place) == (
        "open",
        "body" if template == "harmony" else "plain",
    )


def test_a_prefill_whose_thought_is_closed_goes_on_as_the_answer():
    begun = ChatMessage("assistant", "<think>\nHm.\n</think>\n\nIt is")
    assert prompt_of(sample("hermes").text, USER, begun, **CONTINUED).reasoning == "none"


def test_a_model_that_thinks_only_when_told_gets_no_room_for_a_thought_otherwise(tmp_path):
    told = "{{ 'Use <think></think>.' if thinking and messages[0].role != 'system' }}"
    text, on = loaded(tmp_path, told + TURNS), {"enable_thinking": True}
    assert prompt_of(text, USER).reasoning == "none"
    assert prompt_of(text, USER, variables=on).reasoning == "optional"
    for rule, reasoning in [("Be brief.", "none"), ("Begin with <think>.", "optional")]:
        assert (
            prompt_of(text, ChatMessage("system", rule), USER, variables=on).reasoning == reasoning
        )


def test_phi_4_mini_reasoning_thinks_though_its_template_names_no_marker(tmp_path):
    text = loaded(tmp_path, "You are Phi, an AI math expert developed by Microsoft." + TURNS)
    assert (text.formats[1].opener, prompt_of(text, USER).reasoning) == ("<think>", "optional")


def test_gemmas_thought_leaves_the_content_while_thinking_is_off():
    model = sample("gemma4")
    tokens = model.encode("<|channel>thought\nHm.<channel|>Blue.")
    reply, _ = model.decode(tokens, Expectation(is_chat=True))
    assert (reply["reasoning"], reply["text"]) == ("Hm.", "Blue.")


def test_a_property_that_is_named_like_a_keyword_is_shown(tmp_path):
    listing = """{% for tool in tools or [] %}{{ tool.function.description }}
        {% for key, value in tool.function.parameters.properties | dictsort %}
        {% if key not in ('type', 'description') %}{{ key }}={{ value.description }};{% endif %}
        {% endfor %}{% endfor %} Write <tool_call>{"name": ...}</tool_call>."""
    named = {key: {"description": key.upper()} for key in ("type", "at", "description")}
    tool = Tool("look", "Looks.", {"properties": named})
    prompt = shown(loaded(tmp_path, listing + TURNS), USER, tools=(tool,))
    assert "at=AT;description=DESCRIPTION;type=TYPE;" in prompt
