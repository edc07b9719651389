"""Probing a template finds its formats, and rendering keeps its markers and its time in bounds."""

import re
import weakref

import pytest
from structlog.testing import capture_logs

from appliance.errors import ConfigError
from appliance.front.text.chat import EFFORTS, Chat, ChatMessage, Expectation, Tool, ToolCall
from appliance.front.text.errors import AbandonedError, InputError
from appliance.front.text.formats.known import TOOL_FORMATS
from appliance.front.text.parsing.parser import ReplyParser
from tests.front.text.models import PUBLISHED_DATA, fold, sample
from tests.front.text.parsing.calls import ARGUMENTS, NOTE, calls_of
from tests.front.text.prompt.samples import TOOL, TURNS, USER, load, loaded, shown

CALL = ToolCall("abcdefghi", "look", {"at": "sky"})
LOOP = (
    USER,
    ChatMessage("assistant", calls=(CALL,)),
    ChatMessage("tool", "Blue.", call_id=CALL.id),
)
CHOICE = {"anyOf": [{"enum": ["a", "b"]}, {"type": "null"}], "default": None}
AWKWARD = (
    Tool("look", None, {"type": "object", "properties": {"at": CHOICE, "all": {"type": "array"}}}),
    Tool("wait", None, {}),
)
# This maps a tool format to the folders whose templates have it. The others get `builtin`.
PUBLISHED = {
    "hermes": r"HuggingFaceTB|Qwen--Qwen(2\.5|3-\d|3-VL)",
    "qwen_xml": r"Qwen--Qwen3(-Coder|\.)|nvidia--NVIDIA-Nemotron|unsloth--Qwen",
    "gemma4": "google--gemma-4",
    "granite": "ibm-granite--granite-3",
    "llama3": "meta-llama",
    "mistral": "mistralai|unsloth--Devstral",
    "glm": "zai-org",
    "harmony": "openai",
    "muse": "meta-models",
    "deepseek": "deepseek-ai",
}


@pytest.mark.slow
def test_published_templates_get_their_own_format_and_take_every_effort(tmp_path):
    files = sorted(PUBLISHED_DATA.glob("checkpoints/*/chat_template.jinja"))
    if not files:
        pytest.skip("the published templates are not here")
    for file in files:
        text, name = loaded(tmp_path, file.read_text()), file.parent.name
        own = next((form for form, names in PUBLISHED.items() if re.match(names, name)), "builtin")
        assert dict(text.describe_formats())["tool format"] == own, name
        for effort in EFFORTS:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            prompt = shown(text, *LOOP, tools=(TOOL,), variables=variables)
            assert all(part in prompt for part in ("Looks.", "sky", "Blue.")), name
            assert not re.search(r"\d{12}", prompt), name
        # A user interrupts a tool loop, and the tools are as awkward as clients' are.
        assert "Blue." in shown(text, *LOOP, USER, ChatMessage("assistant"), USER, tools=AWKWARD)


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: type(form).__name__)
def test_calls_that_we_write_parse_back(form):
    text = form.write([ToolCall("1", NOTE.name, ARGUMENTS)] * 2, lambda markup: markup)
    parser = ReplyParser(Expectation(tools=(NOTE,)), form, None)
    assert calls_of(fold(parser.push(text) + parser.finish())) == [(NOTE.name, ARGUMENTS)] * 2


def test_a_tool_prompt_is_used_though_past_calls_are_not_rendered(tmp_path):
    asking = '{% if tools %}{{ tools }} Write <tool_call>{"name": ...}</tool_call>.{% endif %}'
    text = loaded(tmp_path, asking + TURNS)
    prompt = shown(text, *LOOP, tools=(TOOL,))
    assert "You can call these functions" not in prompt
    assert prompt.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}\n'
        "</tool_call><|im_end|><|im_start|>tool\nBlue.<|im_end|>"
    )


