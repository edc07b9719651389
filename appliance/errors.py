"""The error that an operator has to mend, as opposed to a fault of the program."""


class ConfigError(Exception):
    """A config, key file or model that cannot be served: exit status 78.

    The message is one line that says what is wrong, where, and what to do.
    """
