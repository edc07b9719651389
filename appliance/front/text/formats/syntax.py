"""The markup of the formats that are not JSON, as both their parsers and their grammars need it."""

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
    before_value: str  # a second tag, or nothing
    after_value: str
    padding: str  # inside the tags, on each side of the value
    gap: str  # after `after_value`, and between `after_key` and any `before_value`
    quote: str = ""  # on each side of the key

    def opening(self, key: str) -> str:
        second = self.before_value and self.gap + self.before_value
        return (
            self.before_key + self.quote + key + self.quote + self.after_key + second + self.padding
        )


def first_characters(types: Set[str]) -> str:
    """Returns the characters with which a number, an array or an object of `types` may begin."""
    return "".join(FIRST_CHARACTERS.get(kind, "") for kind in sorted(types))
