"""Compiles a grammar with llguidance, under the same limits in a helper's trial and the engine."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MASK_LEXER_FUEL = 1_000_000  # lookaheads and sets of strings exceed the default, a fifth of this
MAX_ALTERNATIVES = 8192  # the parser's limit at one position; an optional property takes four

_LIMITS = LLParserLimits(
    max_items_in_row=MAX_ALTERNATIVES, step_lexer_fuel=MASK_LEXER_FUEL, verbose_errors=False
)


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """If the grammar does not compile, the matcher is returned in its error state."""
    return LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
