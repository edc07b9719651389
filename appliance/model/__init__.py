"""The decoder and the vision encoder that a ModelSpec describes, and the loader of weights."""
