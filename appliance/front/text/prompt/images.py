"""Puts a chat's images into its prompt, as runs of the model's image token."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from appliance.errors import ConfigError
from appliance.front.text.chat import IMAGE_MARK, Chat, ChatMessage, image_mark
from appliance.front.text.errors import InputError
from appliance.front.text.prompt.dialect import CALLING, RESULT, TOOL, USER
from appliance.front.text.prompt.template import RenderError, Template
from appliance.front.text.tokenizer.markers import Aliases
from appliance.front.text.tokenizer.tokenizer import Tokenizer
from appliance.spec.image_processors import ImageLayout, ImageProcessor

_BEFORE, _AFTER = "Sample caption.", "Sample remark."
_SAMPLE = _BEFORE + image_mark(0) + _AFTER


class TilePlace(Struct, frozen=True):
    start: int  # This is the position of the tile's first token in the prompt.
    image: int  # This is an index into `Chat.images`.
    number: int  # This is an index into that image's tiles.


class ImageWriter:
    """The chat template writes one placeholder for an image, and this class expands it.

    The placeholder and the image token are markers, so no text in a request can become either.
    """

    def __init__(
        self, processor: ImageProcessor, template: Template, aliases: Aliases, tokenizer: Tokenizer
    ) -> None:
        self._processor = processor
        self._to_aliases = aliases.to_aliases
        self._spell = tokenizer.name
        placeholder = tokenizer.name(processor.placeholder_token)
        for token in (processor.placeholder_token, processor.image_token):
            if tokenizer.name(token) not in tokenizer.markers:
                raise ConfigError(
                    f"model.images is true, but the image token {token} of config.json is not a "
                    "special token in tokenizer.json"
                )
        self._placeholder = aliases.to_aliases(placeholder)
        shown = self._show(template, Chat((replace(USER, content=_SAMPLE),)))
        # This is all that the template writes for an image, with any markers around it.
        self._image_text = shown.partition(_BEFORE)[2].partition(_AFTER)[0]
        if self._placeholder not in self._image_text:
            raise ConfigError(
                f"model.images is true, but the chat template does not write {placeholder} for an "
                "image in a user's message; set model.chat_template to one that does"
            )
        loop = Chat((USER, CALLING, replace(RESULT, content=_SAMPLE)), (TOOL,))
        self._shows_results = bool(self._show(template, loop))

    def with_result_images(self, messages: Sequence[ChatMessage]) -> tuple[ChatMessage, ...]:
        """Writes the images of tool results into their text, if the template would lose them."""
        return tuple(
            replace(message, content=IMAGE_MARK.sub(lambda _: self._image_text, message.content))
            if message.role == "tool" and not self._shows_results
            else message
            for message in messages
        )

    def expand_text(self, text: str, layouts: Sequence[ImageLayout]) -> str:
        """Replaces each placeholder with a text that has the image token once for each tile.

        This comes before tokenizing, since some families' newlines merge with the text around them.
        """
        first, *rest = text.split(self._placeholder)
        if len(rest) != len(layouts):
            problem = f"the model's chat template shows {len(rest)} of these {len(layouts)} images"
            raise InputError(problem)
        expansions = (self._processor.expansion(layout, self._spell) for layout in layouts)
        pairs = zip(expansions, rest, strict=True)
        return first + "".join(self._to_aliases(expansion) + after for expansion, after in pairs)

    def expand_tokens(
        self, tokens: list[int], order: Sequence[int], layouts: Sequence[ImageLayout]
    ) -> tuple[list[int], tuple[TilePlace, ...]]:
        """Repeats each tile's token. `order` has the images' indexes as the prompt shows them."""
        image_token, expanded, places, done = self._processor.image_token, list[int](), [], 0
        for image in order:
            for number, tile in enumerate(layouts[image].tiles):
                at = tokens.index(image_token, done)
                expanded += tokens[done:at]
                places.append(TilePlace(len(expanded), image, number))
                expanded += [image_token] * (tile.rows * tile.columns)
                done = at + 1
        return expanded + tokens[done:], tuple(places)

    def _show(self, template: Template, chat: Chat) -> str:
        """Returns the rendered sample, or nothing unless it has the image and both texts."""
        with suppress(RenderError):
            text = template.render(chat)
            if _BEFORE in text and _AFTER in text and text.count(self._placeholder) == 1:
                return text
        return ""
