"""Asks llguidance whether a terminal matches anything, or matches a given text."""

from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from appliance.errors import cause_of
from appliance.front.text.errors import SchemaError, UnenforceableError

LIMITS = LLParserLimits(
    initial_lexer_fuel=300_000, precompute_large_lexemes=False, verbose_errors=False
)
BYTES_AS_TOKENS = LLTokenizer("byte", slices=[])


class TerminalProbe:
    """Answers questions about terminals, and caches the matchers for one grammar's build."""

    def __init__(self) -> None:
        self._matchers: dict[str, LLMatcher] = {}

    def is_empty(self, terminal: str, definitions: Iterable[str] = ()) -> bool:
        """Says whether the terminal matches no text. `definitions` define the names in it.

        Raises UnenforceableError if llguidance cannot compile the terminal, or cannot tell.
        """
        return self._matcher(
            "\n".join(["start: T", f'T: "<" ({terminal})', *definitions])
        ).is_error()

    def has_no_value(self, schema_json: str) -> bool:
        """Says whether no value matches a schema, as compiled by llguidance's own JSON support."""
        return self._matcher(f"start: %json {schema_json}").is_error()

    def matches(self, terminal: str, text: str) -> bool:
        matcher = self._matcher(f'start: T\nT: "<" ({terminal})')
        if matcher.is_error():
            return False
        tokens = [*f"<{text}".encode(), BYTES_AS_TOKENS.eos_token]
        taken = matcher.validate_tokens(tokens)
        if matcher.is_error():
            raise SchemaError("a pattern is too complex to match against its constants")
        return taken == len(tokens)

    def _matcher(self, source: str) -> LLMatcher:
        """Returns a matcher that is in error only if nothing matches."""
        if source not in self._matchers:
            matcher = LLMatcher(BYTES_AS_TOKENS, source, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()
            self._matchers[source] = matcher
        error = self._matchers[source].get_error()
        if error and not error.startswith("NoExtension") and "Unsatisfiable" not in error:
            raise UnenforceableError(cause_of(error))
        return self._matchers[source]
