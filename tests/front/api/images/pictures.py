"""Pictures to send, and the parts of a message that hold them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def picture(size=(256, 256), seed=0):
    """Returns smooth patches of colour, which differ in every corner."""
    colours = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def url_of(image, kind="PNG", **options):
    return data_url(file_of(image, kind, **options), f"image/{kind.lower()}")


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def input_image(url, **more):
    return {"type": "input_image", "image_url": url, **more}


def text_part(text, kind="text"):
    return {"type": kind, "text": text}


def showing(*urls):
    return [{"role": "user", "content": [*map(image_part, urls), text_part("What is this?")]}]
