"""Says what becomes of a given reply under a schema, with the grammar and with its check."""

from llguidance import LLMatcher

from appliance.engine.step import ConstraintError
from appliance.front.text.chat import Expectation, OutputShape
from appliance.front.text.formats.json_calls import Hermes
from appliance.front.text.formats.reply_grammar import build_grammar
from appliance.front.text.grammar.json_schema.check import violation
from appliance.front.text.grammar.json_schema.schema import subschemas
from appliance.front.text.grammar.terminal_probe import BYTES_AS_TOKENS


class Judge:
    def __init__(self, schema=None, **shape):
        expected = Expectation(shape=OutputShape(schema, **shape))
        self.grammar = build_grammar(expected, Hermes(), None, {})
        self._matcher = LLMatcher(BYTES_AS_TOKENS, self.grammar.source, log_level=0)
        if self._matcher.is_error():
            raise ConstraintError(self._matcher.get_error())

    def allows(self, text):
        """Says whether the grammar lets a model write the text and then stop."""
        matcher = self._matcher.deep_copy()
        tokens = list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def returns(self, text):
        """Says whether a client would get the text as a good reply."""
        check = self.grammar.answer_check
        return self.allows(text) and not (check and violation(check, text))


def in_schema_order(value, schema):
    """Sorts each object's keys by where `properties` first names them. Other keys come last."""
    declared = [part.get("properties") for part in subschemas(schema)]
    keys = [key for each in declared if isinstance(each, dict) for key in each]

    def ordered(value):
        if isinstance(value, list):
            return [ordered(item) for item in value]
        if isinstance(value, dict):
            return {key: ordered(value[key]) for key in [*keys, *value] if key in value}
        return value

    return ordered(value)
