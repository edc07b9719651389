"""The front process, which holds the port and the keys, and handles all text."""
