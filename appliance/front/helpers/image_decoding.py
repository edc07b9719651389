"""Decodes the images in `data:` URLs with Pillow. Only the helpers' fork server imports this.

A helper cannot open files, so this module imports every part of Pillow that it will need. Pillow's
error messages never leave the helper, since they can hold addresses and bytes of the file.
"""

import binascii
import contextlib
import importlib
import io
import re
import warnings
from urllib.parse import unquote_to_bytes

from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from appliance.front import limits
from appliance.front.helpers.image_tasks import DecodeImage, ImageTask, MeasureImages
from appliance.spec.image_processors import Size

# The file's own signature decides its format, whatever media type the URL states.
SIGNATURES = {
    "PNG": re.compile(rb"\x89PNG"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "WEBP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "GIF": re.compile(rb"GIF8[79]a"),
}
# This maps each EXIF orientation to what makes the image upright. From 5 on, the sides swap.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class _UnreadableError(Exception):
    """The message tells the client what is wrong with an image."""


def prepare() -> None:
    """Sets Pillow up, in the fork server and before it confines itself."""
    # Phones write MPO, which is JPEG with further images appended. EXIF is in TIFF's format.
    for plugin in ("Png", "Jpeg", "WebP", "Gif", "Mpo", "Tiff"):
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
    Image.preinit()
    Image.MAX_IMAGE_PIXELS = None  # `_open` applies our own limits.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors write long metadata.
    warnings.filterwarnings("ignore", module="PIL")


def run(task: ImageTask) -> object:
    return list(map(_measure, task.urls)) if isinstance(task, MeasureImages) else _decode(task)


def _measure(url: str) -> Size | str:
    try:
        image = _open(url)
    except _UnreadableError as error:
        return str(error)
    return image.size[::-1] if _orientation(image) >= 5 else image.size


def _decode(task: DecodeImage) -> list[bytes] | None:
    try:
        image = _upright_rgb(_open(task.url), max(task.layout.sizes[0]))
    except MemoryError:
        raise
    except Exception:  # Pillow raises many kinds of exception for damaged data.
        return None
    for size in task.layout.sizes:
        image = image.resize(size, task.resample)
    return [image.crop(t.box).resize(t.size, task.resample).tobytes() for t in task.layout.tiles]


def _file_of(url: str) -> bytes:
    """Accepts base64 that is wrapped, unpadded, URL-safe or percent-encoded."""
    header, _, data = url.encode().partition(b",")
    if b"%" in data:
        data = unquote_to_bytes(data)
    if not header.rstrip().lower().endswith(b"base64"):
        return data
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise _UnreadableError("the text after the URL's comma is not valid base64") from None


def _open(url: str) -> ImageFile.ImageFile:
    """Reads the header and checks the limits. An animation stays at its first frame."""
    file = _file_of(url)
    kind = next((name for name, signature in SIGNATURES.items() if signature.match(file)), None)
    if kind is None:
        raise _UnreadableError("it is not a PNG, JPEG, WebP or GIF file")
    try:
        image = Image.open(io.BytesIO(file), formats=[kind])
    except Exception:
        problem = f"its {kind} header is damaged or cut short"
        # WebP's decoder allocates the whole image as it opens the file.
        raise _UnreadableError(problem + ", or it is too large" * (kind == "WEBP")) from None
    most = limits.MAX_JPEG_PIXELS if kind == "JPEG" else limits.MAX_IMAGE_PIXELS
    if image.width * image.height > most or max(image.size) > limits.MAX_IMAGE_SIDE:
        raise _UnreadableError(
            f"it has {image.width} x {image.height} pixels, and a {kind} may have {most:,} in all "
            f"and {limits.MAX_IMAGE_SIDE:,} on a side"
        )
    return image


def _orientation(image: Image.Image) -> int:
    """As in a browser, EXIF data that is damaged or that follows the pixels has no effect."""
    with contextlib.suppress(Exception):
        # The PNG plugin's own method would decode the image to look behind the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in UPRIGHT:
            return int(orientation)
    return 1


def _upright_rgb(image: Image.Image, wanted_side: int) -> Image.Image:
    orientation = _orientation(image)
    if image.width * image.height > limits.MAX_IMAGE_PIXELS:
        # Only a JPEG gets here. Its decoder can reduce it by 2, 4 or 8 at a fraction of the cost.
        reduction = max(2, max(image.size) // wanted_side)
        image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
    image.load()
    if image.mode == "I;16":
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = _on_white(image if image.mode == "RGBA" else image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else image


def _on_white(image: Image.Image) -> Image.Image:
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey down. Pillow's own conversion clips it, which leaves a white image."""
    levels = [round(value / 257) for value in range(1 << 16)]
    if (transparent := image.info.pop("transparency", None)) is not None:
        levels[transparent] = 255
    return image.convert("I").point(levels, "L")
