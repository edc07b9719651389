"""One decoder driven by a ModelSpec, and the loading of its weights."""
