"""Confined processes that do the work whose cost a client chooses."""
