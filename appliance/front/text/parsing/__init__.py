"""Splits a model's reply into reasoning, content and tool calls while it streams."""
