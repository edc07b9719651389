"""The tasks that read images. They are apart from their code, which only a helper may import."""

from typing import Annotated

from msgspec import Meta, Struct

from appliance.front import limits
from appliance.spec.image_processors import ImageLayout

_Side = Annotated[int, Meta(ge=1, le=limits.MAX_IMAGE_SIDE)]
CheckedSize = tuple[_Side, _Side]


class MeasureImages(Struct, frozen=True, tag=True):
    """Reads headers. The result has each image's upright width and height, or its problem."""

    urls: list[str]


class DecodeImage(Struct, frozen=True, tag=True):
    """Decodes one image. The result has each tile's RGB bytes, or is None if the data is bad."""

    url: str
    layout: ImageLayout
    resample: int  # This is the number of Pillow's filter.


ImageTask = MeasureImages | DecodeImage
