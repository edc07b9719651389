"""Forwards to `appliance.spec.image_processors`."""

from appliance.spec.image_processors import ImageLayout, ImageProcessor, Tile

__all__ = ["ImageLayout", "ImageProcessor", "Tile"]
