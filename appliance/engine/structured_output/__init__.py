"""Structured output: compiles grammars, and turns them into a token mask for each step."""
