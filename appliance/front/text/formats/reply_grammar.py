"""Builds the grammar of a whole reply: free reasoning, and then calls or a constrained answer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from appliance.front.text.chat import Expectation, OutputShape, Tool
from appliance.front.text.errors import InputError, SchemaError
from appliance.front.text.formats.base import ReasoningFormat, ToolFormat
from appliance.front.text.formats.messages import START, MessageFormat
from appliance.front.text.grammar.client_grammar import embedded
from appliance.front.text.grammar.json_schema import schema
from appliance.front.text.grammar.json_schema.check import check_for
from appliance.front.text.grammar.json_schema.value_graph import ValueGraph
from appliance.front.text.grammar.json_schema.values import JsonValues
from appliance.front.text.grammar.lark import ANY_TEXT, Lark, quoted, regex

SPACE = r"/[ \t\r\n]{0,4}/"
# This matches text that does not begin like a bare call.
NO_OBJECT = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


class ReplyGrammar(Struct, frozen=True):
    """A reply's grammar, and the treatment of the schema keywords that it cannot enforce.

    If a strict schema has such a keyword, the finished reply is validated against a check: see
    `json_schema.check.violation`. For any other schema, the keywords are only reported.
    """

    source: str
    answer_check: str | None = None
    call_checks: dict[str, str] = {}  # The keys are the tools' names.
    unenforced_in_shape: tuple[str, ...] = ()
    unenforced_in_tools: tuple[str, ...] = ()


def needs_grammar(expected: Expectation) -> bool:
    enforced = any(tool.strict or tool.enforced for tool in expected.tools)
    return any((expected.shape, expected.must_call, expected.narrowed, expected.bounded, enforced))


def build_grammar(
    expected: Expectation,
    tools: ToolFormat,
    reasoning: ReasoningFormat | None,
    markers: Mapping[str, int],
) -> ReplyGrammar:
    """Builds the grammar.

    Raises SchemaError for a bad output format, and InputError for a bad tool.
    """
    lark = Lark(markers)
    rules: list[str] = []
    call_checks: dict[str, str] = {}
    unenforced: set[str] = set()
    for tool in expected.tools:
        with _naming_tool(tool):
            rules.append(_call_rule(lark, tools, tool, expected))
            if lark.left_out and tool.strict:
                call_checks[tool.name] = check_for(schema.arguments_schema(tool))
        unenforced |= set() if tool.strict else lark.left_out
        lark.left_out = set()
    calls = None
    if rules:
        calls = lark.rule(tools.calls_rule(lark, lark.either(rules), several=not expected.one_call))

    shape = None if expected.must_call else expected.shape
    answer = _shape_rule(lark, shape) if shape else None
    answer_check = None
    if shape and shape.schema is not None and lark.left_out and not shape.lenient:
        answer_check = check_for(shape.schema)
    if isinstance(tools, MessageFormat) and expected.place != "plain":
        start = _messages(lark, expected, tools, calls, answer)
    else:
        start = lark.either(_answers(lark, expected, tools, calls, answer))
        if reasoning is not None and expected.reasoning != "none":
            drafted = [marker for marker in tools.markers if calls and marker in markers]
            start = _after_thought(lark, expected, reasoning, drafted, start)
    return ReplyGrammar(
        lark.source(start),
        answer_check,
        call_checks,
        unenforced_in_shape=() if answer_check else tuple(sorted(lark.left_out)),
        unenforced_in_tools=tuple(sorted(unenforced)),
    )


def _after_thought(
    lark: Lark, expected: Expectation, reasoning: ReasoningFormat, drafted: list[str], answer: str
) -> str:
    """Puts reasoning before `answer`. It may contain the tool-call tokens in `drafted`."""
    # A thought has to close, since the parser would take a call in an open one for real.
    thought = rf"{lark.through(reasoning.closer)} /\n{{0,2}}/ {answer}"
    if drafted:
        thought = f"({ANY_TEXT} {lark.either([*map(lark.literal, drafted)])})* {thought}"
    if expected.reasoning == "open":
        return thought
    return f"{lark.through(reasoning.opener, SPACE)} {thought} | {answer}"


def _messages(
    lark: Lark, expected: Expectation, form: MessageFormat, calls: str | None, answer: str | None
) -> str:
    """Allows one thought, and then calls, a constrained answer, or text that calls may follow."""
    rest = lark.declare()
    followed = f"{lark.through(form.reasoning.closer)} {lark.markup(START)} {rest}"
    if expected.must_call:
        headers, body = [], f"{lark.markup(form.boundary)} {rest}"
    elif answer:
        headers, body = [*form.answer_headers], answer
    else:
        headers = [*form.answer_headers, form.preamble_header]
        body = lark.either([ANY_TEXT, followed])
    texts = [f"{lark.markup(header)} {body}" for header in dict.fromkeys(headers)]
    lark.define(rest, lark.either([*texts, calls] if calls else texts))
    if expected.place == "body":
        return followed if expected.reasoning == "open" else body
    if expected.reasoning == "none":
        return rest
    return f"{lark.markup(form.reasoning.opener)} {followed} | {rest}"


def _answers(
    lark: Lark, expected: Expectation, tools: ToolFormat, calls: str | None, answer: str | None
) -> list[str]:
    answers = [answer] if answer else []
    if calls is None:
        return answers
    if tools.bare:
        answers.append(calls)
    if expected.must_call or answer:
        return [*answers, f"{lark.literal(tools.opener)} {calls}"]
    text = NO_OBJECT if tools.bare else ANY_TEXT
    for opener in tools.other_openers:
        text = lark.without(text, opener)
    return [*answers, text, *(f"{lark.through(each, text)} {calls}" for each in tools.openers)]


@contextmanager
def _naming_tool(tool: Tool) -> Iterator[None]:
    try:
        yield
    except (SchemaError, RecursionError) as error:
        cause = error if isinstance(error, SchemaError) else "its references nest too deeply"
        message = f"the parameters of {tool.name} cannot be enforced: {cause}"
        raise InputError(message) from None


def _call_rule(lark: Lark, tools: ToolFormat, tool: Tool, expected: Expectation) -> str:
    if not (tool.strict or tool.enforced or expected.must_call):
        # Nothing was promised of its arguments, so its schema is no reason to refuse the request.
        tool = replace(tool, parameters={})
    schema.check(tool.parameters)
    return tools.call_rule(lark, tool)


def _shape_rule(lark: Lark, shape: OutputShape) -> str:
    if shape.schema is not None:
        schema.check(shape.schema)
        graph = ValueGraph(shape.schema, lark.probe, forgiving=shape.lenient)
        # Many models begin with a space or a line break, which must not commit them to a thought.
        return lark.rule(f"{SPACE} {JsonValues(lark, graph).whole()}")
    if shape.grammar is not None:
        return lark.rule(embedded(shape.grammar))
    if shape.regex is not None:
        return lark.terminal(regex(shape.regex))
    return lark.terminal(" | ".join(map(quoted, shape.choices or ())))
