"""Reads parameters that are plain text between tags, and gives them the types of the tool's schema.

Such a value is not escaped, so it may contain its own closing tag, and a model may also leave that
tag out. The end of a value is therefore decided by what follows it and by which parameters the tool
has. If it stays ambiguous, the call is reported as malformed, and is never silently truncated or
merged.
"""

import json
from collections.abc import Mapping, Sequence

from appliance.front.text.formats.base import (
    NAME_CHARACTERS,
    BrokenCallError,
    Calls,
    end_call_unless_cut,
    skip,
)
from appliance.front.text.formats.scanner import Reading, Scanner, Sink
from appliance.front.text.formats.signatures import Types
from appliance.front.text.formats.syntax import TAG_KEY, WORDS, Tags, first_characters
from appliance.front.text.formats.values import JsonReader, escaped
from appliance.front.text.grammar.json_schema.schema import to_json, type_of
from appliance.front.text.stops import StringMatcher

MAX_REPEATS = 3  # A closing tag may be repeated this often. Further ones belong to the value.


class ParameterReader:
    """Reads one call's parameters. `openers` begin a call, and `closers` end one."""

    def __init__(
        self,
        scanner: Scanner,
        calls: Calls,
        tags: Tags,
        openers: Sequence[str],
        closers: Sequence[str],
    ) -> None:
        self._scanner = scanner
        self._calls = calls
        self._tags = tags
        self._openers = openers
        self._closers = closers
        self._declared: Mapping[str, Types] = {}
        # Models repeat these tags, or write one where it closes nothing.
        self._strays = (
            (tags.after_value, tags.after_key) if tags.before_value else (tags.after_value,)
        )
        self._seen: set[str] = set()
        self._has_guessed = False  # A value was assumed to end without its closing tag.

    def read_call(self, name: str) -> Reading[None]:
        """Reads from the end of the tool's name up to the call's closers."""
        scanner, calls = self._scanner, self._calls
        signature = calls.tools.get(name)
        self._declared = signature.declared
        calls.begin_call(name)
        yield from scanner.skip_space()
        if (yield from scanner.peek()) == "{":  # The model has written the arguments as JSON.
            yield from JsonReader(scanner, calls.add_arguments).contents()
            yield from end_call_unless_cut(scanner, calls)
            yield from scanner.skip_all("}", *self._strays)
            return
        calls.add_arguments("{")
        while (yield from self._begins_parameter()):
            if (key := (yield from self._read_key())) is None:
                raise BrokenCallError
            calls.add_arguments(f"{', ' if self._seen else ''}{to_json(key)}: ")
            self._seen.add(key)
            yield from self._read_value(key, signature.types_of(key))
        calls.end_call()

    def sees_bare_key(self) -> Reading[bool]:
        """Says whether a key comes next that lacks its opening tag but has its closing one."""
        if not self._tags.before_value:
            return False
        return (yield from self._scanner.look_ahead(self._is_bare_key))

    def _is_bare_key(self, scanner: Scanner) -> Reading[bool]:
        # Models also write this for the key's opening tag.
        yield from scanner.take(self._openers[0])
        key = yield from scanner.word(NAME_CHARACTERS)
        return bool(key) and (yield from scanner.sees(self._tags.after_key))

    def _begins_parameter(self) -> Reading[bool]:
        """Reads up to the next key. Returns False where the call ends instead."""
        scanner, tags = self._scanner, self._tags
        if self._seen and (yield from scanner.at_end_of_turn()):
            return False
        yield from scanner.skip_all(*self._strays)
        if (yield from scanner.take(tags.before_key)):
            while (yield from scanner.take(tags.before_key)):
                pass
            return True
        if (yield from self.sees_bare_key()):
            yield from scanner.take(self._openers[0])
            return True
        if (yield from scanner.sees(*self._closers, self._openers[0])):
            return False
        raise BrokenCallError

    def _read_key(self) -> Reading[str | None]:
        """Reads a key and the tag that ends it. Returns None if no such tag follows."""
        scanner, tags = self._scanner, self._tags
        key = yield from scanner.word(TAG_KEY)
        if tags.before_value:  # Any of the format's tags marks the end of the key.
            if not (yield from scanner.take_any(self._strays)):
                yield from scanner.skip_space()
                if not (yield from scanner.sees(tags.before_value)):
                    return None
        elif not (yield from scanner.take(tags.after_key)):
            return None
        key = key.removeprefix(tags.quote).removesuffix(tags.quote)
        plain = key.strip(" \"'")
        return plain if plain in self._declared and key not in self._declared else key

    def _read_value(self, key: str, types: Types) -> Reading[None]:
        scanner, calls, tags = self._scanner, self._calls, self._tags
        if tags.before_value:
            yield from scanner.skip_all(tags.after_key)
            while (yield from scanner.take(tags.before_value)) and not calls.enforced:
                pass
        value = _TypedValue(calls.add_arguments, types)
        padded = bool(tags.padding) and (yield from scanner.take(tags.padding))
        if calls.enforced:
            yield from scanner.until(StringMatcher([tags.padding + tags.after_value]), value.add)
        else:
            yield from self._read_text(key, value.add, padded=padded)
        value.end()

    def _read_text(self, key: str, sink: Sink, *, padded: bool) -> Reading[None]:
        """Reads one value and its closing tag. If `padded`, real tags have lines of their own."""
        scanner, tags = self._scanner, self._tags
        # This opens a nested tag inside the value.
        nested = tags.after_value.replace("/", "").removesuffix(">")
        misnamed = f"</{key}>"  # Models also close a value with its key's name.
        own = [nested, f"<{key}", *self._strays, misnamed, tags.before_key]
        marks = [*own, self._openers[-1], *self._closers]
        matcher = StringMatcher(line + mark for mark in marks for line in ("", tags.padding))
        depth = 0  # This counts the nested tags that are open.
        lookalikes = 0  # This counts those that could be a parameter of this call.
        quoted_calls = 0  # This counts the open calls that the value quotes.
        has_closer = names_key = False
        while True:
            found = yield from scanner.until(matcher, sink)
            mark = found.lstrip("\n")
            placed = not padded or found != mark  # The tag stands where a real one would.
            scanner.unread(mark)
            if quoted_calls:
                quoted_calls += (mark == self._openers[-1]) - (mark == self._closers[0])
                has_closer = True  # Unless this value is closed, that call may be a real one.
            elif mark == self._openers[-1]:
                quoted_calls += placed
            elif mark in self._strays or (mark == misnamed and not names_key):
                in_doubt = depth > 0 or (mark == tags.after_key and lookalikes > 0)
                if (yield from self._closes_value(mark, placed=placed, in_doubt=in_doubt)):
                    if lookalikes:
                        raise BrokenCallError
                    yield from scanner.take(mark)
                    return
                if mark == tags.after_value:
                    if self._has_guessed and not depth:
                        # The earlier value had not ended, and this tag closes it.
                        raise BrokenCallError
                    depth, lookalikes, has_closer = max(depth - 1, 0), max(lookalikes - 1, 0), True
            elif placed and (yield from self._sees_markup()):
                if has_closer or lookalikes:
                    raise BrokenCallError
                self._has_guessed = True
                return
            else:
                depth += mark == nested
                lookalikes += placed and (yield from scanner.sees(tags.before_key))
                names_key |= mark == f"<{key}"
            yield from scanner.take(mark)
            sink(found)

    def _closes_value(self, mark: str, *, placed: bool, in_doubt: bool) -> Reading[bool]:
        """Says whether this tag ends the value, which it does if markup or the turn's end follows.

        `placed` says that the tag stands where a real one would, and `in_doubt` that it could close
        a nested tag instead.
        """
        scanner = self._scanner
        scanner.anchor()
        yield from scanner.take(mark)
        if (
            not in_doubt
            and mark == self._tags.after_value
            and (yield from scanner.at_end_of_turn())
        ):
            scanner.rewind()
            return True
        if placed and not in_doubt:
            yield from skip(scanner, self._strays * MAX_REPEATS)
        yield from scanner.skip_space()
        if in_doubt:
            closes = yield from self._goes_on()
        else:
            closes = yield from scanner.sees(self._tags.before_key, *self._closers)
            closes = closes or (yield from self.sees_bare_key())
        scanner.rewind()
        return closes

    def _sees_markup(self) -> Reading[bool]:
        self._scanner.anchor()
        found = yield from self._goes_on()
        self._scanner.rewind()
        return found

    def _goes_on(self) -> Reading[bool]:
        """Says whether a parameter that the call still lacks comes next, or the end of the call."""
        scanner = self._scanner
        if (yield from scanner.take(self._tags.before_key)):
            key = yield from self._read_key()
            is_known = key in self._declared or not self._declared
            return key is not None and is_known and key not in self._seen
        closed = False
        for closer in self._closers:
            if (yield from scanner.take(closer)):
                closed = True
                yield from scanner.skip_space_if_any()
                if (yield from scanner.at_end()):
                    return not scanner.is_cut
        return closed and (yield from scanner.sees(*self._openers))


