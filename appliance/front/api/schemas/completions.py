"""The body of /v1/completions."""

from collections.abc import Mapping
from typing import ClassVar

from appliance.front.api.decoding.body import Refused
from appliance.front.api.schemas.common import (
    REFUSED_EXTRAS,
    Alternatives,
    Choices,
    GenerationBody,
    Natural,
    ResponseFormat,
)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | Natural | list[Natural]]
    max_tokens: Natural | None = None
    n: Choices | None = None
    best_of: Choices | None = None
    echo: bool | None = None
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None

    refused: ClassVar[Mapping[str, Refused]] = {
        "suffix": Refused("write the model's fill-in markers in the prompt", ("",)),
        "include_reasoning": Refused("a completion is all of the text", (True,)),
        **REFUSED_EXTRAS,
    }
