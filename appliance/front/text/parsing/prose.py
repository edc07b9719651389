"""Follows an answer's text, to tell whether markup that comes next may be only a mention."""

import re

DELIMITERS = re.compile(r'(`+|~+|"|\n)')
# A quotation mark, a bracket, an escaped newline, an indent, or a space that ends no sentence.
BEFORE_A_MENTION = re.compile(r"""(['“(]|\\n|[ \t]{4}|[^.!?\s][ \t]+)\Z""")
FENCE_LENGTH = 3
TAIL_CHARACTERS = 8
BATCH_PIECES = 64


class Prose:
    """Models quote markup in Markdown's code spans and fences, or in the middle of a sentence.

    The text is looked at in batches and then forgotten, so a token costs little time and no memory.
    """

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._tail = ""
        self._fence = ""  # the delimiter that opened the code block, if the text is inside one
        self._span = ""  # the delimiter that opened the code span, if the text is inside one
        self._is_in_quotes = False
        self._line_is_blank = True
        self._is_blank = True

    def add(self, text: str) -> None:
        self._unread.append(text)
        if len(self._unread) == BATCH_PIECES:
            text = "".join(self._unread)
            settled = text.rstrip("`~")  # a run of these may go on in the next piece
            self._unread = [text[len(settled) :]]
            self._read(settled)

    def is_blank(self) -> bool:
        self._catch_up()
        return self._is_blank

    def is_code(self, markup: str) -> bool:
        """Whether `markup` would stand in a code block or a code span, if it came next."""
        self._catch_up()
        return bool(self._fence or (self._span and not markup.startswith("\n")))

    def may_mention(self, markup: str) -> bool:
        """Whether `markup` would stand where a text quotes markup, if it came next."""
        if self.is_code(markup):
            return True
        if self._is_blank or markup.startswith("\n"):
            return False
        return self._is_in_quotes or bool(BEFORE_A_MENTION.search(self._tail))

    def _catch_up(self) -> None:
        self._read("".join(self._unread))
        self._unread = []

    def _read(self, text: str) -> None:
        self._tail = (self._tail + text)[-TAIL_CHARACTERS:]
        for part in DELIMITERS.split(text):
            if part == "\n":
                self._span, self._is_in_quotes, self._line_is_blank = "", False, True
            elif part.strip():
                if part[0] in "`~":
                    self._delimit(part)
                self._is_in_quotes ^= part == '"'
                self._is_blank = self._line_is_blank = False

    def _delimit(self, run: str) -> None:
        if self._fence:
            if run.startswith(self._fence) and self._line_is_blank:
                self._fence = ""
        elif len(run) >= FENCE_LENGTH and self._line_is_blank:
            self._fence = run
        elif run[0] == "`" and self._span in ("", run):
            self._span = "" if self._span else run
