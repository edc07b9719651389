"""Describes how a model reads images: their sizing, their tokens and the vision encoder."""
