"""The tasks that a helper can run. A helper cannot open files, so a task must import nothing."""

import re
import signal
import time
from typing import Annotated, Literal

from llguidance import LLTokenizer
from msgspec import Meta, Struct, json

from appliance.errors import cause_of
from appliance.front.helpers.protocol import MEMORY_BYTES
from appliance.front.text.chat import Expectation
from appliance.front.text.errors import InputError, SchemaError, UnenforceableError
from appliance.front.text.formats.base import ReasoningFormat, ToolFormat
from appliance.front.text.formats.known import MESSAGE_FORMATS, TOOL_FORMATS
from appliance.front.text.formats.reply_grammar import ReplyGrammar, build_grammar
from appliance.front.text.grammar.json_schema.check import violation
from appliance.spec.matcher import new_matcher
from appliance.system.allocator import allocated_bytes

_FORMATS: tuple[ToolFormat, ...] = (*TOOL_FORMATS, *MESSAGE_FORMATS)
_BYTES_AS_TOKENS = LLTokenizer("byte", slices=[])
_TOKEN_ID = re.compile(r"<\[\d+\]>")


class BuiltGrammar(Struct, frozen=True, tag=True):
    grammar: ReplyGrammar
    # The trial compilation took this much time and memory.
    trial_seconds: Annotated[float, Meta(ge=0, le=60)]
    trial_bytes: Annotated[int, Meta(ge=0, le=MEMORY_BYTES)]


class GrammarRefusal(Struct, frozen=True, tag=True):
    """Says why no grammar can enforce what a request asks for."""

    problem: str
    # "keyword" blames a keyword of the output format that leniency would drop. "grammar" means that
    # either the output format or the tools may be at fault.
    blame: Literal["shape", "keyword", "tools", "grammar"]


class BuildGrammar(Struct, frozen=True, tag=True):
    """Writes the grammar of a reply, and compiles it once as a trial."""

    expected: bytes  # This is an Expectation as JSON, since MessagePack has no big integers.
    tool_format: int  # This comes from `format_index`.
    reasoning: ReasoningFormat | None
    markers: dict[str, int]

    def run(self) -> BuiltGrammar | GrammarRefusal:
        expected = json.decode(self.expected, type=Expectation)
        tool_format = _FORMATS[self.tool_format]
        try:
            grammar = build_grammar(expected, tool_format, self.reasoning, self.markers)
        except InputError as error:
            return GrammarRefusal(str(error), "tools")
        except UnenforceableError as error:
            return GrammarRefusal(str(error), "keyword")
        except SchemaError as error:
            return GrammarRefusal(str(error), "shape")
        return _compile_as_trial(grammar)


class CheckReply(Struct, frozen=True, tag=True):
    """Checks a finished value against the keywords that its grammar left out."""

    check: str
    text: str

    def run(self) -> str | None:
        return violation(self.check, self.text)


Task = BuildGrammar | CheckReply


def format_index(tool_format: ToolFormat) -> int:
    """Identifies a tool format to a helper. Its name is not enough, since some have variants."""
    return _FORMATS.index(tool_format)


def _compile_as_trial(grammar: ReplyGrammar) -> BuiltGrammar | GrammarRefusal:
    """Compiles the grammar here first, because the engine cannot interrupt a compilation.

    A compilation's time, memory and stack hardly depend on the vocabulary. So single bytes replace
    the model's tokens, and one special token replaces all of its markers.
    """
    # The engine's own compilation gets 60% of the remaining time, so this trial gets 40%.
    remaining, _ = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, remaining / 2.5)
    source = _TOKEN_ID.sub("<[256]>", grammar.source)
    began, before = time.thread_time(), allocated_bytes()
    matcher = new_matcher(_BYTES_AS_TOKENS, source)
    matcher.compute_bitmask()
    if matcher.is_error():
        return GrammarRefusal(cause_of(matcher.get_error()), "grammar")
    return BuiltGrammar(grammar, time.thread_time() - began, max(allocated_bytes() - before, 0))
