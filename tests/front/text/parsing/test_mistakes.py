"""Unambiguous mistakes in tool calls are repaired, and no other is passed off as a call."""

import json

import pytest
from msgspec.structs import replace

from appliance.front.text.chat import Expectation
from appliance.front.text.parsing.parser import ReplyParser
from appliance.front.text.stops import StringMatcher
from tests.front.text.models import fold, sample
from tests.front.text.parsing.save_tool import TOOLS


def heard(template, text, reasoning="none", *, cut=False, tools=TOOLS):
    """Parses a reply whole and by characters. Returns it, and whether its calls are complete."""
    results = []
    for cuts in ([text], text):
        expected = Expectation(reasoning, tools, is_chat=True)
        parser = ReplyParser(expected, *sample(template).text.formats)
        pieces = [piece for part in cuts for piece in parser.push(part)] + parser.finish(cut=cut)
        results.append((fold(pieces), not parser.in_call))
    assert results[0] == results[1]
    return results[0]


def hermes(arguments):
    return f'<tool_call>\n{{"name": "save", "arguments": {arguments}}}\n</tool_call>'


def xml(*parameters):
    return f"<tool_call>\n<function=save>\n{''.join(parameters)}</function>\n</tool_call>"


def closed(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def unclosed(key, value):
    return f"<parameter={key}>\n{value}\n"


def gemma(arguments):
    return f"<|tool_call>call:save{arguments}<tool_call|>"


def glm(body):
    """Square brackets stand for the tags around a key, and round ones for those around a value."""
    tags = {"[": "<arg_key>", "]": "</arg_key>", "(": "<arg_value>", ")": "</arg_value>"}
    return f"<tool_call>{body.translate(str.maketrans(tags))}</tool_call>"


GLM_SLIPS = """save[path]](a)[n](1) save[[path](a)[n](1) save[path]((a)[n](1) save[path](a))[n](1))
save[path]a)[n]1) save[path(a)[n(1) save[path)(a)[n](1) save[path](a][n](1] save[path](a)n](1)
savepath](a)[n](1) save<tool_call>path](a)[n](1) save)[path](a)[n](1) save[path](a[n](1"""
FILES = [
    "<job>\n  <parameter>7</parameter>\n</job>",
    "<function>\n<parameter>7</parameter>\n</function>",
    "<function>\n<parameter name='a'>\n7\n</parameter>\n</function>\nmore",
    "<parameter>1</parameter>\n<parameter>2</parameter>",
    "It ends in </parameter>",
    "Write <parameter=path> first, and </function> last.",
    "a\n</function>\nb\n</tool_call>\nc",
    "<text>\nhi\n</text>",
    f"For example:\n{xml(closed('path', 'b.txt'))}\nThat is all.",
]
LISTED = '[{"name": "save", "arguments": {"n": 1}}]'
REVERSED = '{"arguments": {"n": 1}, "name": "save"}'
READ = [
    *((template, LISTED, [{"n": 1}]) for template in ("granite", "phi4")),
    ("granite", f"<function_call>{LISTED}", [{"n": 1}]),
    ("granite", f"<tool_call>[{REVERSED}, {REVERSED}]", [{"n": 1}] * 2),
    ("hermes", hermes('{"n": 1}, "arguments": {"n": 1}'), [{"n": 1}]),
    ("granite", f"[{REVERSED}]", [{"n": 1}]),
    *((template, REVERSED, [{"n": 1}]) for template in ("hermes", "llama3")),
    ("granite", "<|tool_call|>[]", []),
    ("granite", "<tool_call> []", []),
    ("mistral", "[TOOL_CALLS] []", []),
    ("nemotron", "<TOOLCALL>[]</TOOLCALL>", []),
    ("phi4", f"<|tool_call|>{LISTED[1:-1]}<|/tool_call|>", [{"n": 1}]),
    *(
        ("qwen_xml", xml(*order), [{"text": file, "n": 1}])
        for file in FILES
        for order in [
            (closed("text", file), closed("n", 1)),
            (closed("n", 1), closed("text", file)),
        ]
    ),
    ("qwen_xml", xml(unclosed("path", "a")), [{"path": "a"}]),
    ("qwen_xml", xml(unclosed("path", "a"), closed("n", 1)), [{"path": "a", "n": 1}]),
    ("qwen_xml", xml(unclosed("n", 1), unclosed("path", "a")), [{"n": 1, "path": "a"}]),
    ("qwen_xml", xml(unclosed("n", 1)) + "\n" + xml(unclosed("n", 2)), [{"n": 1}, {"n": 2}]),
    ("qwen_xml", xml("<parameter=path>a<parameter=n>1</parameter>"), [{"path": "a", "n": 1}]),
    ("qwen_xml", xml(unclosed("path", "a\n</path>"), closed("n", 1)), [{"path": "a", "n": 1}]),
    ("qwen_xml", xml(closed("path", "a"), closed("new", 1)), [{"path": "a", "new": 1}]),
    ("qwen_xml", xml(closed('"n"', 1)), [{"n": 1}]),
    ("qwen_xml", xml(closed("tags", "['a', True]")), [{"tags": ["a", True]}]),
    ("qwen_xml", xml(closed("n", 1)).removeprefix("<tool_call>\n"), [{"n": 1}]),
    ("qwen_xml", xml(closed("n", 1)).replace("</function>", ""), [{"n": 1}]),
    ("qwen_xml", xml(closed("n", 1), "</function>\n<function=save>\n"), [{"n": 1}, {}]),
    ("glm", "<tool_call>save<arg_key>n</arg_key><arg_value>1</tool_call>", [{"n": 1}]),
    (
        "hermes",
        hermes('{"text": "a\nb\t\\d \\\' \\u00e9 \\users"}'),
        [{"text": "a\nb\t\\d \\' é \\users"}],
    ),
    (
        "hermes",
        hermes("{'text': 'a \"b\"', n: 1, 'opt': None,}"),
        [{"text": 'a "b"', "n": 1, "opt": None}],
    ),
    ("hermes", hermes('{"tags": [1, 2, ], }'), [{"tags": [1, 2]}]),
    ("hermes", hermes('{"n": 1}}'), [{"n": 1}]),
    ("hermes", hermes('{"n": 1'), [{"n": 1}]),
    ("hermes", hermes('{"n": 1}, "path": "a"'), [{"n": 1, "path": "a"}]),
    ("hermes", '<tool_call>{"name": "save", "n": 1}</tool_call>', [{"n": 1}]),
    ("hermes", hermes('{"n": 1}}\n{"name": "save", "arguments": {"n": 2}'), [{"n": 1}, {"n": 2}]),
    ("hermes", '<tool_call>[{"name": "save", "arguments": {}}]</tool_call>', [{}]),
    ("hermes", hermes('{"n": 1}').removeprefix("<tool_call>\n"), [{"n": 1}]),
    ("llama3", '{"name": "save", "parameters": {"opt": {"a": True}}}', [{"opt": {"a": True}}]),
    ("mistral", '[TOOL_CALLS]{"name": "save", "arguments": {"n": 1}}', [{"n": 1}]),
    ("mistral_args", '[TOOL_CALLS]save{"n": 1}', [{"n": 1}]),
    ("gemma4", gemma('{opt:{"mode": "a, b"},n:2}'), [{"opt": {"mode": "a, b"}, "n": 2}]),
    (
        "gemma4",
        gemma("{path:'a}, b',tags:[\"\\\"\",'c']}"),
        [{"path": "a}, b", "tags": ['"', "c"]}],
    ),
    ("gemma4", gemma('{text:<|"|>"a", \\n<|"|>}'), [{"text": '"a", \\n'}]),
    ("gemma4", gemma("{n:1}").removeprefix("<|tool_call>"), [{"n": 1}]),
    *(("gemma4", gemma("{n:1}").replace("call:", slip), [{"n": 1}]) for slip in (":", "", "- ")),
    ("gemma4", gemma('(path:<|"|>a (b)<|"|>,n:1)'), [{"path": "a (b)", "n": 1}]),
    ("gemma4", gemma('(path="a", opt={b:[1]}, n=1)'), [{"path": "a", "opt": {"b": [1]}, "n": 1}]),
    ("gemma4", gemma("({n:1})") + gemma("()") + gemma(""), [{"n": 1}, {}, {}]),
    ("gemma4", "call:save(n=1)", [{"n": 1}]),
    ("gemma4", gemma("{n:1}}}<tool_call|>"), [{"n": 1}]),
    ("gemma4", f"<|tool_call>{REVERSED}<tool_call|>", [{"n": 1}]),
    (
        "hermes",
        hermes(r"""{"text": "s/\'/x/", 'path': 'it\'s'}"""),
        [{"text": "s/\\'/x/", "path": "it's"}],
    ),
    *(("glm", glm(slip), [{"path": "a", "n": 1}]) for slip in GLM_SLIPS.split()),
    *(("glm", glm(slip), [{}]) for slip in ("save)", "save]", "save\n)\n")),
    ("glm", glm("save\npath]\n(a)\nn]\n(1)\n"), [{"path": "a", "n": 1}]),
    (
        "glm",
        glm("save[path]()[text](a ] b ) c)"),
        [{"path": "", "text": "a </arg_key> b </arg_value> c"}],
    ),
    ("glm", glm("save[n](1)").removesuffix("</tool_call>"), [{"n": 1}]),
    ("glm", glm('save{"n": 1}'), [{"n": 1}]),
    *((template, hermes('{"n": 1}'), [{"n": 1}]) for template in ("glm", "qwen_xml")),
    ("qwen_xml", xml('{"n": 1}\n'), [{"n": 1}]),
    (
        "qwen_xml",
        xml(closed("path", "a"), "</parameter>\n", closed("n", 1)),
        [{"path": "a", "n": 1}],
    ),
    ("qwen_xml", xml(closed("n", 1), "</function>\n"), [{"n": 1}]),
    ("qwen_xml", xml(closed("n", 1)).replace("=save>", '="save">'), [{"n": 1}]),
    ("qwen_xml", xml(closed("n", 1)).replace("=save>", "=save"), [{"n": 1}]),
    *(
        (template, before + call + after, [{"n": 1}])
        for template, call in [
            ("hermes", hermes('{"n": 1}')),
            ("qwen_xml", xml(closed("n", 1))),
            ("glm", glm("save[n](1)")),
        ]
        for before, after in [("<tool_call>\n", ""), ("", "\n</tool_call>"), ("", "\n<tool_call>")]
    ),
    ("mistral", f"[TOOL_CALLS]{LISTED}]", [{"n": 1}]),
    ("mistral_args", '[TOOL_CALLS]save[ARGS]{"n": 1}}', [{"n": 1}]),
]
BROKEN = [
    ("qwen_xml", xml(closed("n", 1), closed("n", 2))),
    ("qwen_xml", xml(unclosed("path", "a"), closed("new", 1))),
    ("qwen_xml", xml(closed("path", "a"), "Now the other.\n", closed("n", 1))),
    ("qwen_xml", xml(closed("text", f"See:\n{closed('path', 'b')}and so on."))),
    ("qwen_xml", xml(unclosed("path", "a"), xml(closed("n", 1))).rpartition("</function>")[0]),
    ("qwen_xml", xml(closed("path", "a"), "<parameter=text\nb\n</parameter>\n")),
    ("hermes", hermes('{"text": "say "hi" now"}')),
    ("hermes", hermes('{"n": 1 "path": "a"}')),
    ("hermes", hermes('{"n": 1, "n": 2}')),
    ("hermes", hermes('{"n": 1 + 2}')),
    ("hermes", hermes('{"n": NaN}')),
    ("hermes", hermes('{"tags": [1, 2}')),
    ("hermes", hermes('{"opt": {"a": [1')),
    ("hermes", hermes('{"text": "never closed}')),
    ("hermes", hermes('{"n": 1}{"n": 2}')),
    ("hermes", hermes('{"n": 1}, "name": "save", "arguments": {"n": 2}')),
    ("hermes", hermes('{"n": 1}, "arguments": {"n": 2}')),
    ("hermes", hermes("[1]")),
    ("hermes", hermes('"{\\"n\\": "')),
    ("mistral_args", '[TOOL_CALLS]save[ARGS]{"n": 1}, "path": "a"}'),
    ("gemma4", gemma("{text:hello, world}")),
    ("gemma4", gemma('{text:<|"|>a<|"|>b<|"|>}')),
    ("gemma4", gemma("{opt:{a:1}},n:2}")),
    ("gemma4", gemma("{n:1")),
]


@pytest.mark.parametrize(("template", "text", "arguments"), READ)
def test_a_plain_slip_is_read(template, text, arguments):
    reply, is_whole = heard(template, text)
    assert [json.loads(found) for _, found in reply["calls"]] == arguments
    assert (reply["text"], is_whole) == ("", True)


@pytest.mark.parametrize(("template", "text"), BROKEN)
def test_a_broken_call_is_not_whole_and_its_arguments_are_no_json(template, text):
    reply, is_whole = heard(template, text)
    ((_, arguments),) = reply["calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    assert (reply["text"], is_whole) == ("", False)
    model = sample(template)
    assert model.decode(model.encode(text), Expectation(tools=TOOLS))[1] == "length"


def test_a_value_that_the_token_limit_cuts_at_a_tag_is_not_whole():
    text = "<tool_call>\n<function=save>\n<parameter=text>\na\n</function>"
    assert [heard("qwen_xml", text, cut=cut)[1] for cut in (False, True)] == [True, False]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen_xml", "Write <function=other> or <function= for that."),
        ("qwen_xml", "It ends in <function=sa"),
        ("hermes", '{"name": "Bob", "arguments": {}}'),
        ("hermes", '{"arguments": {}, "name": "Bob"}'),
        ("granite", "[]"),
        ("granite", "Write <tool_call> first."),
        ("gemma4", "call:me{later}"),
    ],
)
def test_text_that_only_looks_like_a_call_with_no_opener_stays_text(template, text):
    assert heard(template, text) == ({"reasoning": "", "text": text, "calls": []}, True)


