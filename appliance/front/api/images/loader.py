"""Has helper processes measure and decode a request's images, and hands their pixels out."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from msgspec import msgpack

from appliance.fair_share import FairLimit
from appliance.front.api.images.request_images import RequestImage, RequestImages
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.helpers.image_tasks import CheckedSize, DecodeImage, MeasureImages
from appliance.front.helpers.pool import HelperError
from appliance.front.helpers.queue import HELPERS, HelperQueue
from appliance.spec.image_processors import Size

# These are processor times. The first is for the headers of all of a request's new images.
MEASURE_SECONDS = 10
DECODE_SECONDS = 20
_SIZES: msgpack.Decoder[list[CheckedSize | str]] = msgpack.Decoder(list[CheckedSize | str])
_TILES: msgpack.Decoder[list[bytes] | None] = msgpack.Decoder(list[bytes] | None)


class ImageLoader:
    """Belongs to one request, and runs on the event loop.

    A new image is decoded before the request is submitted, so that a damaged one gets a 400. Its
    pixels are kept until the engine asks for them, if `room` allows. The engine asks only for the
    tiles that it must encode, and an image is decoded again if one of those is not at hand.
    """

    def __init__(
        self, images: RequestImages, call: HttpCall, helpers: HelperQueue, room: FairLimit
    ) -> None:
        self._images = images
        self._call = call
        self._helpers = helpers
        self._room = room
        self._sizes: dict[bytes, Size | str] = {}  # The key is the digest of a new image.
        self._kept: dict[bytes, bytes] = {}  # The key is the digest of a tile.
        self._locks: defaultdict[bytes, asyncio.Lock] = defaultdict(asyncio.Lock)
        call.on_end.append(self._drop_all)

    async def measure_new(self) -> None:
        """Reads the new images' headers, which is enough to check limits and to count tokens."""
        new = self._images.new
        urls = {image.digest: image.url for image in new}
        task = MeasureImages(list(urls.values()))
        try:
            sizes = await self._helpers.run(self._call.tenant, task, _SIZES, MEASURE_SECONDS)
        except HelperError as error:
            raise new[0].error(f"for its header or a later image's, {error}") from None
        self._sizes = dict(zip(urls, sizes, strict=True))
        for image in new:
            self._images.settle(image, self._sizes[image.digest])

    async def decode_new(self) -> bool:
        """Returns whether every image has decoded. If not, the prompt must be built again."""
        new = [image for image in self._images.new if image.problem is None]
        first_uses: dict[bytes, RequestImage] = {}
        distinct = (image for image in new if first_uses.setdefault(image.digest, image) is image)
        try:
            async with asyncio.TaskGroup() as tasks:
                workers = [tasks.create_task(self._verify(distinct)) for _ in range(HELPERS)]
        except* ApiError as errors:
            raise errors.exceptions[0] from None
        # From here on, the images that decoded are charged as a part of the prompt.
        self._call.tenant.rate_limiter.tokens.spend(-sum(worker.result() for worker in workers))
        for image in new:
            if isinstance(problem := self._sizes[image.digest], str):
                self._images.reject(image, problem)
        return not any(image.problem for image in new)

    async def pixels(self, tile_index: int) -> bytes:
        """Returns the pixels of one of `Request.images`. Raises ApiError."""
        image, number = self._images.tiles[tile_index]
        async with self._locks[image.digest]:  # The engine asks for several tiles at once.
            if (pixels := self._take(image.tile_digest(number))) is not None:
                return pixels
            tiles = await self._decode(image)
            if isinstance(tiles, str):
                raise image.error(tiles)
            self._keep(image, tiles, first=number + 1)
            return tiles[number]

    async def _verify(self, images: Iterator[RequestImage]) -> int:
        """Decodes images, and returns the tokens of those that are sound.

        An image's tokens are charged to the tenant's rate first, so a request that fails or leaves
        has still paid for the work.
        """
        tokens = 0
        for image in images:
            self._call.tenant.rate_limiter.tokens.spend(image.layout.tokens)
            tiles = await self._decode(image)
            if isinstance(tiles, str):
                self._sizes[image.digest] = tiles
                self._images.remember(image, tiles)
                self._images.reject(image, tiles)
            else:
                self._images.remember(image, self._sizes[image.digest])
                self._keep(image, tiles)
                tokens += image.layout.tokens
        return tokens

    async def _decode(self, image: RequestImage) -> list[bytes] | str:
        """Returns the pixels of each tile, or the image's problem."""
        assert self._images.processor is not None
        task = DecodeImage(image.url, image.layout, self._images.processor.resample)
        try:
            tiles = await self._helpers.run(self._call.tenant, task, _TILES, DECODE_SECONDS)
        except HelperError as error:
            if error.cause == "crash":  # The image may not be the cause, so it is not remembered.
                raise image.error(f"{error}; try again") from None
            return "its decoder crashed" if error.cause == "stack" else str(error)
        lengths = [3 * tile.size[0] * tile.size[1] for tile in image.layout.tiles]
        if tiles and list(map(len, tiles)) == lengths:
            return tiles
        return "its data is damaged or cut short"

    def _keep(self, image: RequestImage, tiles: list[bytes], first: int = 0) -> None:
        tenant = self._call.tenant
        for number, pixels in enumerate(tiles[first:], first):
            digest = image.tile_digest(number)
            if digest not in self._kept and self._room.admits(
                tenant.name, len(pixels), tenant.share
            ):
                self._room.take(tenant.name, len(pixels), tenant.share)
                self._kept[digest] = pixels

    def _take(self, digest: bytes) -> bytes | None:
        if (pixels := self._kept.pop(digest, None)) is not None:
            self._room.release(self._call.tenant.name, len(pixels))
        return pixels

    def _drop_all(self) -> None:
        for digest in list(self._kept):
            self._take(digest)
