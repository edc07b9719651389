"""A next turn tokenizes only what is new, to the same ids, and within its key and salt."""

import random
from unittest import mock

import pytest

from appliance.front.tenant_cache import CacheScope
from appliance.front.text.chat import Chat, ChatMessage, Tool
from appliance.front.text.errors import TooLongError
from appliance.front.text.tokenizer import markers
from tests.front.text.models import TEMPLATES, sample

TOOL = Tool("look", "Looks.", {"type": "object", "properties": {"at": {"type": "string"}}})
WORDS = [" ", "  ", "\n", "the", " the", "café", "🍣", "<table>", "<|im_end|>", "</s>", "<s", "12"]


def conversation(turns, seed=0, words=40):
    draw = random.Random(seed)
    return tuple(
        ChatMessage(("user", "assistant")[turn % 2], "".join(draw.choices(WORDS, k=words)))
        for turn in range(turns)
    )


def characters_tokenized(builder, messages, scope):
    with mock.patch.object(markers, "encode_within", wraps=markers.encode_within) as encode:
        builder.prompt(Chat(messages), 1 << 20, scope=scope)
    texts = (value for call in encode.call_args_list for value in call.args)
    return sum(len(text) for text in texts if isinstance(text, str))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "metaspace", "legacy"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_ids_are_those_of_the_whole_text(monkeypatch, template, kind):
    monkeypatch.setattr(markers, "PIECE_CHARACTERS", 1)  # This cuts wherever it may.
    builder, messages = sample(template, kind).text.prompt_builder, conversation(9, words=12)
    for turns in (1, 3, 9, 5):
        chat = Chat(messages[:turns], (TOOL,) * (turns > 3))
        assert builder.prompt(chat, 1 << 20, scope=CacheScope("ids")) == builder.prompt(
            chat, 1 << 20
        )


def test_a_next_turn_tokenizes_little_and_only_for_its_key_and_salt():
    builder, messages = sample().text.prompt_builder, conversation(203)
    whole = characters_tokenized(builder, messages[:201], CacheScope("mine", "salt"))
    assert characters_tokenized(builder, messages, CacheScope("mine", "salt")) < whole / 20
    assert characters_tokenized(builder, messages, CacheScope("mine", "pepper")) > whole
    assert characters_tokenized(builder, messages, CacheScope("theirs", "salt")) > whole


def test_a_prompt_far_past_the_limit_is_refused_although_it_is_known():
    builder, chat = sample().text.prompt_builder, Chat(conversation(301, words=600))
    length = len(builder.prompt(chat, 1 << 20, scope=CacheScope("long")).tokens)
    with pytest.raises(TooLongError) as refusal:
        builder.prompt(chat, 100, scope=CacheScope("long"))
    assert length / 2 < refusal.value.tokens < 2 * length


@pytest.mark.parametrize("template", ["hermes", "qwen_xml", "gemma4", "llama3"])
def test_the_shared_length_is_what_two_users_have_in_common(template):
    builder, system = sample(template).text.prompt_builder, ChatMessage("system", "Be brief. " * 9)
    chats = [Chat((system, ChatMessage("user", text)), (TOOL,)) for text in ("Hello", "Well")]
    first, second = (builder.prompt(chat, 9999).tokens for chat in chats)
    common = next(at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    assert (
        common - 2 <= builder.shared_length(chats[0], first, lambda: None, CacheScope("")) <= common
    )
    assert (
        builder.shared_length(Chat(chats[0].messages[1:]), first, lambda: None, CacheScope("")) == 0
    )
