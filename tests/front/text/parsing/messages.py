"""Sample replies in the formats that are a series of messages, and helpers that parse them."""

import json

from appliance.front.text.chat import Chat, Expectation
from appliance.front.text.output_stream import reply_parser
from appliance.front.text.stops import StopFilter, StringMatcher
from tests.front.text.models import fold, sample
from tests.front.text.parsing.save_tool import TOOLS

HARMONY, MUSE = ("harmony", "openai--gpt-oss-20b"), ("muse", "meta-models--Muse-Glimmer-30B")
NEXT, ON = "<|end|><|start|>assistant", "<|eom|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
TO_SAVE = "<|channel|>commentary to=functions.save <|constrain|>json<|message|>"
SELF, USER = " to=self<|message|>", " to=user<|message|>"
N3, SAVED = '{"n": 3}', [("save", {"n": 3})]


def invoke(name="save", **values):
    listed = "".join(
        f'<atem:parameter name="{k}">{v}</atem:parameter>\n' for k, v in values.items()
    )
    return f'<atem:invoke name="{name}">\n{listed}</atem:invoke>\n'


def to_tool(*invokes, to="save"):
    return f" to={to}<|message|><atem:function_calls>\n{''.join(invokes)}</atem:function_calls>"


def read(template, parts, *, cut=False, stops=None, **expected):
    expected = Expectation(
        **{"reasoning": "optional", "tools": TOOLS, "place": "header"} | expected
    )
    stops = stops and StopFilter(StringMatcher(stops), keep_stop=False)
    parser = reply_parser(expected, *sample(template).text.formats, stops)
    pieces = [piece for part in parts for piece in parser.push(part)] + parser.finish(cut=cut)
    return pieces, not parser.in_call


def heard(template, text, **options):
    """Parses a reply whole and by characters, and checks that both agree.

    Returns its reasoning, text and calls, or None if a call is malformed.
    """
    (pieces, is_whole), (again, is_again) = (read(template, p, **options) for p in ([text], text))
    reply = fold(pieces)
    assert (reply, is_whole) == (fold(again), is_again), text
    for piece in again:
        assert piece.kind != "text" or piece.text in ("\n", text[: piece.end][-len(piece.text) :])
    if not is_whole:
        return None
    return reply["reasoning"], reply["text"], [(n, json.loads(a)) for n, a in reply["calls"]]


REPLIES = {
    "harmony": f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}So.{NEXT}{TO_SAVE}{N3}",
    "muse": f"{SELF}Hm.{ON}{USER}So.{ON}{to_tool(invoke(n=3))}",
}


def prompted(template, *messages, **options):
    text = sample(template).text
    prompt = text.prompt_builder.prompt(Chat(messages, **options), 100_000)
    return text.tokenizer.decode(prompt.tokens), prompt
