"""Finds, fetches and fingerprints the files of a model."""
