"""Tracks an answer's Markdown context, to tell whether the next marker is only being quoted."""

import re

DELIMITERS = re.compile(r'(`+|~+|"|\n)')
# A quoted marker follows a quotation mark, a bracket, an escaped newline, an indent, or a space
# within a sentence.
BEFORE_A_MENTION = re.compile(r"""(['“(]|\\n|[ \t]{4}|[^.!?\s][ \t]+)\Z""")
FENCE_LENGTH = 3
TAIL_CHARACTERS = 8
BATCH_PIECES = 64


class MarkdownContext:
    """Tracks code fences, code spans and quotation marks, in which models quote markup.

    The text is looked at in batches and then forgotten, so a token costs little time and no memory.
    """

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._tail = ""
        self._fence = ""  # This delimiter opened the current code block, if there is one.
        self._span = ""  # This delimiter opened the current code span, if there is one.
        self._is_in_quotes = False
        self._line_is_blank = True
        self._is_blank = True

    def add(self, text: str) -> None:
        self._unread.append(text)
        if len(self._unread) == BATCH_PIECES:
            text = "".join(self._unread)
            settled = text.rstrip("`~")  # A run of these may continue in the next piece.
            self._unread = [text[len(settled) :]]
            self._read(settled)

    def is_blank(self) -> bool:
        self._catch_up()
        return self._is_blank

    def is_code(self, markup: str) -> bool:
        """Says whether `markup` would be inside a code block or a code span if it came next."""
        self._catch_up()
        return bool(self._fence or (self._span and not markup.startswith("\n")))

    def may_mention(self, markup: str) -> bool:
        """Says whether `markup` would look like a quotation if it came next."""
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
