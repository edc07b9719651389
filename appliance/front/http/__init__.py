"""Accepts connections, reads HTTP/1.1, and authenticates each request before it is routed."""
