"""Converts between plain text and token ids."""
