"""A picture is read as people see it, however it was saved, and a bad one is named."""

import base64
import math
import random
import struct
import textwrap
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from appliance.front import limits
from tests.front.api.images.families import seeing
from tests.front.api.images.pictures import data_url, file_of, picture, png_chunk, showing, url_of
from tests.front.api.scripted import refusal
from tests.front.text.models import EFFORT

# The model keeps an image of this size as it is.
SIZE = 320, 224
PLAIN = picture(SIZE)
GREY = PLAIN.convert("L")
PNG = file_of(PLAIN)
ENCODED = base64.b64encode(PNG + b"\0" * (-len(PNG) % 3 + 1)).decode()  # This ends in padding.


def seen(url):
    """Returns the pixels that the engine gets, as an array of rows."""
    api = seeing()
    reply = api.chat(messages=showing(url))
    assert reply.status == 200, reply.text
    (tile,), (pixels,) = api.request.images, api.backend.pixels
    return np.frombuffer(pixels, np.uint8).reshape(32 * tile.rows, 32 * tile.columns, 3)


def distance(pixels, image):
    return np.abs(pixels - np.asarray(image.convert("RGB"), dtype=float)).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_it_is_turned_as_its_exif_tag_says(kind, orientation):
    tagged = PLAIN.copy()
    tagged.info["exif"] = exif(orientation)
    upright = ImageOps.exif_transpose(tagged)
    assert distance(seen(url_of(PLAIN, kind, exif=exif(orientation), quality=95)), upright) < 3


def with_hole(image, hole):
    """Returns the image with its left half replaced."""
    copy = image.copy()
    copy.paste(hole, (0, 0, SIZE[0] // 2, SIZE[1]))
    return copy


def sixteen_bit_rgb():
    rows = (np.asarray(PLAIN).astype(np.uint16) * 257).astype(">u2")
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows), 1)
    return png_header(*SIZE, depth=16) + png_chunk(b"IDAT", data) + png_chunk(b"IEND", b"")


def png_header(width, height, depth=8):
    return PNG[:8] + png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))


def long_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_text("XML:com.adobe.xmp", "history " * 500_000, zip=True)
    return info


