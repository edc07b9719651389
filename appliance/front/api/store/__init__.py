"""The response store, which keeps responses in memory or in a file."""
