"""Turns a decoded request into a job: its prompts, its sampling settings and its grammar."""
