"""Collects the images of one request, and gives each its tiles and their digests."""

import re
from dataclasses import dataclass
from hashlib import sha256

from msgspec import msgpack
from msgspec.structs import replace

from appliance.front import limits
from appliance.front.api.decoding import leniency
from appliance.front.api.decoding.body import invalid
from appliance.front.call import HttpCall
from appliance.front.errors import ApiError
from appliance.front.tenant_cache import CacheScope, TenantCache
from appliance.front.text.chat import IMAGE_MARK, Chat, image_mark
from appliance.front.text.prompt.images import TilePlace
from appliance.spec.image_processors import ImageLayout, ImageProcessor, Size
from appliance.wire import ImageTile

# This maps the digest of a URL to the size of an image that has decoded, or to why it has not.
KnownImages = TenantCache[Size | str]

_DATA_URL = re.compile(r"\s{0,16}data:", re.IGNORECASE)
_INDEX = re.compile(r"\[\d+\]")
_NO_LAYOUT = ImageLayout((), ())


@dataclass(slots=True, eq=False)
class RequestImage:
    url: str
    param: str  # This is its place in the body, such as "messages[0].content[1].image_url".
    ignored_name: str  # X-Ignored shows this if the image is left out.
    low_detail: bool
    digest: bytes = b""
    layout: ImageLayout = _NO_LAYOUT
    problem: str | None = None  # Only a lenient tenant's request goes on with such an image.

    def error(self, problem: str) -> ApiError:
        return invalid(self.param, f"the image cannot be read: {problem}", code="invalid_image")

    def tile_digest(self, number: int) -> bytes:
        """Covers everything that the tile's pixels depend on: the file, and how it is resized."""
        recipe = self.digest, self.layout.sizes, self.layout.tiles[number]
        return sha256(msgpack.encode(recipe)).digest()


class RequestImages:
    """A strict tenant gets a 400 for an image that cannot be used. A lenient one gets a note."""

    def __init__(
        self, processor: ImageProcessor | None, known: KnownImages, call: HttpCall
    ) -> None:
        self.processor = processor
        self.new: list[RequestImage] = []  # These are not known to decode.
        self.tiles: list[tuple[RequestImage, int]] = []  # These match `Request.images`.
        self._images: list[RequestImage] = []
        self._pixels = 0
        self._known = known
        self._call = call
        self._scope = CacheScope("")

    def add(self, url: str | None, detail: str | None, place: str, kind: str, role: str) -> str:
        """Returns what stands for an image part in its message's text: a mark, or a note.

        `place` is the path of the part, and `kind` is its type.
        """
        ignored_name = f"{_INDEX.sub('[]', place)}.{kind}"
        if self.processor is None or role not in ("user", "tool"):
            problem = "only a user's message or a tool's result can hold an image"
            if self.processor is None:
                problem = (
                    "this server does not take images; if its model has a vision encoder, the "
                    "operator can switch them on with model.images = true"
                )
            if not self._call.tenant.policy.lenient:
                problem += f" ({leniency.ADVICE})"
                raise invalid(_inside(place, "type"), problem, code="unsupported_value")
            self._call.planning.ignored.append(ignored_name)
            reason = leniency.CANNOT_READ if self.processor else "this model reads only text"
            return leniency.note("An image", reason)
        image = RequestImage(url or "", _inside(place, "image_url"), ignored_name, detail == "low")
        if len(self._images) == limits.MAX_IMAGES:
            raise invalid(image.param, f"a request may have at most {limits.MAX_IMAGES} images")
        if not _DATA_URL.match(image.url):
            problem = "it is not a data: URL, and this server fetches no links or files"
            self.reject(image, f"{problem}; send it as data:image/png;base64,...")
        self._images.append(image)
        return image_mark(len(self._images) - 1)

    def look_up(self, scope: CacheScope) -> None:
        """Finds which images this scope has sent before. That costs one hash of each URL."""
        self._scope = scope
        self._call.reply.images = len(self._images)
        for image in self._images:
            if image.problem is None:
                image.digest = scope.digest(image.url.encode())
                if known := self._known.get(scope, image.digest):
                    self.settle(image, known)
                else:
                    self.new.append(image)

    def remember(self, image: RequestImage, outcome: Size | str) -> None:
        self._known.put(self._scope, image.digest, outcome)

    def settle(self, image: RequestImage, outcome: Size | str) -> None:
        """Gives the image the layout for its size, or rejects it for its problem."""
        if isinstance(outcome, str):
            self.reject(image, outcome)
        elif self.processor:
            self._pixels += outcome[0] * outcome[1]
            if self._pixels > limits.MAX_REQUEST_PIXELS:
                problem = f"a request's images may have {limits.MAX_REQUEST_PIXELS:,} pixels in all"
                raise invalid(image.param, problem)
            image.layout = self.processor.layout(*outcome, low_detail=image.low_detail)

    def reject(self, image: RequestImage, problem: str) -> None:
        if not self._call.tenant.policy.lenient:
            raise image.error(problem)
        self._call.planning.ignored.append(image.ignored_name)
        image.problem = problem

    def attach_to(self, chat: Chat) -> Chat:
        """Gives the chat its images' layouts, and replaces each rejected image with a note."""
        if not self._images:
            return chat

        def mark_or_note(mark: re.Match[str]) -> str:
            problem = self._images[int(mark[1])].problem
            return f"\n{leniency.note('An image', problem)}\n" if problem else mark[0]

        if any(image.problem for image in self._images):
            noted = (
                replace(m, content=IMAGE_MARK.sub(mark_or_note, m.content)) for m in chat.messages
            )
            chat = replace(chat, messages=tuple(noted))
        return replace(chat, images=tuple(image.layout for image in self._images))

    def place(self, places: tuple[TilePlace, ...]) -> tuple[ImageTile, ...]:
        """Records where the prompt has the tiles, and describes them for the engine."""
        self.tiles = [(self._images[place.image], place.number) for place in places]
        described = []
        for place, (image, number) in zip(places, self.tiles, strict=True):
            tile, digest = image.layout.tiles[number], image.tile_digest(number)
            described.append(ImageTile(place.start, tile.rows, tile.columns, digest))
        return tuple(described)


def _inside(place: str, field: str) -> str:
    """An image of a stored conversation has no path in the body, so the id is blamed for it."""
    return "previous_response_id" if place.startswith("previous") else f"{place}.{field}"