CALLS = {
    "hermes": hermes('{"n": 1}'),
    "qwen_xml": xml(closed("n", 1)),
    "glm": glm("save[n](1)"),
    "gemma4": gemma("{n:1}"),
    "mistral_args": '[TOOL_CALLS]save[ARGS]{"n": 1}',
    "granite": f"<|tool_call|>{LISTED}",
}
QUOTINGS = [
    "Like this:\n```xml\n{}\n```",
    "~~~\n{}\n~~~\nThat is the form.",
    "````md\n```\n{0}\n{0}\n```\n````",
    "Write `{}` there.",
    "." * 61 + "\n```\n{}\n```",  # the fence lies across two of the batches that the context reads
    "The log has {} in it.",
    'It says "{}".',
]


@pytest.mark.parametrize("quoting", QUOTINGS)
@pytest.mark.parametrize("template", CALLS)
def test_a_quoted_call_is_text_and_a_real_one_may_follow(template, quoting):
    text = quoting.format(CALLS[template])
    assert heard(template, text) == ({"reasoning": "", "text": text, "calls": []}, True)
    reply, is_whole = heard(template, f"{text}\n{CALLS[template]}")
    assert (reply["text"], reply["calls"], is_whole) == (text, [["save", '{"n": 1}']], True)


@pytest.mark.parametrize(
    "text",
    [
        "Your log shows `<function=save>` as text.",
        "<function=save> is the tag.",
        "It ends in <function=save>",
        "Begin with <tool_call><function=save> and go on.",
        "Write <function=save><parameter=path> first.",
        "Use `<tool_call>`, `<function=save>` and `</function>`.",
        f"The form is:\n{CALLS['qwen_xml'].removeprefix('<tool_call>')}\nTry it.",
        "It ends in <tool_call>",
    ],
)
def test_a_mention_of_a_tag_is_text(text):
    assert heard("qwen_xml", text) == ({"reasoning": "", "text": text, "calls": []}, True)


