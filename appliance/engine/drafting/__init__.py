"""Speculative decoding: what to draft, and how many drafted tokens save time."""
