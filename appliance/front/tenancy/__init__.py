"""API keys, their policies and rate limits, and each key's fair share of the front."""
