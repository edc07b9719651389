"""Loads what the front needs of a model: tokenizer, template, image processor and defaults."""

import re
from dataclasses import dataclass
from pathlib import Path

import structlog

from appliance.config import ModelConfig
from appliance.errors import ConfigError
from appliance.front.text.chat import Expectation
from appliance.front.text.formats.base import ReasoningFormat, ToolFormat
from appliance.front.text.formats.known import HERMES
from appliance.front.text.formats.reply_grammar import build_grammar
from appliance.front.text.generation_config import GenerationConfig, read_generation
from appliance.front.text.prompt.dialect import find_dialect
from appliance.front.text.prompt.images import ImageWriter
from appliance.front.text.prompt.prompt_builder import PromptBuilder
from appliance.front.text.prompt.template import Template
from appliance.front.text.prompt.template_files import find_templates, require_visible_messages
from appliance.front.text.tokenizer.markers import Aliases
from appliance.front.text.tokenizer.tokenizer import Tokenizer
from appliance.spec.image_processors import ImageProcessor
from appliance.spec.tokenizer_file import named_tokens
from appliance.spec.vision.registry import load_processor
from appliance.wire import ThoughtBudget

# These are the renderer's own arguments, so no template variable may have their names.
RESERVED_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "documents",
    "messages",
    "return_assistant_tokens_mask",
    "tools",
}


@dataclass(frozen=True, slots=True)
class TextModel:
    tokenizer: Tokenizer
    prompt_builder: PromptBuilder | None  # This is None if the model has no chat template.
    variables: frozenset[str]  # A request may set these template variables.
    generation: GenerationConfig
    end_tokens: tuple[int, ...]  # These include the end markers of the template.
    image_processor: ImageProcessor | None  # This is None unless model.images is true.

    @property
    def formats(self) -> tuple[ToolFormat, ReasoningFormat | None]:
        if self.prompt_builder is None:
            return HERMES, None
        return self.prompt_builder.dialect.tools, self.prompt_builder.dialect.reasoning

    @property
    def knows_tools(self) -> bool:
        return self.prompt_builder is not None and self.prompt_builder.dialect.native_tools

    def describe_formats(self) -> list[tuple[str, str]]:
        """Returns the lines that `appliance check` prints about the chat template."""
        tools, reasoning, builtin_reason = self._format_names()
        found = [("tool format", tools), ("reasoning format", reasoning)]
        if builtin_reason:
            found.append(("warning", f"tools get the builtin prompt, since {builtin_reason}"))
        if keys := ", ".join(self.generation.not_applied):
            found.append(("warning", f"not applied from generation_config.json: {keys}"))
        return found

    def log_formats(self) -> None:
        log = structlog.get_logger()
        tools, reasoning, builtin_reason = self._format_names()
        log.info("chat_formats", tool_format=tools, reasoning_format=reasoning)
        if builtin_reason:
            log.warning("builtin_tool_format", reason=builtin_reason)
        if self.generation.not_applied:
            log.warning("generation_config_not_applied", keys=list(self.generation.not_applied))

    def _format_names(self) -> tuple[str, str, str | None]:
        if self.prompt_builder is None:
            return "none", "none", None
        (tools, reasoning), reason = self.formats, self.prompt_builder.dialect.builtin_reason
        markers = f"{reasoning.opener} ... {reasoning.closer}" if reasoning else "none"
        return "builtin" if reason else tools.name, markers, reason

    def thought_budget(self, expected: Expectation, max_tokens: int | None) -> ThoughtBudget | None:
        """Returns the limit on reasoning, or None if there is no limit or no reasoning."""
        markers = self.formats[1]
        if max_tokens is None or markers is None or expected.reasoning == "none":
            return None
        opener, closer = (
            tuple(self.tokenizer.encode(text, len(text)))
            for text in (markers.opener, markers.closer)
        )
        return ThoughtBudget(max_tokens, () if expected.reasoning == "open" else opener, closer)

    def grammar(self, expected: Expectation) -> str:
        """Builds a grammar in this process. Requests must use a helper, which can be killed."""
        return build_grammar(expected, *self.formats, self.markers_read(expected)).source

    def hidden_tokens(self, expected: Expectation, *, show_special: bool) -> frozenset[int]:
        """Returns the tokens that are left out of a reply's text before it is parsed."""
        if show_special:
            return frozenset()
        return self.tokenizer.special.difference(self.markers_read(expected).values())

    def markers_read(self, expected: Expectation) -> dict[str, int]:
        tools, reasoning = self.formats
        markup = list(tools.markers if expected.tools or expected.place != "plain" else ())
        if reasoning and (
            expected.reasoning != "none" or (expected.is_chat and not expected.shape)
        ):
            markup += [reasoning.opener, reasoning.closer]
        # Only the start of some markup is a token, such as "<|channel>" in "<|channel>thought".
        names = [found[0] for text in markup if (found := re.match(r".+?[>\]]", text))]
        return {
            name: self.tokenizer.markers[name] for name in names if name in self.tokenizer.markers
        }


def load_text(folder: Path, config: ModelConfig, vocab_size: int) -> TextModel:
    tokenizer = Tokenizer(folder, vocab_size)
    named = named_tokens(folder)
    if reserved := RESERVED_VARIABLES & config.template_defaults.keys():
        raise ConfigError(f"model.template_defaults cannot set {min(reserved)}: requests do")

    processor = load_processor(folder, config.max_image_tokens) if config.images else None
    prompt_builder = None
    variables = {"enable_thinking", "reasoning_effort", *config.template_defaults}
    ends = [named.get("eos_token")]
    if files := find_templates(folder, config):
        aliases = Aliases(tokenizer)
        usual, for_tools = (file.source for file in files)
        template = Template(usual, for_tools, named, config.template_defaults, aliases)
        require_visible_messages(template, files)
        dialect = find_dialect(template, usual, aliases, config.tool_format)
        images = ImageWriter(processor, template, aliases, tokenizer) if processor else None
        prompt_builder = PromptBuilder(template, dialect, aliases, images)
        options = template.options() - RESERVED_VARIABLES
        variables |= {name for name in options if not name.endswith("_token")}
        ends += dialect.tools.end_markers

    generation = read_generation(folder, vocab_size, config.sampling_defaults)
    named_ends = [tokenizer.markers[text] for text in ends if text in tokenizer.markers]
    end_tokens = dict.fromkeys([*generation.end_tokens, *named_ends])
    return TextModel(
        tokenizer,
        prompt_builder,
        frozenset(variables),
        generation,
        tuple(token for token in end_tokens if 0 <= token < vocab_size),
        processor,
    )
