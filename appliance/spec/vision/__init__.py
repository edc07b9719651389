"""Reads each family's vision encoder and image processor from a checkpoint's configs."""
