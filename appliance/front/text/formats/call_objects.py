"""Reads a call that is a JSON object with a name and arguments, as models really write it."""

import json

from appliance.front.text.formats.base import (
    BrokenCallError,
    Calls,
    NotACallError,
    checked_name,
    expect,
    prompt_json,
)
from appliance.front.text.formats.scanner import Reading, Scanner, Sink
from appliance.front.text.formats.values import JsonReader

ARGUMENT_KEYS = ("arguments", "parameters")
ENVELOPE_KEYS = ("id", "type")  # These keys may stand beside the name, and are ignored.


def read_call(scanner: Scanner, calls: Calls, *, may_be_text: bool = False) -> Reading[None]:
    """Reads an object with a name and arguments, in either order.

    If the object could also be a JSON answer (`may_be_text`), it is a call only if it has arguments
    and the name of a known tool.
    """
    yield from expect(scanner, "{")
    envelope = _Envelope(scanner, calls, may_be_text=may_be_text)
    try:
        yield from envelope.read()
    except BrokenCallError:
        if envelope.begun or (envelope.name is not None and not may_be_text):
            raise
        raise NotACallError from None


class _Envelope:
    """Reads the object that holds one call's name and arguments."""

    def __init__(self, scanner: Scanner, calls: Calls, *, may_be_text: bool) -> None:
        self._scanner = scanner
        self._calls = calls
        self._may_be_text = may_be_text
        self.name: str | None = None
        self.begun = False
        self._arguments: list[str] = []  # The closing brace is left out.
        # These are the other members, with their values as JSON.
        self._strays: list[tuple[str, str]] = []

    def read(self) -> Reading[None]:
        scanner = self._scanner
        while True:
            yield from scanner.skip_space()
            # A closing marker may come before the last brace.
            if (yield from scanner.peek()) in "}]<":
                break
            key = yield from JsonReader(scanner, self._add).key()
            yield from self._read_member(json.loads(key.rstrip()[:-1]))
            yield from scanner.skip_space()
            if not (yield from scanner.take(",")) and (yield from scanner.peek()) not in "}]<":
                raise BrokenCallError
        # A grammar puts a call's name first, so there the other order is an answer.
        is_call = self.begun or (self._arguments and not self._calls.enforced)
        if self.name is None or (self._may_be_text and not is_call):
            raise NotACallError
        if not self.begun:
            self._begin(self.name)
        self._add_strays(self.name)
        yield from scanner.take("}")
        self._calls.end_call()

    def _read_member(self, key: str) -> Reading[None]:
        if key == "name" and self.name is None:
            self.name = checked_name(_string_in((yield from _read_whole(self._scanner))))
            if self._may_be_text and self.name not in self._calls.tools:
                raise NotACallError
            self._calls.in_call = True
        elif key in ARGUMENT_KEYS and not self._arguments:
            if self.name is not None:
                self._begin(self.name)
            yield from read_arguments(self._scanner, self._add)
        elif self._may_be_text and not self.begun and key != "type":
            raise NotACallError
        else:
            self._strays.append((key, (yield from _read_whole(self._scanner))))

    def _begin(self, name: str) -> None:
        self._calls.begin_call(name)
        self._calls.add_arguments("".join(self._arguments))
        self.begun = True

    def _add(self, text: str) -> None:
        self._arguments.append(text)
        if self.begun:
            self._calls.add_arguments(text)

    def _add_strays(self, name: str) -> None:
        """Adds parameters that the model wrote beside the arguments object instead of inside it."""
        declared = self._calls.tools.get(name).declared
        if not self._arguments:
            self._add("{")
        inside = "".join(self._arguments)
        comma = "" if inside.strip() == "{" else ", "
        for key, value in self._strays:
            is_envelope = key == "id" or (key, value) == ("type", '"function"')
            if key in ARGUMENT_KEYS and value == inside + "}":
                continue  # The model has repeated the same arguments.
            if key in declared and not (is_envelope and self._calls.enforced):
                self._add(f"{comma}{prompt_json(key)}: {value}")
                comma = ", "
            elif key not in ENVELOPE_KEYS:
                # A second name, for example, means that two calls have merged.
                raise BrokenCallError


def read_arguments(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Passes the arguments object to `sink`, without its closing brace."""
    if (yield from scanner.peek()) == "{":
        yield from JsonReader(scanner, sink).contents()
        return
    value = yield from _read_whole(scanner)  # Some models put the object inside a string.
    inner = "{}" if value in ("null", '""', "[]") else JsonReader.repair(_string_in(value) or "")
    if not (inner and inner.startswith("{")):
        raise BrokenCallError
    sink(inner[:-1])


def _read_whole(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from JsonReader(scanner, pieces.append).value()
    return "".join(pieces)


def _string_in(value: str) -> str | None:
    """Decodes a JSON string, or returns None for another type. A lone surrogate becomes "?"."""
    return str(json.loads(value)).encode(errors="replace").decode() if value[0] == '"' else None