class _TypedValue:
    """Converts one value's text to JSON. A string streams, and other types are buffered."""

    def __init__(self, sink: Sink, types: Types) -> None:
        self._sink = sink
        self._types = types
        self._words = {word: it for kind in types for word, it in WORDS.get(kind, {}).items()}
        self._held: list[str] = []
        self._undecided = "string" in types
        self._streams = False

    def add(self, text: str) -> None:
        self._held.append(text)
        if self._undecided:
            start = "".join(self._held)
            if not any(word.startswith(start) for word in self._words):
                self._undecided = False
                self._streams = start[0] not in first_characters(self._types)
                self._sink('"' if self._streams else "")
        if self._streams:
            self._sink(escaped("".join(self._held)))
            self._held.clear()

    def end(self) -> None:
        self._sink('"' if self._streams else self._typed("".join(self._held)))

    def _typed(self, text: str) -> str:
        """Parses `text` as JSON, or quotes it if the schema calls for a string."""
        types = self._types
        if word := self._words.get(text if "string" in types else text.strip()):
            return word
        value = JsonReader.repair(text)
        if value is None or ("string" in types and value != text.strip()):
            return to_json(text)
        # Python refuses to parse very long integers, which JSON allows.
        kind = type_of(json.loads(value, parse_int=lambda _: 0))
        return value if kind in types or "string" not in types else to_json(text)
