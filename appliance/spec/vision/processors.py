"""Forwards to `appliance.spec.image_processors`."""

from appliance.spec.image_processors import ImageLayout, ImageProcessor, Size, Tile

__all__ = ["ImageLayout", "ImageProcessor", "Size", "Tile"]
