"""Describes drafts: a smaller model, or a head that was trained on the target's hidden states."""
