"""The engine core: scheduling, the KV cache, drafts and token masks. It needs no torch."""
