"""Parses ahead without consuming, to tell real tool calls from text that quotes their markup."""

from contextlib import suppress

from appliance.front.text.formats.base import BrokenCallError, NotACallError, ToolFormat
from appliance.front.text.formats.scanner import EndOfTextError, Reading, Scanner
from appliance.front.text.formats.signatures import Signatures

# A lookahead may read to the end of the reply. To keep the total cost linear, lookaheads stop once
# this many characters have turned out to be text.
MAX_LOOKAHEAD_CHARACTERS = 1 << 16


class _CallBeginsError(Exception):
    pass


class _CallCounter:
    """An implementation of `Calls` that only counts the calls."""

    in_call = enforced = False

    def __init__(self, tools: Signatures) -> None:
        self.tools = tools
        self.begun = self.ended = 0

    def begin_call(self, name: str) -> None:
        self.begun += 1

    def add_arguments(self, text: str) -> None:
        pass

    def end_call(self) -> None:
        self.ended += 1


class _FirstCallDetector(_CallCounter):
    """An implementation of `Calls` that stops parsing where the first call begins."""

    def begin_call(self, name: str) -> None:
        raise _CallBeginsError


class CallLookahead:
    """Looks ahead from a scanner that stands before an opener, and consumes nothing."""

    def __init__(self, form: ToolFormat, tools: Signatures) -> None:
        self._format = form
        self._tools = tools
        self._characters = 0

    def begins_call(self, scanner: Scanner) -> Reading[bool]:
        def read(ahead: Scanner) -> Reading[bool]:
            try:
                yield from self._read_block(ahead, _FirstCallDetector(self._tools))
            except _CallBeginsError:
                return True
            except BrokenCallError:
                pass
            return False

        return scanner.look_ahead(read)

    def is_mention(self, scanner: Scanner, *, quoted: bool, in_code: bool) -> Reading[bool]:
        """Says whether the call is only quoted. A real call ends the turn, and a quote does not.

        A malformed call is taken for a mention only if it is `quoted`, and one that the token limit
        cuts only if it is `in_code`.
        """

        def read(ahead: Scanner) -> Reading[bool]:
            calls = _CallCounter(self._tools)
            try:
                yield from self._read_blocks(ahead, calls)
                is_text = True
            except BrokenCallError:
                is_text = quoted
            except EndOfTextError:
                is_unfinished = calls.begun > calls.ended
                is_text = not calls.begun or (in_code if ahead.is_cut else quoted and is_unfinished)
            self._characters += ahead.consumed if is_text else 0
            return is_text

        if self._characters > MAX_LOOKAHEAD_CHARACTERS:
            return quoted
        return (yield from scanner.look_ahead(read))

    def _read_blocks(self, scanner: Scanner, calls: _CallCounter) -> Reading[None]:
        """Reads calls until text follows. Raises EndOfTextError if the reply ends first."""
        form, before = self._format, -1
        while calls.ended > before:
            before = calls.ended
            yield from self._read_block(scanner, calls)
            if calls.ended > before:
                yield from scanner.skip_all(*form.closers)
                if not (yield from scanner.sees(*form.openers, *form.other_openers)):
                    return

    def _read_block(self, scanner: Scanner, calls: _CallCounter) -> Reading[None]:
        yield from scanner.skip_space()
        opened = yield from scanner.take_any(self._format.openers)
        with suppress(NotACallError):
            yield from self._format.read(scanner, calls, opened=opened)
