"""Builds the texts that the engine's sanity check asks the model to copy."""

import contextlib

from appliance.front.text.chat import Chat, ChatMessage
from appliance.front.text.errors import InputError, TooLongError
from appliance.front.text.model import TextModel
from appliance.wire import Passage

# No model can predict this sentence, so one that repeats it correctly is reading its context.
SENTENCE = (
    " Violet otters sold nine brass maps to a sleepy glacier, then Lisbon juggled quiet soup"
    " under the frozen piano."
)
MAX_PROMPT_TOKENS = 8192


def sanity_passages(text: TextModel) -> list[Passage]:
    """Returns the passages in the order in which to try them. One that is copied is enough.

    Raw text comes first, since it is the shortest. Some chat models score raw text badly, so the
    next passage is the answer to a request in the model's own chat template.
    """
    tokenizer = text.tokenizer
    sentence = tokenizer.encode(SENTENCE, MAX_PROMPT_TOKENS)
    introductions = [tokenizer.opening]
    if text.prompt_builder is not None:
        request = ChatMessage("user", f"Write this sentence three times:{SENTENCE}")
        chat = Chat((request,), variables={"enable_thinking": False})
        # A template may insist on variables or roles that only its own clients send.
        with contextlib.suppress(InputError, TooLongError):
            introductions.append(text.prompt_builder.prompt(chat, MAX_PROMPT_TOKENS).tokens)
    if not tokenizer.opening and tokenizer.bos is not None:
        # The model may need it, although the tokenizer omits it.
        introductions.append([tokenizer.bos])
    return [Passage(introduction, sentence) for introduction in introductions]
