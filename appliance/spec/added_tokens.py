"""Tells markers (control tokens) from a tokenizer's other added tokens, for both processes."""

import re

BRACKETED = re.compile(r"<.+>|\[.+\]")
# Gemma's vocabulary has these as added tokens. They are words of ordinary text.
HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def is_marker(content: str, *, special: bool) -> bool:
    """Returns whether an added token structures a conversation, and so is never plain text."""
    return special or bool(BRACKETED.fullmatch(content) and not HTML_TAG.fullmatch(content))