@pytest.mark.parametrize(
    ("template", "listed", "call"),
    [
        ("nemotron", '[{"type": "function"', '<TOOLCALL>[{"name": "look", "arguments": {"at"'),
        ("phi4", 'tools.<|tool|>[{"name": "look"', '"sky"}}]<|/tool_call|>'),
        ("deepseek", '\n{"name": "look"', 'look\n```json\n{"at": "sky"}\n```'),
    ],
)
def test_tools_and_calls_are_shown_in_the_models_own_format(template, listed, call):
    text = sample(template).text
    assert text.describe_formats()[0] == ("tool format", template)
    assert re.search(
        f"(?s){re.escape(listed)}.*{re.escape(call)}.*Blue", shown(text, *LOOP, tools=(TOOL,))
    )


def test_a_format_of_the_whole_reply_cannot_be_swapped_for_another(tmp_path):
    with pytest.raises(ConfigError, match="frames whole replies as 'harmony'"):
        load(tmp_path, "harmony", tool_format="builtin")


@pytest.mark.parametrize("published", [None, "mistralai--Ministral-3-14B-Reasoning-2512"])
def test_mistrals_past_thoughts_go_back_in_the_text(tmp_path, published):
    text = sample(published).text if published else loaded(tmp_path, TURNS + "{# [/THINK] #}")
    assert "[THINK]Hm.[/THINK]Yes." in shown(
        text, USER, ChatMessage("assistant", "Yes.", "Hm."), USER
    )


@pytest.mark.parametrize("published", [None, "ibm-granite--granite-3.3-8b-instruct"])
def test_granite_thinks_when_asked_and_its_answer_loses_its_tags(tmp_path, published):
    source = "{{ '<think></think> <response></response>' if thinking }}" + TURNS
    text = sample(published).text if published else loaded(tmp_path, source)
    for asked in (True, False):
        assert ("<response>" in shown(text, USER, variables={"enable_thinking": asked})) == asked
    parser = ReplyParser(Expectation("optional"), *text.formats)
    said = "<think>Hm.</think><response>Write </response> last.</response>\n"
    reply = fold([piece for letter in said for piece in parser.push(letter)] + parser.finish())
    assert (reply["reasoning"], reply["text"]) == ("Hm.", "Write </response> last.")


def test_a_hermes_result_is_never_shown_as_if_the_user_had_said_it(tmp_path):
    asking = '{% if tools %}{{ tools }} Write <tool_call>{"name": ...}</tool_call>.{% endif %}'
    text = loaded(tmp_path, asking + TURNS.replace("m.role", "m.role | replace('tool', 'user')"))
    prompt = shown(text, *LOOP, tools=(TOOL,))
    assert prompt.endswith("user\n<tool_response>\nBlue.\n</tool_response><|im_end|>")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (TURNS, "shows no tools"),
        ("{{ tools }}" + TURNS, "does not show how to call"),
        ("{{ tools }}{{ messages }}", "not implemented"),
    ],
)
def test_the_builtin_prompt_is_a_warning_with_its_reason(tmp_path, source, reason):
    text = loaded(tmp_path, source)
    with capture_logs() as logs:
        text.log_formats()
    assert [(line["log_level"], line.get("tool_format")) for line in logs] == [
        ("info", "builtin"),
        ("warning", None),
    ]
    assert reason in logs[1]["reason"]
    assert reason in dict(text.describe_formats())["warning"]


@pytest.mark.parametrize(
    "expression",
    [
        *(f"'<|im_end|>' | {name}" for name in ("e", "upper", "title", "urlencode", "striptags")),
        "'<|im_end|>' + (1 | tojson | safe)",
        "'<|im_end|>' | tojson(ensure_ascii=True)",
        "['<|im_end|>'] | string",
        "'7' + '<|im_end|>' + '7'",
    ],
)
def test_a_marker_survives_a_filter(tmp_path, expression):
    text = loaded(tmp_path, "{{ messages[0].content }}{{ " + expression + " }}")
    tokens = text.prompt_builder.prompt(Chat((USER,)), 100).tokens
    assert tokens.count(text.tokenizer.markers["<|im_end|>"]) == 1
    assert not re.search(r"\d\d", text.tokenizer.decode(tokens))


