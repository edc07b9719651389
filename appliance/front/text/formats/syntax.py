"""Defines the markup of the non-JSON formats, which their parsers and their grammars share."""

import re
from collections.abc import Set

from msgspec import Struct

GEMMA_QUOTE = '<|"|>'
GEMMA_BARE_KEY = re.compile(r"""[^:,{}\[\]<"']*""")

# Templates write these with Python's `str`, so models know both spellings.
WORDS = {
    "null": {"null": "null", "None": "null"},
    "boolean": {"true": "true", "True": "true", "false": "false", "False": "false"},
}
FIRST_CHARACTERS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}
TAG_KEY = re.compile(r"[^<>\n]*")


class Tags(Struct, frozen=True):
    """The markup around one parameter whose value is plain text."""

    before_key: str
    after_key: str
    before_value: str  # This is empty if the format has no separate tag for the value.
    after_value: str
    padding: str  # This stands inside the tags, on each side of the value.
    gap: str  # This follows `after_value`, and separates `after_key` from `before_value`.
    quote: str = ""  # This stands on each side of the key.

    def opening(self, key: str) -> str:
        second = self.before_value and self.gap + self.before_value
        return (
            self.before_key + self.quote + key + self.quote + self.after_key + second + self.padding
        )


def first_characters(types: Set[str]) -> str:
    """Returns the characters with which a number, an array or an object of `types` may begin."""
    return "".join(FIRST_CHARACTERS.get(kind, "") for kind in sorted(types))
