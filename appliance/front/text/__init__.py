"""Converts between conversations and token ids, in both directions."""
