"""Harmony's and Muse's replies are parsed, both well-formed and with common mistakes."""

import json
import random

import pytest

from appliance.front.text.chat import ChatMessage, Expectation, OutputShape, Tool, ToolCall
from appliance.front.text.output_stream import reply_parser
from tests.front.text.models import EFFORT, fold, sample
from tests.front.text.parsing.messages import (
    ANALYSIS,
    FINAL,
    HARMONY,
    MUSE,
    N3,
    NEXT,
    ON,
    PREAMBLE,
    REPLIES,
    SAVED,
    SELF,
    TO_SAVE,
    USER,
    heard,
    invoke,
    prompted,
    read,
    to_tool,
)
from tests.front.text.parsing.save_tool import TOOLS

RUN = ("python", {"input": "print(1)"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.<|return|>", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}Hm.{NEXT}{TO_SAVE}{N3}<|call|>", ("Hm.", "", SAVED)),
        (f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Saving.{NEXT}{TO_SAVE}{N3}", ("Hm.", "Saving.", SAVED)),
        (f"{ANALYSIS}A{NEXT}{PREAMBLE}B{NEXT}{ANALYSIS}C{NEXT}{FINAL}D", ("A\nC", "B\nD", [])),
        (f"{TO_SAVE}{N3}<|call|><|start|>assistant{TO_SAVE}{N3}", ("", "", SAVED * 2)),
        (f" to=functions.save<|channel|>commentary json<|message|>{N3}", ("", "", SAVED)),
        (f"<|channel|>analysis to=functions.save code<|message|>\n{N3}", ("", "", SAVED)),
        (f"<|channel|>commentary to=save<|channel|>commentary<|message|>{N3}", ("", "", SAVED)),
        (f"<|channel|>commentary to=functions.save json{N3}", ("", "", SAVED)),
        (f"{TO_SAVE}{{'n': 3,}}}}", ("", "", SAVED)),
        (TO_SAVE, ("", "", [("save", {})])),
        (
            TO_SAVE + '{"text": "<|end|><|start|>"}',
            ("", "", [("save", {"text": "<|end|><|start|>"})]),
        ),
        (f"<|channel|>final <|constrain|>json<|message|>{N3}", ("", N3, [])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("", "", [RUN])),
        ("<|channel|>analysis to=python<|message|>print(1)<|call|>", ("", "", [RUN])),
        (
            f"<|channel|>commentary to=repo.tree json<|message|>{N3}",
            ("", "", [("repo.tree", {"n": 3})]),
        ),
        (
            f"<|channel|>analysis to=browser.open<|message|>{N3}",
            ("", "", [("browser.open", {"n": 3})]),
        ),
        (f"<|channel|>commentary?{NEXT}{FINAL}Yes.", ("?", "Yes.", [])),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}Hm.<|end|>assistant{FINAL}Yes.<|end|>", ("Hm.", "Yes.", [])),
        ("<|channel|>final Yes, it is.", ("", "Yes, it is.", [])),
        (f"{FINAL}Write `<|end|>` or <|channel|>.", ("", "Write `<|end|>` or <|channel|>.", [])),
        (" No header.", ("", " No header.", [])),
        (f'{TO_SAVE}{{"n": 3', None),
        (f'{TO_SAVE}{{"n": 3}}, "path": "a"}}', None),
        (f"{TO_SAVE}three", None),
    ],
)
def test_harmony(text, expected):
    assert heard("harmony", text) == expected


FILE = "<a>\n</atem:parameter> 12 \n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{SELF}Hm.{ON}{USER}Yes.<|eot|>", ("Hm.", "Yes.", [])),
        (f"{SELF}Hm.{ON}<|message|>Yes.", ("Hm.", "Yes.", [])),
        (f"{USER}Saving.{ON}{to_tool(invoke(n=3))}<|eot|>", ("", "Saving.", SAVED)),
        (to_tool(invoke(n=3)) + ON + to_tool(invoke(n=3), invoke(n=3)), ("", "", SAVED * 3)),
        (to_tool(invoke("save.save", n=3), to="save.save"), ("", "", SAVED)),
        (to_tool(invoke(text=FILE, path=12)), ("", "", [("save", {"text": FILE, "path": "12"})])),
        (f"{SELF}Set to=3, so{to_tool(invoke())}", ("Set to=3, so", "", [("save", {})])),
        (f"{SELF}{invoke()}{ON}{USER}{invoke()}", (invoke(), invoke(), [])),
        (" to=save<|message|>No call.", ("No call.", "", [])),
        (to_tool(invoke(n=3)).partition("</atem:parameter")[0], None),
        (to_tool('<atem:invoke name="save.path">a</atem:parameter>\n</atem:invoke>'), None),
    ],
)
def test_muse(text, expected):
    assert heard("muse", text) == expected


def test_with_no_tools_a_call_is_reasoning_and_a_turn_that_ends_on_it_is_not_finished():
    pieces, is_whole = read("harmony", [TO_SAVE + N3], tools=())
    assert (fold(pieces), is_whole) == ({"reasoning": N3, "text": "", "calls": []}, False)
    assert heard("harmony", f"{TO_SAVE}{N3}{NEXT}{FINAL}Yes.", tools=()) == (N3, "Yes.", [])


