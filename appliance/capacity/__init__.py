"""Decides what can run on a device and how its memory is divided, for `check` and `start` alike."""