PALETTE = PLAIN.quantize(255)
DEEP_GREY = np.asarray(GREY).astype(np.uint16) * 257
DEEP_HOLE = np.where(np.arange(SIZE[0]) < SIZE[0] // 2, np.uint16(5), DEEP_GREY)
CLEAR = with_hole(PLAIN.convert("RGBA"), (0, 0, 0, 0))
WHITENED = with_hole(PLAIN, "white")
LATER = {"save_all": True, "append_images": [picture(SIZE, 1)]}
# Each entry has a function that makes the URL, and the picture that a person would see.
SAVED = {
    "alpha": (lambda: url_of(CLEAR), WHITENED),
    "alpha in WebP": (lambda: url_of(CLEAR, "WEBP", lossless=True, method=0), WHITENED),
    "half alpha": (lambda: url_of(Image.new("LA", SIZE, (0, 128))), Image.new("L", SIZE, 127)),
    "colour key": (lambda: url_of(with_hole(PLAIN, (1, 2, 3)), transparency=(1, 2, 3)), WHITENED),
    "palette": (lambda: url_of(PALETTE), PALETTE),
    "palette with a key": (
        lambda: url_of(with_hole(PALETTE, 255), "GIF", transparency=255),
        with_hole(PALETTE.convert("RGB"), "white"),
    ),
    "one bit": (lambda: url_of(GREY.convert("1")), GREY.convert("1")),
    "grey JPEG": (lambda: url_of(GREY, "JPEG", quality=95), GREY),
    "16-bit grey": (lambda: url_of(Image.fromarray(DEEP_GREY)), GREY),
    "16-bit grey with a key": (
        lambda: url_of(Image.fromarray(DEEP_HOLE), transparency=5),
        with_hole(GREY, 255),
    ),
    "16-bit colour": (lambda: data_url(sixteen_bit_rgb()), PLAIN),
    "CMYK": (lambda: url_of(PLAIN.convert("CMYK"), "JPEG", quality=95), PLAIN),
    "progressive": (lambda: url_of(PLAIN, "JPEG", progressive=True, quality=95), PLAIN),
    "a phone's MPO": (lambda: url_of(PLAIN, "MPO", quality=95, **LATER), PLAIN),
    "a motion photo": (lambda: data_url(file_of(PLAIN, "JPEG", quality=95) + PNG), PLAIN),
    "damaged EXIF": (lambda: url_of(PLAIN, "JPEG", quality=95, exif=exif(6)[:15]), PLAIN),
    "long metadata": (lambda: url_of(PLAIN, pnginfo=long_metadata()), PLAIN),
    "animated GIF": (lambda: url_of(PALETTE, "GIF", **LATER), PALETTE),
    "animated PNG": (lambda: url_of(PLAIN, **LATER), PLAIN),
    "animated WebP": (lambda: url_of(PLAIN, "WEBP", lossless=True, method=0, **LATER), PLAIN),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_looks_the_same_however_it_was_saved(name):
    make_url, expected = SAVED[name]
    assert distance(seen(make_url()), expected) < 2


URLS = {
    "a wrong media type": f"data:image/jpeg;base64,{ENCODED}",
    "no media type": f"data:;base64,{ENCODED}",
    "a parameter": f"data:application/octet-stream;charset=utf-8;base64,{ENCODED}",
    "capitals and spaces": f" DATA:IMAGE/PNG; BASE64, {ENCODED}\n",
    "wrapped lines": "data:image/png;base64," + "\r\n".join(textwrap.wrap(ENCODED, 76)),
    "no padding": f"data:image/png;base64,{ENCODED.rstrip('=')}",
    "the URL-safe alphabet": "data:image/png;base64," + ENCODED.replace("+", "-").replace("/", "_"),
    "percent-encoded base64": f"data:image/png;base64,{quote(ENCODED, safe='')}",
    "percent-encoded bytes": f"data:image/png,{quote(PNG)}",
}


@pytest.mark.parametrize("name", URLS)
def test_urls_are_read_as_clients_write_them(name):
    assert distance(seen(URLS[name]), PLAIN) == 0


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (1, 20_000), (limits.MAX_IMAGE_SIDE, 1)])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "idefics3"])
def test_a_tiny_or_thin_image_keeps_its_colour(family, size):
    api = seeing(family)
    assert api.chat(messages=showing(url_of(Image.new("RGB", size, (9, 99, 199))))).status == 200
    assert {data == bytes([9, 99, 199]) * (len(data) // 3) for data in api.backend.pixels} == {True}
    tokens = sum(tile.tokens for tile in api.request.images)
    assert 0 < tokens <= api.model.text.image_processor.max_tokens


@pytest.mark.slow
def test_a_photo_of_200_megapixels_is_read_upright():
    small = GREY.resize((1152, 864))
    photo = small.resize((16_320, 12_240), Image.Resampling.NEAREST)
    pixels = seen(url_of(photo, "JPEG", exif=exif(6)))
    assert pixels.shape[0] > pixels.shape[1]
    assert distance(pixels, small.rotate(-90, expand=True).resize(pixels.shape[1::-1])) < 2


@pytest.mark.slow
def test_the_costliest_image_within_the_limits_fits_a_helpers_memory():
    side = math.isqrt(limits.MAX_IMAGE_PIXELS)
    clear = Image.new("RGBA", (side, side))
    url = url_of(clear, "WEBP", exif=exif(6), lossless=True, method=0, quality=0)
    assert seen(url).min() == 255


def claiming(width, height):
    """Returns a PNG with that size in its header and no pixels."""
    return data_url(png_header(width, height) + png_chunk(b"IDAT", b""))


JPEG = file_of(PLAIN, "JPEG")
HUGE_JPEG = JPEG.replace(struct.pack(">HH", *SIZE[::-1]), struct.pack(">HH", 20_000, 20_000))
BAD = {
    "a link": ("https://example.invalid/cat.png", "not a data: URL"),
    "a file": ("file:///cat.png", "not a data: URL"),
    "bare base64": (ENCODED, "not a data: URL"),
    "Python's repr": (f"data:image/png;base64,{ENCODED.encode()}", "not valid base64"),
    "letters outside ASCII": ("data:image/png;base64,iVBORw0Kçà", "not valid base64"),
    "nothing": ("data:image/png;base64,", "not a PNG, JPEG, WebP or GIF"),
    **{
        kind: (url_of(GREY.resize((8, 8)), kind), "not a PNG, JPEG, WebP or GIF")
        for kind in ("TIFF", "BMP", "ICO", "PPM")
    },
    "SVG": ("data:image/svg+xml,<svg/>", "not a PNG, JPEG, WebP or GIF"),
    "a cut header": (data_url(PNG[:20]), "its PNG header is damaged"),
    "no pixels": (claiming(0, 0), "its PNG header is damaged"),
    "cut PNG": (data_url(PNG[:2000]), "damaged or cut short"),
    "cut JPEG": (data_url(JPEG[:2000]), "damaged or cut short"),
    "cut WebP": (data_url(file_of(PLAIN, "WEBP")[:900]), "damaged or cut short"),
    "cut GIF": (data_url(file_of(PALETTE, "GIF")[:2000]), "damaged or cut short"),
    "a large PNG": (claiming(8193, 8192), "it has 8193 x 8192 pixels, and a PNG may have 67,108"),
    "a long PNG": (claiming(1, 65_536), "65,535 on a side"),
    "a large JPEG": (data_url(HUGE_JPEG), "20000 x 20000 pixels, and a JPEG may have 268,435"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_named_with_its_cause(name):
    api, (url, cause) = seeing(), BAD[name]
    error = refusal(api.chat(messages=showing(data_url(PNG), url), stream=True))
    assert (error["code"], error["param"]) == ("invalid_image", "messages[0].content[1].image_url")
    assert cause in error["message"]
    assert not api.backend.requests


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_with_random_damage_is_read_or_refused(kind):
    api, draw, statuses = seeing(), random.Random(kind), set()
    sound = file_of(picture((40, 24)), kind, exif=exif(6))
    for _ in range(12 * EFFORT):
        file = bytearray(sound)
        for _ in range(draw.choice([1, 4])):
            file[draw.randrange(draw.choice([40, len(file)]))] = draw.randrange(256)
        reply = api.chat(messages=showing(data_url(file)))
        statuses.add(reply.status)
        assert reply.status == 200 or refusal(reply)["code"] == "invalid_image"
        assert "crashed" not in reply.text
    assert 400 in statuses