def test_a_plain_body_is_the_value_of_a_tools_only_string_parameter():
    tools = (Tool("save", None, {"properties": {"patch": {"type": "string"}}}),)
    assert heard("harmony", TO_SAVE + '+ "a"\n', tools=tools)[2] == [("save", {"patch": '+ "a"\n'})]
    assert heard("harmony", TO_SAVE + "+ a", tools=tools, cut=True) is None


def test_a_stop_string_counts_only_in_the_answer():
    text = f"{ANALYSIS}One. Two.{NEXT}{FINAL}Three. Four."
    assert heard("harmony", text, stops=[".", "final", "<"]) == ("One. Two.", "Three", [])
    assert heard("harmony", text, stops=["Four.!"]) == ("One. Two.", "Three. Four.", [])


def test_a_marker_inside_a_constrained_answer_is_text():
    answer = json.dumps(f"{NEXT}{TO_SAVE}")
    assert heard("harmony", FINAL + answer, shape=OutputShape({})) == ("", answer, [])


def test_text_and_arguments_are_not_held_back():
    parser = reply_parser(Expectation(tools=TOOLS, place="header"), *sample("harmony").text.formats)
    parts = [ANALYSIS, "Hm", NEXT + PREAMBLE, "So", NEXT + TO_SAVE, '{"text": "ea']
    said = ["".join(piece.text for piece in parser.push(part)) for part in parts]
    assert said == ["", "Hm", "", "So", "save", '{"text": "ea']


@pytest.mark.parametrize("template", REPLIES)
def test_a_reply_cut_at_any_token_leaks_no_markup(template):
    model, expected = sample(template), Expectation("optional", TOOLS, place="header")
    tokens = model.encode(REPLIES[template])
    for length in range(len(tokens)):
        reply, reason = model.decode(tokens[:length], expected, cut=True)
        assert reason == "length"
        assert "Hm.".startswith(reply["reasoning"])
        assert "So.".startswith(reply["text"])
        assert all(N3.startswith(arguments) for _, arguments in reply["calls"])


@pytest.mark.parametrize("template", REPLIES)
def test_spoilt_replies_parse_alike_however_they_are_cut(template):
    chooser, form = random.Random(template), sample(template).text.formats[0]
    fragments = [*form.markers, *form.end_markers, " to=", "save", "final", *'{}"<> \n']
    for _ in range(300 * EFFORT):
        text = REPLIES[template]
        for _ in range(chooser.randrange(1, 4)):
            start = chooser.randrange(len(text) + 1)
            end = start + chooser.choice([0, 0, 1, 7, 30])
            text = text[:start] + chooser.choice(["", *fragments]) + text[end:]
        place = chooser.choice(["header", "body"])
        heard(template, text, cut=chooser.random() < 0.3, stops=["o."], place=place)


QUESTION = ChatMessage("user", "Go.")


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_a_past_turn_is_rendered_as_it_would_be_read(template):
    calls = (ToolCall("a", "save", {"n": 3}), ToolCall("b", "other", {"n": 4}))
    results = [ChatMessage("tool", f"Result {n}.", call_id=n) for n in "ba"]
    turn = ChatMessage("assistant", "So.", "Hm.", calls)
    text, _ = prompted(template, QUESTION, turn, *results, tools=TOOLS)
    own = text.partition("Go.")[2].partition("<|start|>assistant")[2]
    own = own.partition("<|call|>")[0].partition("<|eot|>")[0]
    if template in HARMONY:  # one call a turn, each before its own result
        assert heard(template, own) == ("Hm.", "So.", SAVED)
        assert text.index("Result a.") < text.index("functions.other") < text.index("Result b.")
    else:
        assert heard(template, own) == ("Hm.", "So.", [*SAVED, ("other", {"n": 4})])


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_an_effort_becomes_the_nearest_that_the_model_knows(template):
    most = "high" if template in HARMONY else "xhigh"
    for effort, known in {"minimal": "low", "medium": "medium", "max": most}.items():
        text, _ = prompted(template, QUESTION, variables={"reasoning_effort": effort})
        assert f": {known}" in text


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_the_prompt_passes_over_a_thought_that_is_not_wanted(template):
    answer, empty = (FINAL, ANALYSIS + NEXT) if template in HARMONY else (USER, SELF + ON)
    for tools, ending, place in [((), answer, "body"), (TOOLS, empty, "header")]:
        text, prompt = prompted(
            template, QUESTION, tools=tools, variables={"enable_thinking": False}
        )
        assert (prompt.reasoning, prompt.place) == ("none", place)
        assert sample(template).text.tokenizer.decode(prompt.tokens[prompt.stable_length :]) == (
            "<|start|>assistant" + ending
        ), text


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_a_continued_message_is_the_answer(template):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    text, prompt = prompted(template, QUESTION, ChatMessage("assistant", "It is"), **options)
    assert text.endswith("<|message|>It is")
    assert heard(template, " to=be.", place=prompt.place) == ("", " to=be.", [])


@pytest.mark.parametrize("template", HARMONY + MUSE)
def test_markers_in_a_past_turn_stay_text(template):
    def markers_with(text):
        turn = ChatMessage("assistant", text, text, (ToolCall("a", "save", {"text": text}),))
        messages = (ChatMessage("user", text), turn, ChatMessage("tool", text, call_id="a"))
        tokens = prompted(template, *messages, tools=(Tool("save", text, {}),))[1].tokens
        return [token for token in tokens if token in sample(template).text.tokenizer.special]

    assert markers_with("".join(REPLIES.values())) == markers_with("plain")
