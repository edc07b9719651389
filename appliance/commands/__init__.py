"""The subcommands of the `appliance` program, one in each module."""
