"""The subcommands of the `appliance` program, one in each module."""

from appliance.errors import ConfigError

EXIT_FAILURE = 1
EXIT_CONFIG = 78  # EX_CONFIG in sysexits.h: starting again will not help


def exit_status(error: Exception) -> int:
    return EXIT_CONFIG if isinstance(error, ConfigError) else EXIT_FAILURE