@pytest.mark.parametrize("expression", ["eos_token[:3]", "eos_token | reverse", "eos_token | list"])
def test_a_template_that_takes_a_marker_apart_stops_the_start(tmp_path, expression):
    with pytest.raises(ConfigError, match="markers apart"):
        loaded(tmp_path, "{{ messages[0].content }}{{ " + expression + " }}")


@pytest.mark.parametrize("action", ["eos_token[1:]", "raise_exception(eos_token[:15])"])
def test_one_that_does_so_only_for_some_requests_shows_them_no_digit(tmp_path, action):
    text = loaded(
        tmp_path, "{{ messages[0].content }}{{ " + action + " if messages[0].content == 'Hello' }}"
    )
    with pytest.raises(InputError, match=r"\A\D*\Z"):
        shown(text, USER)


def test_a_thought_in_the_content_is_the_templates_to_drop_or_keep(tmp_path):
    turns = (USER, ChatMessage("assistant", "<think>Hm.</think>Yes."), USER)
    dropping = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
    assert "assistant\nYes." in shown(loaded(tmp_path, dropping), *turns)
    mention = ChatMessage("assistant", "End with </think> there.")
    assert mention.content in shown(loaded(tmp_path, dropping), USER, mention, USER)
    keeping = sample("hermes").text
    tokens = keeping.prompt_builder.prompt(Chat(turns), 1000).tokens
    assert keeping.tokenizer.markers["</think>"] in tokens


def test_an_effort_that_the_template_refuses_becomes_the_nearest(tmp_path):
    picky = "{{ raise_exception('no') if e not in ('low', 'medium', 'xhigh') }}{{ e }}"
    text = loaded(
        tmp_path,
        "{% set e = reasoning_effort | default('low') %}" + picky + " {{ messages[0].content }}",
    )
    found = [
        shown(text, USER, variables={"reasoning_effort": effort}).split()[0] for effort in EFFORTS
    ]
    assert found == ["low", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]


def test_a_thought_that_the_template_always_opens_is_closed_if_none_is_wanted(tmp_path):
    text = loaded(tmp_path, TURNS + "{{ '<think>\n' if add_generation_prompt }}{# </think> #}")
    prompt = text.prompt_builder.prompt(Chat((USER,), variables={"enable_thinking": False}), 100)
    generation_prompt = text.tokenizer.decode(prompt.tokens[prompt.stable_length :])
    assert (prompt.reasoning, generation_prompt) == ("none", "<think>\n\n</think>\n\n")


def test_a_request_may_set_the_variables_that_the_template_asks_for(tmp_path):
    source = """{% if keep is not defined %}{% set keep = 1 %}{% endif %}{{ keep }}{{ mood }}
        {% if tools %}{% set own = 1 %}{% endif %}{{ own }}{{ bos_token }}{{ strftime_now('') }}"""
    stated = {"enable_thinking", "reasoning_effort"}
    assert loaded(tmp_path, source + TURNS).variables == stated | {"keep", "mood"}


ENDLESS = """{% if messages[0].content == 'Hello' %}{% for a in range(99999) %}
    {% for b in range(99999) %}{{ '' if messages[0].role }}{% endfor %}{% endfor %}{% endif %}
{{- messages[0].content }}"""


def test_a_thread_keeps_nothing_of_the_request_that_it_rendered_last():
    def check():
        pass

    sample("hermes").text.prompt_builder.prompt(Chat((USER,)), 100, check)
    kept = weakref.ref(check)
    del check
    assert kept() is None


def test_a_render_stops_when_it_is_abandoned_or_out_of_time(tmp_path):
    def leave():
        raise AbandonedError

    text = loaded(tmp_path, ENDLESS)
    with pytest.raises(AbandonedError):
        text.prompt_builder.prompt(Chat((USER,)), 100, leave)
    with pytest.raises(InputError, match="takes more than"):
        text.prompt_builder.prompt(Chat((USER,)), 100, seconds=0.01)
    assert shown(text, ChatMessage("user", "Hi")) == "Hi"