@pytest.mark.parametrize("before", ["I will call ", "See:\n```\nnever closed", "A ` tick "])
@pytest.mark.parametrize("template", CALLS)
def test_calls_that_end_the_turn_are_real_wherever_they_stand(template, before):
    reply, is_whole = heard(template, before + CALLS[template] * 2)
    assert (reply["text"], reply["calls"], is_whole) == (before, [["save", '{"n": 1}']] * 2, True)


def test_an_example_that_the_token_limit_cuts_is_no_call():
    text = "```\n" + CALLS["qwen_xml"]
    assert heard("qwen_xml", text, cut=True)[0] == {"reasoning": "", "text": text, "calls": []}


def test_a_call_with_no_opener_may_follow_text():
    reply, _ = heard("qwen_xml", "Saving." + CALLS["qwen_xml"].removeprefix("<tool_call>"))
    assert (reply["text"], reply["calls"]) == ("Saving.", [["save", '{"n": 1}']])


@pytest.mark.parametrize("called", ["notes.save", "save", "functions.save", "functions.notes.save"])
def test_a_tool_is_found_without_its_namespace_and_keeps_its_types(called):
    text, notes = xml(closed("path", 2031)), replace(TOOLS[0], name="notes.save")
    reply, _ = heard("qwen_xml", text.replace("save", called), tools=(notes,))
    assert reply["calls"] == [["notes.save", '{"path": "2031"}']]
    reply, _ = heard("qwen_xml", text, tools=(notes, replace(notes, name="files.save")))
    assert reply["calls"][0][0] == "save"


