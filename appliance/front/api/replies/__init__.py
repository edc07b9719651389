"""Renders the engine's events in each API's format, streamed or collected into one reply."""
