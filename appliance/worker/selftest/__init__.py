"""Holds a device against the reference operators."""
