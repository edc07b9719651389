"""Each family's rules for resizing an image, cutting it into tiles and writing it in a prompt.

A tile is what the vision encoder reads at once, and it fills one run of image tokens. The rules are
those of transformers' processors. They involve no pixels, so both processes can apply them.

A processor's `layout` gives the tiles of an image of any size. Its `expansion` gives the text that
replaces the template's placeholder. That text has the image token once for each tile, and the
caller repeats the token to the tile's length after tokenizing.
"""

import math
from collections.abc import Callable

from msgspec import Struct

Size = tuple[int, int]  # the width and the height, in pixels
Spell = Callable[[int], str]  # returns the text of a token id

LOW_DETAIL_TOKENS = 256
GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)  # Gemma 4 was trained with these numbers of tokens


class Tile(Struct, frozen=True):
    """A box of the resized image, which is resized again to `size` and becomes a grid of tokens."""

    box: tuple[int, int, int, int]  # left, top, right and bottom
    size: Size
    rows: int
    columns: int


class ImageLayout(Struct, frozen=True):
    """An image is resized to each of `sizes` in turn, and `tiles` are cut from the result."""

    sizes: tuple[Size, ...]
    tiles: tuple[Tile, ...]

    @property
    def tokens(self) -> int:
        return sum(tile.rows * tile.columns for tile in self.tiles)


class _Processor(Struct, frozen=True, tag=True, kw_only=True):
    image_token: int  # this token fills the run of each tile
    placeholder_token: int  # the chat template writes this token once for an image
    resample: int  # Pillow's number for the resampling filter
    token_side: int  # a square of pixels with this side becomes one token
    max_tokens: int  # one image has at most this many image tokens

    @property
    def max_tile_tokens(self) -> int:
        return self.max_tokens

    def _one_tile(self, rows: int, columns: int) -> ImageLayout:
        size = columns * self.token_side, rows * self.token_side
        return ImageLayout((size,), (Tile((0, 0, *size), size, rows, columns),))


class QwenProcessor(_Processor, frozen=True):
    """Qwen keeps an image's resolution, as long as its area is between two limits."""

    min_pixels: int
    max_pixels: int

    def layout(self, width: int, height: int, *, low_detail: bool) -> ImageLayout:
        side, most = self.token_side, self.max_pixels
        if low_detail:
            most = min(most, LOW_DETAIL_TOKENS * side**2)
        least = min(self.min_pixels, most)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(n / shrink / side)) for n in (height, width))
        elif rows * columns * side**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(n * grow / side) for n in (height, width))
        # Rounding up the short side of a very thin image can take it past the limit.
        tokens = most // side**2
        if rows < columns:
            return self._one_tile(rows, min(columns, tokens // rows))
        return self._one_tile(min(rows, tokens // columns), columns)

    def expansion(self, layout: ImageLayout, spell: Spell) -> str:
        return spell(self.image_token)


class _GemmaProcessor(_Processor, frozen=True):
    start_token: int
    end_token: int

    def expansion(self, layout: ImageLayout, spell: Spell) -> str:
        return spell(self.start_token) + spell(self.image_token) + spell(self.end_token)


class Gemma3Processor(_GemmaProcessor, frozen=True):
    """Gemma 3 stretches every image to the same square."""

    def layout(self, width: int, height: int, *, low_detail: bool) -> ImageLayout:
        side = math.isqrt(self.max_tokens)
        return self._one_tile(side, side)

    def expansion(self, layout: ImageLayout, spell: Spell) -> str:
        return f"\n\n{super().expansion(layout, spell)}\n\n"


class Gemma4Processor(_GemmaProcessor, frozen=True):
    """Gemma 4 keeps an image's aspect ratio, and scales it to fill a budget of tokens."""

    def layout(self, width: int, height: int, *, low_detail: bool) -> ImageLayout:
        side, budget = self.token_side, GEMMA4_BUDGETS[0] if low_detail else self.max_tokens
        scale = math.sqrt(budget * side**2 / (height * width))
        rows, columns = (math.floor(scale * n / side) for n in (height, width))
        if rows == 0:
            return self._one_tile(1, min(width // height, budget))
        if columns == 0:
            return self._one_tile(min(height // width, budget), 1)
        return self._one_tile(rows, columns)


class Idefics3Processor(_Processor, frozen=True):
    """Idefics3 reads a grid of square tiles, and then the whole image shrunk to one more tile."""

    tile_side: int  # in pixels
    longest_edge: int  # the image's longer side is scaled to this before it is cut
    splits: bool

    @property
    def max_tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2

    def layout(self, width: int, height: int, *, low_detail: bool) -> ImageLayout:
        side, tokens = self.tile_side, self.tile_side // self.token_side

        def tile(left: int, top: int, right: int, bottom: int) -> Tile:
            return Tile((left, top, right, bottom), (side, side), tokens, tokens)

        def whole_tiles(pixels: int) -> int:
            return max(1, math.ceil(pixels / side)) * side

        scaled = _with_long_side(width, height, self.longest_edge, lambda n: max(1, n + n % 2))
        if low_detail or not self.splits:
            return ImageLayout((scaled,), (tile(0, 0, *scaled),))
        right, bottom = covered = _with_long_side(*scaled, whole_tiles(max(scaled)), whole_tiles)
        corners = [(x, y) for y in range(0, bottom, side) for x in range(0, right, side)]
        grid = [tile(x, y, x + side, y + side) for x, y in corners if len(corners) > 1]
        return ImageLayout((scaled, covered), (*grid, tile(0, 0, right, bottom)))

    def expansion(self, layout: ImageLayout, spell: Spell) -> str:
        border, run = "<fake_token_around_image>", spell(self.image_token)
        text = ""
        for tile in layout.tiles[:-1]:
            *_, right, bottom = tile.box
            text += f"{border}<row_{bottom // self.tile_side}_col_{right // self.tile_side}>{run}"
            text += "\n" if right == layout.sizes[-1][0] else ""
        return (text and text + "\n") + f"{border}<global-img>{run}{border}"


ImageProcessor = QwenProcessor | Gemma3Processor | Gemma4Processor | Idefics3Processor


def _with_long_side(width: int, height: int, side: int, rounded: Callable[[int], int]) -> Size:
    """Scales a size so that its longer side is `side`, and rounds the other side."""
    ratio = width / height
    if width >= height:
        return side, rounded(int(side / ratio))
    return rounded(int(side * ratio)), side
