"""Times a model on a device, and compares each figure with what the hardware allows."""