@pytest.mark.parametrize(
    ("reasoning", "text", "thought", "said"),
    [
        ("open", "Easy.\n</think>\n\n</think>\n\nBlue.", "Easy.", "Blue."),
        ("open", "<think>\nEasy.\n</think>\n\nBlue.", "Easy.", "Blue."),
        ("optional", "<think><think>Easy.</think></think>Blue.", "Easy.", "Blue."),
        ("open", "A.\n</think>\n\n<think>\nB.\n</think>\n\nBlue.", "A.\nB.", "Blue."),
        ("open", "A.</think>Red.\n<think>\nB.\n</think>\n\nBlue.", "A.\nB.", "Red.\n\nBlue."),
        ("open", "A.\n</think>\n\nB.\n</think>\n\nBlue.", "A.\nB.", "Blue."),
        ("open", "Easy.\n</think>\n\nBlue.\n</think>\n", "Easy.", "Blue."),
        ("optional", "Easy.\n</think>\n\nBlue.", "Easy.", "Blue."),
        ("none", "<think>\nEasy.\n</think>\n\nBlue.", "Easy.", "Blue."),
        ("none", "<think>\n\n</think>\n\nBlue.", "", "Blue."),
        ("none", "</think>Blue.", "", "Blue."),
        ("none", "<think>\nBlue.", "", "Blue."),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, ()])
