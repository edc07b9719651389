"""Reads what each quantizer writes about a checkpoint's formats, as rules for its modules."""
