"""Translates JSON schemas, regular expressions and GBNF into grammars for llguidance."""
