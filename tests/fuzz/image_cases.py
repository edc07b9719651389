"""Builds requests whose images are as costly as the limits allow, from a seeded random source."""

import math
import struct
import zlib

from PIL import Image

from appliance.front import limits
from appliance.front.api.images.loader import MEASURE_SECONDS
from tests.front.api.images.pictures import data_url, file_of, image_part, input_image, png_chunk
from tests.fuzz.cases import WIDE, Case, near, user

IMAGE_CONTEXT = 16_384
BODY_BYTES = (64 << 20) - (256 << 10)
FILE_BYTES = BODY_BYTES * 3 // 4  # The files in a body take this much before they become base64.
# A helper may take this much processor time for each image, and for each pixel.
IMAGE_SECONDS = 0.05
PIXEL_SECONDS = 100e-9
FORMATS = [
    ("PNG", "1", {}),
    ("PNG", "RGBA", {"compress_level": 1}),
    ("PNG", "I;16", {"compress_level": 1}),
    ("GIF", "P", {"transparency": 0}),
    ("WEBP", "RGBA", {"lossless": True, "method": 0, "quality": 0}),
    ("JPEG", "CMYK", {"progressive": True}),
]


def showing(random, files, pixels=0):
    """Sends the files on a random route. Trailing bytes make each a different image."""
    urls = [data_url(file + b"%d" % random.getrandbits(64)) for file in files]
    detail, seconds = (
        random.choice(["low", "high"]),
        len(urls) * IMAGE_SECONDS + pixels * PIXEL_SECONDS,
    )
    path = random.choice(
        ["/v1/chat/completions", "/v1/chat/completions", "/v1/responses", "/tokenize"]
    )
    part = input_image if path == "/v1/responses" else image_part
    parts = [part(url, detail=detail) for url in urls]
    groups = [parts[at : at + limits.MAX_PARTS] for at in range(0, len(parts), limits.MAX_PARTS)]
    messages = [message for group in [*groups, WIDE] for message in user(group)]
    if path == "/v1/responses":
        return Case(path, {"input": messages, "max_output_tokens": 1}, seconds)
    output = {"max_tokens": 1, "n": random.choice([1, 8])} if path != "/tokenize" else {}
    return Case(path, {"messages": messages, **output}, seconds)


def blank(random, size):
    kind, mode, options = random.choice(
        [it for it in FORMATS if it[0] != "WEBP" or max(size) < 16_384]
    )
    size = tuple(min(side, 65_500) for side in size) if kind == "JPEG" else size
    turned = Image.Exif()
    turned[0x0112] = 6
    return file_of(Image.new(mode, size), kind, exif=turned, **options)


def large(random, _):
    side = math.isqrt(near(random, limits.MAX_IMAGE_PIXELS))
    return showing(random, [blank(random, (side, side))], side**2)


def photo(random, _):
    side = math.isqrt(near(random, limits.MAX_JPEG_PIXELS))
    file = file_of(Image.new("L", (side, side)), "JPEG", progressive=random.random() < 0.5)
    return showing(random, [file], side**2)


def thin(random, _):
    size = random.sample([near(random, limits.MAX_IMAGE_SIDE), random.choice([1, 2, 33])], 2)
    return showing(random, [blank(random, tuple(size))] * 4, 4 * math.prod(size))


def many(random, _):
    count = random.choice([64, near(random, limits.MAX_IMAGES)])
    return showing(random, [blank(random, (random.choice([1, 64]), 1))] * count)


def too_many_pixels(random, _):
    """The headers are enough to refuse this, so it gets no time for decoding."""
    file = file_of(Image.new("1", (8192, 8192)))
    return showing(random, [file] * (limits.MAX_REQUEST_PIXELS // limits.MAX_IMAGE_PIXELS + 1))


def long_files(random, _):
    count = random.choice([1, 40])
    padding = random.randbytes(near(random, FILE_BYTES) // count - 9999)
    return showing(random, [blank(random, (64, 64)) + padding] * count)


def long_headers(random, _):
    """A header can be made of tiny parts, or hold compressed metadata."""
    png, jpeg = (file_of(Image.new("L", (64, 64)), kind) for kind in ("PNG", "JPEG"))
    metadata = png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(60 << 20)))
    tiny_parts = near(random, FILE_BYTES) // 13
    files = random.choice(
        [
            [png[:33] + png_chunk(b"abCd", b"") * tiny_parts + png[33:]],
            [jpeg[:2] + (b"\xff\xfe" + struct.pack(">H", 11) + bytes(9)) * tiny_parts + jpeg[2:]],
            [png[:33] + metadata + png[33:]] * near(random, FILE_BYTES // len(metadata) - 9),
        ]
    )
    case = showing(random, files)
    case.decoding_seconds = 2 * MEASURE_SECONDS
    return case


def damaged(random, _):
    files = [bytearray(blank(random, (200, 100))) for _ in range(8)]
    for file in files:
        file[random.randrange(len(file))] ^= 1 << random.randrange(8)
    return showing(random, files, limits.MAX_IMAGE_PIXELS)


def stored(random, store):
    """A short request continues a conversation with as many bytes of images as is allowed."""
    padding = random.randbytes(near(random, limits.MAX_REFERENCED_BYTES_WITH_IMAGES // 4 - 9999))
    last = None
    for turn in range(3):
        url = data_url(file_of(Image.new("L", (64, 64), turn)) + padding)
        last = store(
            {
                "input": user([input_image(url)]),
                "max_output_tokens": 1,
                "previous_response_id": last,
            }
        )
    return Case(
        "/v1/responses", {"input": WIDE, "previous_response_id": last, "max_output_tokens": 1}
    )


IMAGE_KINDS = {
    f"image: {build.__name__.replace('_', ' ')}": build
    for build in (
        large,
        photo,
        thin,
        many,
        too_many_pixels,
        long_files,
        long_headers,
        damaged,
        stored,
    )
}
