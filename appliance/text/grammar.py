"""The grammar of a whole reply: free reasoning, and then calls or a constrained answer."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from appliance.text.chat import Expectation, OutputShape, Tool
from appliance.text.client_grammar import embedded
from appliance.text.errors import InputError, SchemaError
from appliance.text.formats.base import ReasoningFormat, ToolFormat
from appliance.text.formats.messages import START, MessageFormat
from appliance.text.json_schema import schema
from appliance.text.json_schema.value_graph import ValueGraph
from appliance.text.json_schema.values import JsonValues
from appliance.text.lark import ANY_TEXT, Lark, quoted, regex

SPACE = r"/[ \t\r\n]{0,4}/"
NO_OBJECT = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"  # text that does not begin like a bare call


class ReplyGrammar(Struct, frozen=True):
    """A grammar, and what becomes of the keywords that it leaves out.

    A check is the first argument of `json_schema.check.violation`.
    """

    source: str
    answer_check: str | None = None
    call_checks: dict[str, str] = {}  # by the tool's name
    unenforced_in_shape: tuple[str, ...] = ()
    unenforced_in_tools: tuple[str, ...] = ()


def build_grammar(
    expected: Expectation,
    tools: ToolFormat,
    reasoning: ReasoningFormat | None,
    markers: Mapping[str, int],
) -> ReplyGrammar:
    """Raises SchemaError for the output's shape, and InputError for a tool."""
    dropped: list[str] = []
    source = reply_grammar(expected, tools, reasoning, markers, dropped)
    return ReplyGrammar(source, unenforced_in_shape=tuple(dropped))


def needs_grammar(expected: Expectation) -> bool:
    strict = any(tool.strict for tool in expected.tools)
    return any((expected.shape, expected.must_call, expected.narrowed, expected.bounded, strict))


def reply_grammar(
    expected: Expectation,
    tools: ToolFormat,
    reasoning: ReasoningFormat | None,
    markers: Mapping[str, int],
    dropped: list[str] | None = None,
) -> str:
    """Raises SchemaError for the output's shape, and InputError for a tool.

    Adds to `dropped` the keywords of a lenient shape that are not enforced.
    """
    lark = Lark(markers)
    calls = None
    if expected.tools:
        call = lark.either([_call_rule(lark, tools, tool, expected) for tool in expected.tools])
        calls = lark.rule(tools.calls_rule(lark, call, several=not expected.one_call))
    if isinstance(tools, MessageFormat) and expected.place != "plain":
        return lark.source(_messages(lark, expected, tools, calls, dropped))
    answer = lark.either(_answers(lark, expected, tools, calls, dropped))
    if reasoning is None or expected.reasoning == "none":
        return lark.source(answer)

    # A thought has to close, since the parser would take a call in an open one for real.
    thought = rf"{lark.through(reasoning.closer)} /\n{{0,2}}/ {answer}"
    drafted = [f"<[{markers[marker]}]>" for marker in tools.markers if calls and marker in markers]
    if drafted:
        thought = f"({ANY_TEXT} {lark.either(drafted)})* {thought}"
    if expected.reasoning == "open":
        return lark.source(thought)
    return lark.source(f"{lark.through(reasoning.opener, SPACE)} {thought} | {answer}")


def _messages(
    lark: Lark,
    expected: Expectation,
    form: MessageFormat,
    calls: str | None,
    dropped: list[str] | None,
) -> str:
    """At most one thought, and then calls, a constrained answer, or text that calls may follow."""
    rest = lark.declare()
    followed = f"{lark.through(form.reasoning.closer)} {lark.markup(START)} {rest}"
    if expected.must_call:
        headers, body = [], f"{lark.markup(form.boundary)} {rest}"
    elif expected.shape:
        headers = [*form.answer_headers]
        body = _shape_rule(lark, expected.shape, [] if dropped is None else dropped)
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
    lark: Lark,
    expected: Expectation,
    tools: ToolFormat,
    calls: str | None,
    dropped: list[str] | None,
) -> list[str]:
    answers = []
    if expected.shape and not expected.must_call:
        answers.append(_shape_rule(lark, expected.shape, [] if dropped is None else dropped))
    if calls is None:
        return answers
    if tools.bare:
        answers.append(calls)
    if expected.must_call or expected.shape:
        return [*answers, f"{lark.literal(tools.opener)} {calls}"]
    text = NO_OBJECT if tools.bare else ANY_TEXT
    for opener in tools.other_openers:
        text = lark.without(text, opener)
    return [*answers, text, *(f"{lark.through(each, text)} {calls}" for each in tools.openers)]


def _call_rule(lark: Lark, tools: ToolFormat, tool: Tool, expected: Expectation) -> str:
    if not (tool.strict or expected.must_call):
        # Nothing was promised of its arguments, so its schema is no reason to refuse the request.
        tool = replace(tool, parameters={})
    try:
        schema.check(tool.parameters)
        return tools.call_rule(lark, tool)
    except (SchemaError, RecursionError) as error:
        cause = error if isinstance(error, SchemaError) else "its references nest too deeply"
        message = f"the parameters of {tool.name} cannot be enforced: {cause}"
        raise InputError(message, "tools") from None


def _shape_rule(lark: Lark, shape: OutputShape, dropped: list[str]) -> str:
    if shape.schema is not None:
        schema.check(shape.schema)
        graph = ValueGraph(shape.schema, lark.probe, dropped if shape.lenient else None)
        return JsonValues(lark, graph).whole()
    if shape.grammar is not None:
        return lark.rule(embedded(shape.grammar))
    if shape.regex is not None:
        return lark.terminal(regex(shape.regex))
    return lark.terminal(" | ".join(map(quoted, shape.choices or ())))
