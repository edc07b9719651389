"""Compiles a grammar with llguidance, under the same limits in a helper's trial and the engine."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MASK_LEXER_FUEL = 1_000_000  # five times the default, which lookaheads and sets of strings pass
MAX_ALTERNATIVES = 8192  # that the parser holds at one place; an optional property takes four

_LIMITS = LLParserLimits(
    max_items_in_row=MAX_ALTERNATIVES, step_lexer_fuel=MASK_LEXER_FUEL, verbose_errors=False
)


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """A grammar that does not compile gives a matcher that is in error."""
    return LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
