"""Checks a request against the model, whatever the front has checked already."""

from collections.abc import Collection

from appliance.capacity.pools import Capacity
from appliance.spec.vision.capacity import ImageCapacity
from appliance.wire import Request


def fault_in(request: Request, capacity: Capacity) -> str | None:
    """Returns why a request cannot be served, or None. The ranges in `wire` hold already."""
    length, vocab_size = len(request.prompt), capacity.vocab_size
    if not length:
        return "the prompt is empty"
    if length + request.max_tokens > capacity.max_context:
        return (
            f"{length} prompt tokens and max_tokens of {request.max_tokens} exceed the context of "
            f"{capacity.max_context} tokens"
        )
    fields: dict[str, Collection[int]] = {
        "the prompt": request.prompt,
        "stop_tokens": request.stop_tokens,
        "suppressed_first": request.suppressed_first,
        "logit_bias": request.sampling.logit_bias,
        "the grammar's end tokens": request.grammar.end_tokens if request.grammar else (),
    }
    for field, tokens in fields.items():
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocab_size:
                return f"token {token} in {field} is outside the vocabulary of {vocab_size} tokens"
    if request.images and (fault := _fault_in_images(request, capacity.images)):
        return fault
    if request.min_tokens > request.max_tokens:
        return f"min_tokens of {request.min_tokens} exceeds max_tokens of {request.max_tokens}"
    if request.min_tokens and len(set(request.stop_tokens)) == vocab_size:
        return "min_tokens cannot be reached, since every token is a stop token"
    if request.stable_length is not None and request.stable_length > length:
        return f"stable_length of {request.stable_length} exceeds the prompt's {length} tokens"
    return None


def _fault_in_images(request: Request, images: ImageCapacity | None) -> str | None:
    if images is None:
        return "the engine was started without an image encoder"
    end = 0
    for index, tile in enumerate(request.images):
        if not 1 <= tile.tokens <= images.max_tile_tokens:
            return f"image tile {index} has {tile.tokens} tokens, not 1 to {images.max_tile_tokens}"
        if tile.start < end or tile.end > len(request.prompt):
            return f"image tile {index} starts before the last one ends, or ends after the prompt"
        end = tile.end
    return None
