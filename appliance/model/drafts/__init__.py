"""Builds and runs the draft models and draft heads of speculative decoding."""
