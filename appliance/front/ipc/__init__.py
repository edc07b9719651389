"""Launches and supervises the engine process, and exchanges messages with it."""
