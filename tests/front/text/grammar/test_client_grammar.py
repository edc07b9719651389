"""Clients' own grammars, in GBNF and in Lark."""

import random
import re
from functools import reduce
from itertools import product

import pytest

from appliance.front.text.chat import Expectation, OutputShape
from appliance.front.text.errors import SchemaError
from tests.engine.structured_output.grammars import accepts, compiled
from tests.front.text.grammar.json_schema.judging import Judge
from tests.front.text.models import EFFORT, sample

NESTED = """
# Lists of numbers, or of lists.
root ::= list
list ::= "[" (item ("," ws item)*)? "]"  # may be empty
item ::= [0-9]{1,3}
       | list
ws ::= | " "
"""
SUM = """
?start: term ("+" term)*  // a sum
term: NUMBER -> plain
    | "(" start ")" ["!"]
%import common.NUMBER
%ignore " "
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (NESTED, "[1, [22,[]]]", "[1234]"),
        ('\ufeffroot ::= word "s"\r\nword ::= [a-z]+\r\n', "glasses", "glasse"),
        (r'root ::= "\u00e9/\"#\n" [^\]a-c/] . ""', 'é/"#\nd\n', 'é/"#\n]x'),
        ('root ::= "<s>" [+-]', "<s>-", "<s>,"),
        ('root ::= text "." | "(" root ")"\ntext ::= [a-z .]+', "(hi there.)", "(hi there)"),
        ('root ::= word "è" | "(" root ")"\nword ::= "é"+', "ééè", "éé"),
        (SUM, "1 + (2.5+3)!", "1 + + 2"),
        ('start: "a"i~2..3 /[}<]\\// ("x".."z"){2}', "aA}/xz", "a}/xz"),
    ],
)
def test_a_grammar_holds_after_any_reasoning(grammar, good, bad):
    model = sample()
    for reasoning, thought in (("none", ""), ("optional", "<think>Any ] text</think>\n\n")):
        constraint = compiled(model, Expectation(reasoning, shape=OutputShape(grammar=grammar)))
        before, end = model.encode(thought), model.encode("</s>")
        assert accepts(constraint, before + model.spell(good) + end)
        assert not accepts(constraint, before + model.spell(bad) + end)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('%llguidance {"no_forcing": false}\nstart: "a"', "%llguidance.* line 1"),
        ('start: "a"\n  | <|im_end|>', "im_end.* line 2"),
        ("start: <[1]>", "special tokens"),
        ("root ::= <think>", "special tokens"),
        ('start: "a"\n}\nother: %lark {\nstart: "b"', "line 2"),
        ('start: %json {"type": "string"}', "%json"),
        ("start: A\nA: ~/a/", "line 2"),
        ("start: @other", "@other"),
        (r"start: /(?-u:\xFF)/", "UTF-8"),
        ("start: a\na[temperature]: /.*/", "attributes"),
        ("start: a\na[max_tokens=3]: /.*/", "line 2"),
        ("start: absent", "absent"),
        ("root ::= absent", "'absent' is not defined"),
        ('other ::= "a"', "'root' is not defined"),
        ('root ::= "a"\nroot ::= "b"', "twice"),
        ('root ::= ("a"', "parentheses"),
        ('root ::= "a")', "parentheses"),
        ('root ::= * "a"', "follows nothing"),
        ('root ::= "a"{3,2}', "no count"),
        ("root ::= [z-a]", "no range"),
        ("", "neither"),
        ('start: "a"' + " " * 70_000, "longer than"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(SchemaError, match=cause):
        sample().text.grammar(Expectation(shape=OutputShape(grammar=grammar)))


LONGEST = 5
LETTERS = "abc"


def joined(firsts, seconds):
    fitting = [[b for b in seconds if len(b) <= room] for room in range(LONGEST + 1)]
    return {a + b for a in firsts for b in fitting[LONGEST - len(a)]}


def repeats(sentences):
    found = {""}
    for _ in range(LONGEST):
        found |= joined(found, sentences)
    return found


def random_part(chooser, names, depth):
    """Returns GBNF, and a function from each rule's sentences so far to those of this part."""
    kind = chooser.randrange(3, 10) if depth else chooser.randrange(3)
    letters = "".join(chooser.choices(LETTERS, k=chooser.randint(1, 2)))
    if kind == 0 and names:
        name = chooser.choice(names)
        return name, lambda known: known[name]
    if kind < 3:
        return (
            (f"[{letters}]", lambda _: set(letters))
            if kind
            else (f'"{letters}"', lambda _: {letters})
        )
    (a, first), (b, second) = (random_part(chooser, names, chooser.randrange(depth)) for _ in "ab")
    return {
        3: (f"({a} {b})", lambda known: joined(first(known), second(known))),
        4: (f"({a} | {b})", lambda known: first(known) | second(known)),
        5: (f"({a}* {b})", lambda known: joined(repeats(first(known)), second(known))),
        6: (f"({a} {b}?)", lambda known: joined(first(known), second(known) | {""})),
        7: (f"({a} {b}*)", lambda known: joined(first(known), repeats(second(known)))),
        8: (f"({a}* | {b})*", lambda known: repeats(first(known) | second(known))),
        9: (f"({a}? {b})*", lambda known: repeats(joined(first(known) | {""}, second(known)))),
    }[kind]


@pytest.mark.slow
def test_a_random_recursive_grammar_has_exactly_its_sentences():
    chooser = random.Random(0)
    texts = ["".join(each) for n in range(LONGEST + 1) for each in product(LETTERS, repeat=n)]
    for _ in range(40 * EFFORT):
        uses = {"word": [], "phrase": ["word"], "inner": ["root", "word", "phrase"]}
        rules = {name: random_part(chooser, names, 2) for name, names in uses.items()}
        ends = [random_part(chooser, ["word", "phrase"], 0) for _ in range(3)]
        source = "".join(f"{name} ::= {text}\n" for name, (text, _) in rules.items())
        source += f"root ::= word {ends[0][0]} | {ends[1][0]} root {ends[2][0]} | phrase inner"
        known = {name: set() for name in (*rules, "root")}
        for _ in range(2 * LONGEST + 4):
            known |= {name: sentences(known) for name, (_, sentences) in rules.items()}
            a, b, c = (sentences(known) for _, sentences in ends)
            rows = [(known["word"], a), (b, known["root"], c), (known["phrase"], known["inner"])]
            known["root"] = set().union(*(reduce(joined, row) for row in rows))
        assert set(filter(Judge(grammar=source).allows, texts)) == known["root"], source


MARKUP = """
root ::= "<" name ">" item* "</" name ">"
item ::= text | root
name ::= [a-z]+
text ::= [^<]+
"""


@pytest.mark.parametrize(
    ("grammar", "is_fast"),
    [
        (MARKUP, True),
        ('root ::= "(" text "." root? ")"\ntext ::= [^()]+', True),
        ('root ::= "(" (" "* (root | atom))* " "* ")"\natom ::= [^() ]+', True),
        ('root ::= text root? "."\ntext ::= [^()]+', False),
    ],
)
def test_free_text_is_parsed_by_the_character_only_where_it_has_to_be(grammar, is_fast):
    wide_class_as_lexeme = r"(?m)^L\d+: /\[[^\]]*\\U0010ffff\]/$"
    assert is_fast != bool(re.search(wide_class_as_lexeme, Judge(grammar=grammar).grammar.source))
