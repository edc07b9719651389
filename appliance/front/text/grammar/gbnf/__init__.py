"""Translates a grammar in GBNF into Lark that has the same sentences."""
