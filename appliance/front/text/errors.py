"""The errors that a client's input causes in this package."""

import threading


class InputError(Exception):
    """A chat cannot be served. The message is for the client."""


class SchemaError(Exception):
    """No grammar can enforce a JSON schema or a regular expression."""


class UnenforceableError(SchemaError):
    """Neither a grammar nor a later check can enforce a keyword. Leniency would drop it."""


class TooLongError(Exception):
    """A text is far past its limit. It was not counted to its end, so `tokens` is an estimate."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.tokens = tokens


class AbandonedError(Exception):
    """The client has left, so the work for its request can stop."""


class Abandonment(threading.Event):
    """The event loop sets this when nobody waits for a thread's work any more."""

    def check(self) -> None:
        if self.is_set():
            raise AbandonedError
