"""A job, which is what chat, completions and Responses all run, and the parameters behind it."""

from dataclasses import dataclass

from appliance.front.api.jobs.expectations import OutputFormat
from appliance.front.api.jobs.grammars import GrammarTask
from appliance.front.backend import PixelSource
from appliance.front.text.chat import Expectation
from appliance.front.text.output_stream import OutputOptions
from appliance.wire import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationParams:
    """The settings that each API spells differently. A `*_param` names the field for errors."""

    prompt_param: str
    max_tokens: int | None
    default_tokens: int = 2**31  # This is the output limit if `max_tokens` is None.
    max_tokens_param: str
    choices: int = 1
    logprobs: int | None = None
    score_prompt: bool = False  # The prompt gets as many alternatives as `logprobs` says.
    prompt_logprobs: int | None = None
    expected: Expectation  # This has no `shape` yet.
    output_format: OutputFormat
    format_param: str = "response_format"

    @property
    def scores_prompt(self) -> bool:
        return self.score_prompt or self.prompt_logprobs is not None

    @property
    def alternatives(self) -> int | None:
        """The larger of the two counts, since the engine takes one for prompt and output."""
        counts = [count for count in (self.logprobs, self.prompt_logprobs) if count is not None]
        return max(counts, default=None)


@dataclass(frozen=True, slots=True)
class Job:
    requests: list[Request]  # Each prompt has one. They differ only in prompt, length and seed.
    decoding: OutputOptions
    logprobs: int | None  # Each output token shows this many alternatives.
    grammar_task: GrammarTask | None = None  # A helper builds the grammar after planning.
    echoed_tokens: int = 0  # This is the length of the longest prompt that a choice repeats.
    pixels: PixelSource | None = None
