"""Decides which sequences run, and what each step computes."""