def test_a_thoughts_markers_stay_out_of_the_content(reasoning, text, thought, said, tools):
    reply, _ = heard("hermes", text, reasoning, tools=tools)
    assert (reply["reasoning"], reply["text"]) == (thought, said)


@pytest.mark.parametrize(
    "text",
    [
        "It ends with `</think>` always.",
        "Put it in <think>tags</think> like that.",
        "Thus:\n```\n<think>\nA.\n</think>\nB.\n```",
        "text.split('</think>')[-1]",
        '{"raw": "A.</think>B."}',
        "<think> is a tag.",
    ],
)
def test_a_mention_of_a_thoughts_marker_is_text(text):
    assert heard("hermes", text)[0] == {"reasoning": "", "text": text, "calls": []}


def test_a_stray_thought_leaves_calls_and_their_arguments_alone():
    call = hermes('{"text": "a.\\n</think>b"}')
    for before, thought in [("<think>\nHm.\n</think>\n\n", "Hm."), ("Hm.</think>", "Hm.")]:
        reply, _ = heard("hermes", before + call)
        assert tuple(reply.values()) == (thought, "", [["save", '{"text": "a.\\n</think>b"}']])
    assert heard("hermes", "<think>\nHm, so", cut=True)[0]["reasoning"] == "Hm, so"


ONE, TWO = hermes('{"n": 1}'), hermes('{"n": 2}')


@pytest.mark.parametrize(
    ("text", "reasoning", "said", "calls"),
    [
        (f"Say {ONE} but no.\n</think>\n\n{TWO}", f"Say {ONE} but no.", "", ['{"n": 2}']),
        (f"Hm.\n{ONE}\n</think>\n\nNo need.", f"Hm.\n{ONE}", "No need.", []),
        (f"Say {ONE} but no.\n</think>\n", f"Say {ONE} but no.", "", []),
        (f"Hm.\n{ONE}\n{TWO}", "Hm.", "", ['{"n": 1}', '{"n": 2}']),
        (f"Hm.\n{ONE}\n</think>\n", "Hm.", "", ['{"n": 1}']),
    ],
)
def test_a_call_in_a_thought_counts_only_if_no_answer_follows(text, reasoning, said, calls):
    expected = {"reasoning": reasoning, "text": said, "calls": [["save", call] for call in calls]}
    assert heard("hermes", text, "open") == (expected, True)


def test_a_call_in_a_thought_that_is_cut_short_stays_reasoning():
    reply, _ = heard("hermes", f"Hm. {ONE} or", "open", cut=True)
    assert (reply["reasoning"], reply["calls"]) == (f"Hm. {ONE} or", [])


def test_a_thought_that_only_names_the_opener_is_not_held_back():
    parser = ReplyParser(Expectation("open", TOOLS), *sample("hermes").text.formats)
    assert fold(parser.push("Use <tool_call> tags."))["reasoning"] == "Use <tool_call> tags."


@pytest.mark.parametrize(
    ("stop", "said"),
    [(".", "Three"), ("\n", "Three. Four."), ("Two", "Three. Four.\n"), ("</think>", "")],
)
def test_a_stop_string_ends_the_answer_and_not_the_thought(stop, said):
    model = sample("hermes")
    tokens = model.spell("<think>\nOne. Two.\n</think>\n\nThree. Four.\n")
    reply, reason = model.decode(tokens, Expectation("optional"), stops=StringMatcher([stop]))
    assert (reply["reasoning"], reply["text"], reason) == ("One. Two.", said, "stop")
