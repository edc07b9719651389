"""API keys, their policies and rate limits, and each tenant's fair share of the front."""
