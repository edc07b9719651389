"""The tasks that a helper can run. It opens no file, so they may import nothing as they run."""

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


class Built(Struct, frozen=True, tag=True):
    grammar: ReplyGrammar
    # What it took to compile.
    trial_seconds: Annotated[float, Meta(ge=0, le=60)]
    trial_bytes: Annotated[int, Meta(ge=0, le=MEMORY_BYTES)]


class GrammarRefusal(Struct, frozen=True, tag=True):
    """Why no grammar can enforce what a request asks for."""

    problem: str
    # "keyword": the output's shape has a keyword that a lenient key could do without.
    # "grammar": the fault may lie in the shape or in the tools.
    blame: Literal["shape", "keyword", "tools", "grammar"]


class BuildGrammar(Struct, frozen=True, tag=True):
    """Writes the grammar of a reply, and compiles it once as a trial."""

    expected: bytes  # an Expectation as JSON, since a schema's integers may not fit in MessagePack
    tool_format: int  # see `format_index`
    reasoning: ReasoningFormat | None
    markers: dict[str, int]

    def run(self) -> Built | GrammarRefusal:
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
    """Names a tool format to another process. Its name would not do, since some have variants."""
    return _FORMATS.index(tool_format)


def _compile_as_trial(grammar: ReplyGrammar) -> Built | GrammarRefusal:
    """Shows that the engine, which cannot stop a compilation, will finish this one.

    A compilation's time, memory and stack hardly depend on the vocabulary, so bytes stand in for
    the model's tokens, and one special token for all of its markers.
    """
    # The engine may spend one and a half times as much again, out of the same total.
    remaining, _ = signal.getitimer(signal.ITIMER_PROF)
    signal.setitimer(signal.ITIMER_PROF, remaining / 2.5)
    source = _TOKEN_ID.sub("<[256]>", grammar.source)
    began, before = time.thread_time(), allocated_bytes()
    matcher = new_matcher(_BYTES_AS_TOKENS, source)
    matcher.compute_bitmask()
    if matcher.is_error():
        return GrammarRefusal(cause_of(matcher.get_error()), "grammar")
    return Built(grammar, time.thread_time() - began, max(allocated_bytes() - before, 0))
