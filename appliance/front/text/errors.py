"""The errors that a client's input causes in this package."""


class InputError(Exception):
    """Input that cannot be served. `field` is its name in a chat request."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field


class SchemaError(Exception):
    """A JSON schema or a regular expression that no grammar here can enforce."""


class UnenforceableError(SchemaError):
    """Neither a grammar nor a check can enforce a keyword. A lenient shape would leave it out."""


class TooLongError(Exception):
    """A text is far past its limit. It was not counted to its end, so `tokens` is an estimate."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.tokens = tokens


class AbandonedError(Exception):
    """Nobody waits for the result any more."""
