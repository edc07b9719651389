"""Image input: fetches pixels from the front, schedules the encoder, and caches its output."""
