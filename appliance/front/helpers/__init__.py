"""Sandboxed helper processes, which do the work whose cost a client controls."""
