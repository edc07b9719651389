"""Starts, reloads and stops the front process, and connects its parts."""
